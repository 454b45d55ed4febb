"""`nbutils check` for OpenVINO: give the verdict, hold a device against the CPU, and write a repair."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import openvino as ov
from nbutils.errors import InputError, RepairError
from nbutils.float16.openvino.backend import check_parts, repair_parts
from nbutils.float16.openvino.overflow import find_overflow
from nbutils.float16.openvino.parts import Part, check_target, find_parts, folder_of
from nbutils.float16.report import Outcome
from nbutils.models.compare_device import Comparison, compare_to_cpu
from nbutils.openvino.config import FLOAT32, PerDevice
from nbutils.openvino.devices import resolve_device
from nbutils.openvino.models import expected_inputs, read_model
from nbutils.openvino.strings import family


def _on_device(
    parts: list[Part],
    models: list[ov.Model],
    device: str,
    tolerance: float,
    settings: PerDevice | None = None,
) -> Comparison:
    errors: dict[str, float] = {}
    for part, model in zip(parts, models, strict=True):
        found = compare_to_cpu(
            model, part.samples, device, settings, tolerance=tolerance, keep_state=part.keep_state
        )
        errors |= {
            (f"{part.name}: " if part.name else "") + name: error for name, error in found.errors.items()
        }
    return replace(found, errors=errors)


def _diagnose(outcome: Outcome, parts: list[Part], device: str, tolerance: float) -> Outcome:
    """For a device that is wrong."""
    families = {family(name) for name in resolve_device(device)}
    if "NPU" in families:
        return replace(
            outcome, diagnosis="An NPU cannot compute in float32, so precision cannot be ruled out."
        )
    retry = _on_device(
        parts, [part.model for part in parts], device, tolerance, dict.fromkeys(families, FLOAT32)
    )
    diagnosis = "It is wrong in float32 too, so precision is not the cause: suspect the plugin or the driver."
    if retry.ok:
        missed = ", in a way that the emulation misses" if outcome.verdict.ok else ""
        diagnosis = (
            f"It is right in float32, so the cause is precision{missed}. "
            "Set INFERENCE_PRECISION_HINT=f32 for this device."
        )
    return replace(outcome, device_in_float32=retry, diagnosis=diagnosis)


def command(
    source: str, inputs: Sequence[Path], device: str | None, target: Path | None, tolerance: float
) -> Outcome:
    if device is not None:
        resolve_device(device)
    folder = folder_of(source)
    if target is not None:
        check_target(target, folder)
    if folder is None and not inputs:  # an exit status must not rest on random numbers alone
        raise InputError(
            f"give --inputs FILE.npz, written with numpy.savez: {expected_inputs(read_model(source))}"
        )
    parts = find_parts(source, folder, inputs or None, keep_state=False)

    def on_device(models: list[ov.Model]) -> Comparison | None:
        return None if device is None else _on_device(parts, models, device, tolerance)

    scan = None if folder else find_overflow(parts[0].model, parts[0].samples)
    outcome = Outcome(check_parts(parts, tolerance), scan, on_device([part.model for part in parts]))
    if device and outcome.device and not outcome.device.ok and (outcome.verdict.ok or (scan and scan.ok)):
        outcome = _diagnose(outcome, parts, device, tolerance)
    if target is None:
        return outcome
    try:
        repairs, summary = repair_parts(parts, tolerance, folder, target)
    except RepairError as error:
        return replace(outcome, repair=f"Wrote nothing: {error}.")
    proof = on_device([repair.model for repair in repairs])
    return replace(
        outcome, repair=f"Wrote {target}.\n{summary}", repaired_file=target, repaired_on_device=proof
    )
