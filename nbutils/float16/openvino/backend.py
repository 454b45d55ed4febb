"""The verdict and the repair for an OpenVINO model, a file, a folder or a hub id."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import openvino as ov
from nbutils.errors import InputError, RepairError
from nbutils.float16.limits import SAME_FUNCTION
from nbutils.float16.openvino.check import check_model
from nbutils.float16.openvino.parts import Part, check_target, find_parts, folder_of, writing
from nbutils.float16.openvino.release import release_warning
from nbutils.float16.openvino.repair import Repair, repair_model
from nbutils.float16.report import Float16Report
from nbutils.openvino.devices import core
from nbutils.openvino.interpreter import in_float32
from nbutils.openvino.models import ModelSource
from nbutils.report import percent, relative_error
from nbutils.store.exporting import ProgressBar

_RECORD = ["nbutils", "float16_repair"]


def _with_progress(parts: list[Part], verb: str) -> Iterator[Part]:
    yield from ProgressBar(parts, desc=verb, unit="part", disable=len(parts) == 1)


def check_parts(parts: list[Part], tolerance: float) -> Float16Report:
    verdicts = {}
    for part in _with_progress(parts, "Checking"):
        verdict = check_model(part.model, part.samples, tolerance, part.keep_state)
        notes = ([part.origin] if part.origin else []) + verdict.notes + release_warning()
        if part.model.has_rt_info(_RECORD):
            notes.append(f"A repair {part.model.get_rt_info(_RECORD).astype(str)}.")
        causes = [replace(cause, part=part.name) for cause in verdict.causes]
        verdicts[part.name] = replace(verdict, causes=causes, notes=notes)
    return Float16Report(verdicts, "openvino", "An emulation on the CPU of OpenVINO's GPU plugin")


def _cured(part: Part, tolerance: float) -> Repair:
    try:
        repair = repair_model(part.model, part.samples, tolerance, part.keep_state)
    except RepairError as error:
        raise RepairError((f"{part.name}: " if part.name else "") + str(error)) from None
    if repair.changes:
        repair.model.set_rt_info(", and ".join(repair.changes), _RECORD)
    return repair


def _summary(part: Part, repair: Repair, saved: Path | None) -> str:
    """Compares the repair, or the file that it was saved in, with the original."""
    prefix, error = (f"{part.name}: " if part.name else ""), percent(repair.verdict.relative_error)
    guessed = f" {part.origin}" if "GUESSED" in part.origin else ""
    if not repair.changes:
        return f"{prefix}Needs no repair: it is {error} off in emulated float16.{guessed}"
    # Windows cannot rename or delete a file that is mapped.
    result = core().read_model(saved, config={"ENABLE_MMAP": False}) if saved else repair.model
    ours, theirs = (in_float32(model, part.samples, part.keep_state) for model in (result, part.model))
    change = max(max(map(relative_error, *pair)) for pair in zip(ours, theirs, strict=True))
    if change > SAME_FUNCTION:
        raise RepairError(
            f"{prefix}cannot repair this model without changing it by {percent(change)} in float32; "
            "compile it with INFERENCE_PRECISION_HINT=f32"
        )
    likeness = f"is within {change:.0e} of the original" if change else "equals the original"
    subject = "Loaded again, it" if saved else "It"
    return (
        f"{prefix}The repair {', and '.join(repair.changes)}. {subject} {likeness} in float32, "
        f"and is {error} off in emulated float16.{guessed}"
    )


def repair_parts(
    parts: list[Part], tolerance: float, folder: Path | None, target: Path | None
) -> tuple[list[Repair], str]:
    """Also says what changed. Nothing is written unless every part is right."""
    pairs = [(part, _cured(part, tolerance)) for part in _with_progress(parts, "Repairing")]
    changed = {part.file: repair.model for part, repair in pairs if repair.changes or not folder}
    with writing(target, folder, changed) if target else nullcontext() as saved:
        lines = [_summary(part, new, saved / (part.file or "") if saved else None) for part, new in pairs]
    return [repair for _, repair in pairs], "\n".join(lines + release_warning())


def check(model: ModelSource, inputs: Any, tolerance: float, keep_state: bool) -> Float16Report:
    return check_parts(find_parts(model, folder_of(model), inputs, keep_state), tolerance)


def repair(
    model: ModelSource, inputs: Any, tolerance: float, keep_state: bool, target: Path | None
) -> tuple[ov.Model, str]:
    folder = folder_of(model)
    if target:
        check_target(target, folder)
    parts = find_parts(model, folder, inputs, keep_state)
    if parts[1:] and not target:
        raise InputError(f"{model} has {len(parts)} parts, so name a new folder for them with save_to=")
    repairs, summary = repair_parts(parts, tolerance, folder, target)
    return repairs[0].model, summary
