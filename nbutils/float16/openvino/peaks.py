"""Measures the largest magnitude (the peak) of every tensor in an OpenVINO model, in float32."""

from dataclasses import dataclass

import numpy as np
import openvino as ov
from nbutils.float16.limits import FLOAT16_MAX
from nbutils.float16.openvino.tensor_roles import Roles, find_roles
from nbutils.models.compare import require_finite
from nbutils.openvino.graph import Key, finite_peak, key, kind, plain_constant, private_copy, users
from nbutils.openvino.interpreter import Interpreter, Step
from nbutils.openvino.models import Sample, named_outputs

_ARITHMETIC = ("Add", "Subtract", "Multiply", "Divide", "MatMul", "Convolution", "GroupConvolution")


@dataclass(frozen=True)
class Scan:
    """`model` is a private copy, and `outputs` holds each sample's results."""

    model: ov.Model
    roles: Roles
    peaks: dict[Key, float]
    outputs: list[list[np.ndarray]]


def scan(model: ov.Model, samples: list[Sample], keep_state: bool) -> Scan:
    interpreter = Interpreter(model := private_copy(model))
    measured: dict[Key, float] = {}

    def measure(step: Step, arrays: list[np.ndarray]) -> list[np.ndarray]:
        results = interpreter.compute(step, arrays)
        for name, values in zip(step.outputs, results, strict=True):
            if values.dtype.kind == "f" and not step.is_constant:
                # An infinity in float32, such as T5's log(0), is one in float16 too: what counts is the rest.
                measured[name] = max(measured.get(name, 0.0), finite_peak(values))
        return results

    outputs = list(interpreter.run(samples, measure, lambda _, array: array, {} if keep_state else None))
    for results in outputs:
        require_finite(named_outputs(model, results))
    roles, peaks = find_roles(model, samples, measured), {}
    for tensor in (tensor for node in model.get_ordered_ops() for tensor in node.outputs()):
        if roles.is_activation(tensor) and key(tensor) in measured:
            peaks[key(tensor)] = measured[key(tensor)]
        elif key(tensor) in roles.constants and (peak := _constant_peak(tensor, roles)) > FLOAT16_MAX:
            peaks[key(tensor)] = peak
    return Scan(model, roles, peaks, outputs)


def _constant_peak(tensor: ov.Output, roles: Roles) -> float:
    """A GPU clips constants to float16. That is harmless in a bound or a mask, but not in arithmetic."""
    node = tensor.node
    if not any(kind(user) in _ARITHMETIC and roles.is_activation(user.output(0)) for user in users(node)):
        return 0.0
    if kind(node) == "Convert" and node.get_input_element_type(0) == ov.Type.f16:
        return 0.0
    values = plain_constant(tensor)
    return 0.0 if values is None else finite_peak(values)
