"""The command line: argument parsing only."""

import argparse
import json
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import nbutils
from nbutils.errors import UserError
from nbutils.extras import explain_missing_extra
from nbutils.float16.api import run_command
from nbutils.float16.options import RUNTIMES, Options
from nbutils.report import TOLERANCE, say
from nbutils.store import cache
from nbutils.store.names import as_path

_BUG = 70  # the exit status for an unexpected error, which must not read as a verdict


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"nbutils: {' '.join(message.split())}\n")


def _devices(_arguments: argparse.Namespace) -> int:
    say(nbutils.describe_machine())
    return 0


def _cache(arguments: argparse.Namespace) -> int:
    say(cache.clear(arguments.match) if arguments.action == "clear" else cache.describe(arguments.match))
    return 0


def _check(arguments: argparse.Namespace) -> int:
    options = Options(arguments.tolerance, arguments.runtime, device=arguments.device, needs_inputs=True)
    report = run_command(arguments.model, arguments.inputs, options, arguments.repair)
    say(json.dumps(report.as_json(), indent=2, allow_nan=False) if arguments.json else report)
    return {"right": 0, "wrong": 1, "inconclusive": 3}[report.status]


def _int8(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a kill cleans up as Ctrl-C does
    with explain_missing_extra("nbutils int8", "int8"):
        from nbutils.checkpoint.convert import convert_checkpoint
    report = convert_checkpoint(
        arguments.source,
        arguments.target,
        bits=arguments.bits,
        group_size=arguments.group_size,
        embeddings=arguments.embeddings,
    )
    say(report)
    return 0


def _parser() -> _Parser:
    parser = _Parser(prog="nbutils", description="Tools from Accelerator Notebooks.")
    commands = parser.add_subparsers(required=True, title="commands")

    devices = commands.add_parser("devices", help="show versions, devices and why a GPU may be missing")
    devices.set_defaults(run=_devices)

    check = commands.add_parser(
        "check",
        help="say whether a model is right in float16, and repair it; needs no GPU",
        epilog="Exit status: 0 right, 1 wrong in float16 or on the device, 2 a mistake, 3 inconclusive.",
    )
    check.add_argument("model", metavar="MODEL", help="a folder, a hub id, or an .xml or .onnx file")
    check.add_argument(
        "--inputs",
        type=as_path,
        action="append",
        default=[],
        metavar="FILE.npz",
        help="one sample's arrays, by input name; repeat it for more. Only a file needs it",
    )
    check.add_argument(
        "--runtime",
        choices=RUNTIMES,
        default="auto",
        help="auto takes one transformers or diffusers model as PyTorch, and the rest as OpenVINO",
    )
    check.add_argument(
        "--device", help="OpenVINO's (GPU) is also compared with the CPU; PyTorch's (cuda) runs the check"
    )
    check.add_argument("--tolerance", type=float, default=TOLERANCE, help="relative error (default 0.05)")
    check.add_argument("--repair", type=as_path, metavar="OUT", help="write a repaired .xml file or folder")
    check.add_argument("--json", action="store_true", help="print the result as JSON")
    check.set_defaults(run=_check)

    int8 = commands.add_parser("int8", help="quantize a checkpoint's weights, without loading the model")
    int8.add_argument("source", metavar="SOURCE", help="a hub id, or a folder of safetensors and config.json")
    int8.add_argument("target", metavar="TARGET", help="a new or empty folder, for compressed-tensors")
    int8.add_argument("--bits", type=int, choices=(8, 4), default=8, help="default 8")
    int8.add_argument(
        "--group-size",
        type=int,
        metavar="N",
        help="inputs per scale (default: a whole channel for 8 bits; 128, 64 or 32 for 4)",
    )
    int8.add_argument(
        "--embeddings",
        action="store_true",
        help="also the token embeddings and the output head; only nbutils.load_quantized loads the result",
    )
    int8.set_defaults(run=_int8)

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
    except (UserError, ValueError, OSError, RuntimeError, ModuleNotFoundError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        print("nbutils: interrupted; nothing was left half-written", file=sys.stderr)
        return 130
    except Exception:
        traceback.print_exc()
        return _BUG


if __name__ == "__main__":
    sys.exit(main())
