"""The command line: argument parsing only."""

import argparse
import json
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

import nbutils
from nbutils.audit.script.audit import STEPS
from nbutils.errors import InputError, UserError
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


def _given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The other options keep the function's defaults."""
    return {name: value for name in names if (value := getattr(arguments, name)) not in (None, [])}


def _print(report: Any, as_json: bool) -> None:
    say(json.dumps(report.as_json(), indent=2, allow_nan=False) if as_json else report)


def _audit(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a kill also ends the script
    if not (command := arguments.command[arguments.command[:1] == ["--"] :]):
        raise InputError("audit needs a SCRIPT, such as train.py")
    options = _given(arguments, "steps", "baseline")
    report = nbutils.audit_script(command[0], command[1:], output_to_stderr=arguments.json, **options)
    _print(report, arguments.json)
    return int(not report.ok)


def _check(arguments: argparse.Namespace) -> int:
    report: Any
    if arguments.against is None:
        tolerance = TOLERANCE if arguments.tolerance is None else arguments.tolerance
        options = Options(tolerance, arguments.runtime, device=arguments.device, needs_inputs=True)
        report = run_command(arguments.model, arguments.inputs, options, arguments.repair)
    elif arguments.repair or arguments.runtime == "openvino":
        raise InputError("--against compares two PyTorch checkpoints, and takes no --repair or --runtime")
    else:
        given = _given(arguments, "inputs", "tolerance", "device")
        report = nbutils.check_quantized(arguments.against, arguments.model, **given)
    _print(report, arguments.json)
    return {"right": 0, "good": 0, "wrong": 1, "bad": 1, "inconclusive": 3, "not checked": 3}[report.status]


def _int8(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a kill cleans up as Ctrl-C does
    with explain_missing_extra("nbutils int8", "int8"):
        from nbutils.checkpoint.convert import convert_checkpoint
    options = _given(arguments, "bits", "group_size", "embeddings", "calibration", "plain_rounding")
    options |= _given(arguments, "check", "inputs", "tolerance", "device")
    say(report := convert_checkpoint(arguments.source, arguments.target, **options))
    return int(report.quality.status == "bad")


def _parser() -> _Parser:
    parser = _Parser(prog="nbutils", description="Tools from Accelerator Notebooks.")
    commands = parser.add_subparsers(required=True, title="commands")

    devices = commands.add_parser("devices", help="show versions, devices and why a GPU may be missing")
    devices.set_defaults(run=_devices)

    check = commands.add_parser(
        "check",
        help="say whether a model is right in float16, and repair it, or judge a quantized one",
        epilog="Exit status: 0 right, 1 wrong, 2 a mistake, 3 inconclusive or not checked.",
    )
    check.add_argument("model", metavar="MODEL", help="a folder, a hub id, or an .xml or .onnx file")
    check.add_argument("--against", metavar="ORIGINAL", help="compare a quantized MODEL with its original")
    check.add_argument(
        "--inputs",
        type=as_path,
        action="append",
        default=[],
        metavar="FILE.npz",
        help="one sample's arrays, by input name; repeat it for more. Only a file needs it. --against also "
        "takes a .txt file",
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
    check.add_argument(
        "--tolerance", type=float, help="relative error (default 0.05); with --against, as for int8"
    )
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
    samples: dict[str, Any] = {"type": as_path, "action": "append", "metavar": "FILE"}
    int8.add_argument("--calibration", **samples, help="a .txt or .npz file for 4 bits (default: our text)")
    int8.add_argument("--inputs", **samples, help="a .txt or .npz file for the check (default: generated)")
    int8.add_argument("--tolerance", type=float, help="of the KL divergence or relative error (default 0.15)")
    int8.add_argument(
        "--plain-rounding",
        action="store_true",
        help="no calibration, and no layer gets more bits; exits with 1 if the result is past the tolerance",
    )
    int8.add_argument("--no-check", dest="check", action="store_false", help="skip the quality check")
    int8.add_argument("--device", help="for calibration and the check (default: a GPU if there is one)")
    int8.set_defaults(run=_int8)

    audit = commands.add_parser(
        "audit",
        help="run a script, and find its syncs, uploads and recompilations",
        usage="nbutils audit [--steps N] [--baseline FILE] [--json] SCRIPT [ARGUMENT ...]",
        epilog="The script really runs, and writes what it writes until it is stopped. "
        "Exit status: 0 no new finding, 1 a new finding, 2 a mistake or an error in the script.",
    )
    audit.add_argument("--steps", type=int, metavar="N", help=f"after the first (default {STEPS})")
    audit.add_argument("--baseline", metavar="FILE", help="accepted findings; written if it does not exist")
    audit.add_argument("--json", action="store_true", help="print JSON, and the script's output to stderr")
    audit.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="SCRIPT", help="all that follows it goes to the script"
    )
    audit.set_defaults(run=_audit)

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
