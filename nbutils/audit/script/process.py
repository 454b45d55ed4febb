"""The process in which a script runs. It writes the report, or the error, to a file."""

import gc
import os
import re
import runpy
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from nbutils.audit.locations import frames
from nbutils.audit.placement.report import Event
from nbutils.audit.placement.stand_in import StandInTensor
from nbutils.audit.script.recorder import ScriptRecorder
from nbutils.audit.script.simulation import simulate
from nbutils.audit.script.stopping import guard_saving, own_traceback, stop, write_outcome
from nbutils.errors import last_line
from nbutils.torch_internals import untraced

_cleanup = ExitStack()  # never closed, because the script's threads and exit handlers need the stand-in too


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _may_train_later() -> bool:
    """Many scripts evaluate, or encode their data, before they train. A wrong guess only delays the stop."""
    codes = [frame.f_code for frame in frames() if frame.f_globals.get("__name__") == "__main__"]
    is_named = any(re.search(r"\boptim\b|Trainer$", name) for code in codes for name in _names(code))
    return is_named or any(issubclass(type(one), torch.optim.Optimizer) for one in gc.get_objects())


class _Run:
    def __init__(self, result: Path, limit: int, script: str) -> None:
        self.result, self.script, self.pid = result, Path(script).absolute(), os.getpid()
        self.recorder = recorder = ScriptRecorder(self.script, limit, self._on_limit)
        self.of_calls: dict[str, Any] = {}  # the outcome, if no optimizer steps after all
        self.alias = simulate(recorder, _cleanup)
        recorder.locator.watch_calls(_cleanup, recorder.before_call)
        recorder.steps.watch_optimizers(_cleanup)
        recorder.batches.watch_loaders(_cleanup)
        guard_saving(self._on_error, _cleanup)

    def _outcome(self, count: int, after_loop: set[Event], stopped: bool) -> dict[str, Any]:
        steps = self.recorder.steps
        step = f"{steps.name}.step" if steps.has_optimizer else steps.name
        if not steps.name:
            return {
                "error": "has no steps to audit: its own process and thread stepped no optimizer, and called no torch.nn.Module that has weights"
            }
        with untraced():
            device, is_stand_in = (
                str(getattr(steps.weight, "device", "cpu")),
                isinstance(steps.weight, StandInTensor),
            )
        if device == "cpu":
            return {
                "error": f'keeps the weights of {steps.name} on the CPU, which has no uploads or syncs: move the model and the batches with .to("cuda") or .to("hpu"), which need no device here'
            }
        if count < 1:
            return {"error": f"ended after one call of {step}, and the first step is left out: let it take at least two"}
        where = {
            "device": "stand-in" if is_stand_in else device,
            "stands_for": self.alias.kind if is_stand_in else None,
        }
        report = {"script": self.script.name, **where, "steps": count, "step": step, "stopped": stopped}
        return {"report": report | self.recorder.results(count, after_loop)}

    def _on_limit(self) -> None:
        if os.getpid() != self.pid:  # a DataLoader's worker
            return
        outcome = self._outcome(self.recorder.limit, set(), stopped=True)
        if self.recorder.steps.has_optimizer or not _may_train_later():
            stop(self.result, outcome)
        print("nbutils: the script may still train, so it runs on until an optimizer steps", file=sys.stderr)
        self.of_calls = outcome | (
            {"report": outcome["report"] | {"stopped": False}} if "report" in outcome else {}
        )

    def _on_error(self, error: BaseException) -> None:
        if os.getpid() == self.pid:
            where = f' on the stand-in for "{self.alias.kind}"' if self.alias.is_used else ""
            stop(
                self.result,
                {
                    "error": f"failed{where}: {type(error).__name__}: {last_line(error)}",
                    "traceback": own_traceback(error),
                },
            )

    def run(self) -> None:
        try:
            self.recorder.locator.call(runpy.run_path, str(self.script), None, "__main__")
        except SystemExit as error:
            if error.code:
                stop(
                    self.result,
                    {
                        "error": f"exited with {'status ' if isinstance(error.code, int) else ''}{error.code!r}"
                    },
                )
        except BaseException as error:
            self._on_error(error)
        steps = self.recorder.steps
        if steps.number > self.recorder.limit:
            return write_outcome(self.result, self.of_calls)
        count = steps.finished if steps.has_optimizer else steps.number
        write_outcome(self.result, self._outcome(count, self.recorder.tally.close(count), stopped=False))


def main() -> None:
    _, result, steps, *sys.argv = sys.argv
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    _Run(Path(result), int(steps), sys.argv[0]).run()
