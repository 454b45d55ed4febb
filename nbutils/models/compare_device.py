"""Compares an OpenVINO model's outputs on a device with those on the CPU in float32."""

from dataclasses import dataclass

import numpy as np
import openvino as ov
from nbutils.models.compare import compare_outputs, require_finite, require_values, without_padding
from nbutils.openvino import models
from nbutils.openvino.config import FLOAT32, PerDevice
from nbutils.openvino.devices import resolve_device
from nbutils.openvino.models import Inputs, ModelSource, Sample
from nbutils.openvino.runtime import compile_model, execution_devices
from nbutils.openvino.strings import normalize_device
from nbutils.report import TOLERANCE, ErrorReport, Rows, check_tolerance, percent


@dataclass(frozen=True, repr=False)
class Comparison(ErrorReport):
    device: str
    devices: list[str]
    _json = ("ok", "relative_error", "devices")

    def _findings(self) -> list[str]:
        where, verdict = ", ".join(self.devices), "matches" if self.ok else "DIFFERS from"
        limit = f"a tolerance of {self.tolerance * 100:g}%"
        return [f"{self.device} (ran on {where}) {verdict} the CPU in float32, at {limit}"]

    def _rows(self) -> Rows:
        return [("output", "relative error"), *((name, percent(e)) for name, e in self.errors.items())]


def _run(
    model: ov.Model, samples: list[Sample], device: str, per_device: PerDevice | None, keep_state: bool
) -> tuple[list[dict[str, np.ndarray]], list[str]]:
    """Frees the compiled model on return, so that only one is ever in memory."""
    compiled = compile_model(model, device, per_device)
    results = (models.named_outputs(model, one) for one in models.run_samples(compiled, samples, keep_state))
    return list(map(without_padding, results, samples)), execution_devices(compiled)


def compare_to_cpu(
    model: ModelSource,
    inputs: Inputs,
    device: str,
    per_device: PerDevice | None = None,
    *,
    tolerance: float = TOLERANCE,
    keep_state: bool = False,
) -> Comparison:
    """Runs `inputs` on `device` and on the CPU in float32, and reports the worst output."""
    check_tolerance(tolerance)
    resolve_device(device)
    model = models.read_model(model)
    samples = models.read_inputs(model, inputs)
    actual, devices = _run(model, samples, device, per_device, keep_state)
    expected, _ = _run(model, samples, "CPU", {"CPU": FLOAT32}, keep_state)
    for reference in expected:
        require_finite(reference)
    require_values(array.size for outputs in expected for array in outputs.values())
    return Comparison(compare_outputs(actual, expected), tolerance, normalize_device(device), devices)
