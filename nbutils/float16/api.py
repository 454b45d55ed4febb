"""The float16 pipeline, for both back ends: open, inputs, check, repair, compare and save."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbutils.errors import InputError, RepairError
from nbutils.float16.limits import SAME_FUNCTION
from nbutils.float16.options import Options
from nbutils.float16.report import CommandReport, Float16Report, Repair
from nbutils.float16.runtime import Backend, is_model_file, open_backend
from nbutils.models.files import LeftOut, describe_left_out
from nbutils.report import TOLERANCE, Metric, percent, prefixed, say
from nbutils.store.exporting import ProgressBar
from nbutils.store.names import Name, as_path
from nbutils.store.writing import check_new, free_name


def _check(backend: Backend) -> Float16Report:
    verdicts = {}
    for name in ProgressBar(backend.inputs, desc="Checking", unit="part", disable=len(backend.inputs) == 1):
        verdict = backend.check(name)
        causes = [replace(cause, part=name) for cause in verdict.causes]
        verdicts[name] = replace(verdict, causes=causes, inputs=backend.inputs[name])
    return Float16Report(verdicts, backend.runtime, backend.method)


def _compare(backend: Backend, name: str, repair: Repair, saved: Path | None) -> str:
    """Compares the repair, or the saved copy of it, with the original. Returns the summary."""
    change = backend.float32_change(name, repair, saved)
    if change > SAME_FUNCTION:
        raise RepairError(prefixed(name, f"the repair would change the float32 outputs by {percent(change)}"))
    verdict, inputs = repair.verdict, backend.inputs.get(name)
    result = f"is {percent(verdict.relative_error)} off in float16, {backend.where}"
    if changes := ", and ".join(repair.changes):
        subject = "Loaded again, it" if saved else "It"
        likeness = f"is within {change:.0e} of the original" if change else "equals the original"
        summary = f"The repair {changes}. {subject} {likeness} in float32, and {result}."
    else:
        summary = f"Needs no repair: it {result}."
    if doubts := verdict.doubts + ([str(inputs)] if inputs and (inputs.guessed or inputs.missing) else []):
        summary = summary if changes else f"Nothing was changed: it {result}."
        summary += f"\nThat is INCONCLUSIVE. {' '.join(doubts)}"
    return "\n".join([prefixed(name, summary), *repair.notes])


def _verify_and_save(
    backend: Backend, repairs: dict[str, Repair], target: Path | None
) -> tuple[str, list[LeftOut]]:
    """Nothing is written unless every part has the original's function, also once it is loaded again."""
    left_out = []
    lines: list[str] = []

    def verify(saved: Path | None) -> None:
        lines.extend(_compare(backend, name, repair, saved) for name, repair in repairs.items())

    if target:
        left_out = backend.save(repairs, target, verify)
    else:
        verify(None)
    return "\n".join(lines + describe_left_out(left_out)), left_out


def check_float16(
    model: Any,
    inputs: Any = None,
    *,
    tolerance: float = TOLERANCE,
    runtime: str = "auto",
    keep_state: bool = False,
    keep_float32: Collection[str] = (),
    metric: Metric | None = None,
) -> Float16Report:
    """Says whether a model will be right on a GPU in float16, and if not, why. Needs no GPU.

    `model` is a `torch.nn.Module`, an `ov.Model`, a file, a folder or a hub id. All but the first get
    generated `inputs` if none are given. `keep_state` makes an OpenVINO model's samples one sequence, and
    `keep_float32` names the modules that a PyTorch model keeps in float32. `metric(actual, expected)`
    replaces the relative error of each floating-point output.
    """
    options = Options(tolerance, runtime, keep_state, keep_float32, metric=metric)
    return _check(open_backend(model, inputs, options))


def repair_float16(
    model: Any,
    inputs: Any = None,
    *,
    tolerance: float = TOLERANCE,
    runtime: str = "auto",
    keep_state: bool = False,
    keep_float32: Collection[str] = (),
    unused: Collection[str] = (),
    metric: Metric | None = None,
    save_to: Name | None = None,
    save_in: Name | None = None,
    quiet: bool = False,
) -> Any:
    """A new model with the same function that is right in float16, or `RepairError`. Prints what changed.

    A PyTorch model has only its weights changed; `unused` names those that you never run.
    With `save_to`, it writes an .xml file or a folder, and returns that path. `save_in` does the same
    under a free name in that folder, but returns the path of a stored model that needs no repair.
    """
    if save_to is not None and save_in is not None:
        raise InputError("give save_to or save_in, not both")
    target = None if save_to is None else as_path(save_to).absolute()
    if target:
        check_new(target)
    backend = open_backend(
        model, inputs, Options(tolerance, runtime, keep_state, keep_float32, unused, metric)
    )
    if save_in is not None:
        folder, name = as_path(save_in).absolute(), type(model).__name__
        if isinstance(model, str | os.PathLike):
            name = as_path(model).stem if is_model_file(model) else as_path(model).absolute().name
        check_new(target := free_name(folder, name, backend.saved_suffix))
    backend.check_target(target, makes_folder=save_in is not None)
    repairs, stored = backend.repair(), None
    if save_in is not None and backend.path and not any(repair.changes for repair in repairs.values()):
        target, stored = None, backend.path
    elif save_in is not None:
        folder.mkdir(parents=True, exist_ok=True)
    summary, _ = _verify_and_save(backend, repairs, target)
    if not quiet:
        say(f"{summary}\nSaved as {target}" if target else summary)
    return target or stored or next(iter(repairs.values())).model


def run_command(model: str, inputs: Sequence[Path], options: Options, target: Path | None) -> CommandReport:
    """`nbutils check`. A repair that is refused is part of the report, not an error."""
    if target:
        check_new(target)
    backend = open_backend(model, list(inputs) or None, options)
    if target:
        backend.check_target(target)
    report = backend.diagnose(CommandReport(_check(backend), is_file=is_model_file(model)))
    if not target:
        return report
    try:
        summary, left_out = _verify_and_save(backend, repairs := backend.repair(), target)
    except RepairError as error:
        return replace(report, repair=f"Wrote nothing: {error}")
    return replace(
        report,
        repair=f"Wrote {target}.\n{summary}",
        repaired_file=target,
        left_out=left_out,
        repaired_on_device=backend.compare_on_device(repairs),
    )
