"""The command line: argument parsing only."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from nbutils import cache
from nbutils.diagnosis import describe_machine


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"nbutils: {' '.join(message.split())}\n")


def _devices(_arguments: argparse.Namespace) -> int:
    print(describe_machine())
    return 0


def _cache(arguments: argparse.Namespace) -> int:
    print(cache.clear(arguments.match) if arguments.action == "clear" else cache.describe(arguments.match))
    return 0


def _parser() -> _Parser:
    parser = _Parser(prog="nbutils", description="Tools from Accelerator Notebooks.")
    commands = parser.add_subparsers(required=True, title="commands")

    devices = commands.add_parser("devices", help="show versions, devices and why a GPU may be missing")
    devices.set_defaults(run=_devices)

    stored = commands.add_parser("cache", help="list or clear converted models")
    stored.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    stored.add_argument("match", nargs="?", default="", help="only entries whose name contains this")
    stored.set_defaults(run=_cache)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
