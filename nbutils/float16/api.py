"""`check_float16` and `repair_float16`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import openvino as ov
from nbutils.errors import RepairError, briefly
from nbutils.float16.graphs.cures import Repair, cure
from nbutils.float16.graphs.judging import judge
from nbutils.float16.parts import Part, check_target, find_parts, folder_of, write
from nbutils.float16.verdict import Float16Report
from nbutils.openvino.compare import check_tolerance
from nbutils.openvino.models import ModelSource
from nbutils.report import percent
from nbutils.store.exporting import PassingBar
from nbutils.store.names import Name, as_path

_RECORD = ["nbutils", "float16_repair"]


def _with_progress(parts: list[Part], verb: str) -> Iterator[Part]:
    yield from PassingBar(parts, desc=verb, unit="part", delay=5)


def check_parts(parts: list[Part], tolerance: float) -> Float16Report:
    verdicts = {}
    for part in _with_progress(parts, "Checking"):
        verdict = judge(part.model, part.samples, tolerance, part.keep_state)
        notes = [part.origin] * bool(part.origin) + verdict.notes
        if part.model.has_rt_info(_RECORD):
            notes.append(f"A repair {part.model.get_rt_info(_RECORD).astype(str)}.")
        causes = [replace(cause, part=part.name) for cause in verdict.causes]
        verdicts[part.name] = replace(verdict, causes=causes, notes=notes)
    return Float16Report(verdicts)


def repair_parts(
    parts: list[Part], tolerance: float, folder: Path | None, target: Path | None
) -> tuple[list[Repair], str]:
    """Also says what changed. Nothing is written unless every part is right."""
    repairs, lines = [], []
    for part in _with_progress(parts, "Repairing"):
        prefix = f"{part.name}: " * bool(part.name)
        try:
            repair = cure(part.model, part.samples, tolerance, part.keep_state)
        except RepairError as error:
            raise RepairError(f"{prefix}{error}") from None
        if changes := ", and ".join(repair.changes):
            repair.model.set_rt_info(changes, _RECORD)
        error_left = f"In the emulation it is {percent(repair.verdict.relative_error)} off float32."
        lines.append(f"{prefix}The repair {changes or 'changed nothing'}. {error_left}")
        lines += [part.origin] * ("GUESSED" in part.origin)
        repairs.append(repair)
    if target:
        pairs = zip(parts, repairs, strict=True)
        write(target, folder, {part.file: new.model for part, new in pairs if new.changes or not folder})
    return repairs, "\n".join(lines)


@briefly()
def check_float16(
    model: ModelSource, inputs: Any = None, *, tolerance: float = 0.05, keep_state: bool = False
) -> Float16Report:
    """Says whether a model, a file, a folder or a hub id will be right on a GPU in float16. Needs no GPU.

    Without `inputs` it makes them, and says how. `keep_state` makes the given samples one sequence.
    """
    check_tolerance(tolerance)
    return check_parts(find_parts(model, folder_of(model), inputs, keep_state), tolerance)


@briefly()
def repair_float16(
    model: ModelSource,
    inputs: Any = None,
    *,
    tolerance: float = 0.05,
    keep_state: bool = False,
    save_to: Name | None = None,
    quiet: bool = False,
) -> ov.Model | Path:
    """A new model with the same function that is right in float16, or `RepairError`. Prints what changed.

    With `save_to`, it writes an .xml file, or a whole folder for a folder, and returns that path.
    """
    check_tolerance(tolerance)
    folder, target = folder_of(model), None if save_to is None else as_path(save_to).absolute()
    if target:
        check_target(target, folder)
    parts = find_parts(model, folder, inputs, keep_state)
    if parts[1:] and not target:
        raise ValueError(f"{model} has {len(parts)} parts, so name a new folder for them with save_to=")
    repairs, summary = repair_parts(parts, tolerance, folder, target)
    if not quiet:
        print(summary)
    return target or repairs[0].model
