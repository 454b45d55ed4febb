"""What `nbutils check` does: scan a model, hold a device against the CPU, and write a repair."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from nbutils.float16.graphs.overflow import OverflowReport, find_overflow
from nbutils.float16.graphs.repair import RepairError, repair_overflow
from nbutils.openvino.compare import Comparison, compare_to_cpu
from nbutils.openvino.config import FLOAT32
from nbutils.openvino.devices import resolve_device
from nbutils.openvino.models import Sample, expected_inputs, last_line, load_inputs, load_model
from nbutils.openvino.strings import family
from nbutils.report import Report
from nbutils.store.writing import check_new, whole


@dataclass(frozen=True, repr=False)
class Outcome(Report):
    scan: OverflowReport
    device: Comparison | None = None
    device_in_float32: Comparison | None = None
    diagnosis: str | None = None
    repair: str | None = None
    repaired_file: Path | None = None
    repaired_on_device: Comparison | None = None
    _json = (
        *("ok", "device", "device_in_float32", "diagnosis"),
        *("repair", "repaired_file", "repaired_on_device"),
    )

    @property
    def ok(self) -> bool:
        """About the model that was checked, also when a repair was written."""
        return self.scan.ok and (self.device is None or self.device.ok)

    def _findings(self) -> list[str]:
        in_float32 = self.device_in_float32 and f"In float32: {self.device_in_float32}"
        repaired = self.repaired_on_device and f"Repaired: {self.repaired_on_device}"
        parts = (self.scan, self.device, in_float32, self.diagnosis, self.repair, repaired)
        return "\n\n".join(str(part) for part in parts if part).splitlines()

    def as_json(self) -> dict[str, Any]:
        return self.scan.as_json() | super().as_json()


def _read_sample(model: ov.Model, path: Path) -> Sample:
    if not zipfile.is_zipfile(path):
        problem = "is not an .npz file" if path.exists() else "does not exist"
        raise ValueError(f"{path} {problem}; write one with numpy.savez: {expected_inputs(model)}")
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
    except Exception as error:  # zipfile, zlib and numpy each raise their own
        raise ValueError(f"cannot read {path}: {error}; {expected_inputs(model)}") from None
    # numpy.savez calls the arrays that it was given without names arr_0, arr_1, ...
    if list(arrays) == [f"arr_{index}" for index in range(len(model.inputs))]:
        arrays = {index: array for index, array in enumerate(arrays.values())}  # noqa: C416
    try:
        return load_inputs(model, arrays)[0]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _check_target(target: Path) -> None:
    if target.suffix != ".xml":
        raise ValueError(f"the repair is written as OpenVINO IR, so {target} must end in .xml")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {target.parent} to write the repair in")
    check_new(target)
    check_new(target.with_suffix(".bin"))


def _save(model: ov.Model, target: Path) -> None:
    with whole(target) as unfinished:
        try:
            ov.save_model(model, unfinished, compress_to_fp16=False)
        except RuntimeError as error:
            raise OSError(f"cannot write {target}; is the disk full? ({last_line(error)})") from None


def _diagnose(
    outcome: Outcome, model: ov.Model, samples: list[Sample], device: str, tolerance: float
) -> Outcome:
    """For a device that is wrong although nothing is known to overflow."""
    families = {family(name) for name in resolve_device(device)}
    if "NPU" in families:
        return replace(
            outcome, diagnosis="An NPU cannot compute in float32, so precision cannot be ruled out."
        )
    retry = compare_to_cpu(model, samples, device, dict.fromkeys(families, FLOAT32), tolerance=tolerance)
    if not retry.ok:
        diagnosis = (
            "It is wrong in float32 too, so precision is not the cause: suspect the plugin or the driver."
        )
    else:
        suspects = ["rounding", "values too small for 16 bits"]
        suspects += [f"overflow inside {' or '.join(outcome.scan.unseen)}"] * bool(outcome.scan.unseen)
        suspects += ["the stamped factor"] * bool(outcome.scan.stamped_factor)
        diagnosis = (
            f"It is right in float32, so the cause is precision: {', or '.join(suspects)}. "
            "Set INFERENCE_PRECISION_HINT=f32 for this device."
        )
    return replace(outcome, device_in_float32=retry, diagnosis=diagnosis)


def check(
    path: Path, inputs: Sequence[Path], device: str | None, target: Path | None, tolerance: float
) -> Outcome:
    if target is not None:
        _check_target(target)
    if device is not None:
        resolve_device(device)
    model = load_model(path)
    if not inputs:
        raise ValueError(f"give --inputs FILE.npz, written with numpy.savez: {expected_inputs(model)}")
    samples = [_read_sample(model, file) for file in inputs]

    def on_device(candidate: ov.Model) -> Comparison | None:
        return None if device is None else compare_to_cpu(candidate, samples, device, tolerance=tolerance)

    outcome = Outcome(find_overflow(model, samples), on_device(model))
    if device is not None and outcome.scan.ok and not outcome.ok:
        outcome = _diagnose(outcome, model, samples, device, tolerance)
    if target is None:
        return outcome
    try:
        repaired = repair_overflow(model, samples)
    except RepairError as error:
        return replace(outcome, repair=f"Wrote nothing: {error}.")
    _save(repaired, target)
    return replace(
        outcome, repair=f"Wrote {target}.", repaired_file=target, repaired_on_device=on_device(repaired)
    )
