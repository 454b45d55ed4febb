"""Measures every tensor's peak, by adding reductions to the graph and running it on the CPU in float32."""

import math
from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from nbutils.openvino.config import FLOAT32
from nbutils.openvino.graph import (
    FLOAT16_MAX,
    REARRANGING,
    Key,
    Roles,
    find_roles,
    finite_peak,
    key,
    kind,
    plain_constant,
    private_copy,
)
from nbutils.openvino.models import Sample, require_finite, run_samples
from nbutils.openvino.runtime import compile_model

_ARITHMETIC = ("Add", "Subtract", "Multiply", "Divide", "MatMul", "Convolution", "GroupConvolution")


@dataclass(frozen=True)
class Scan:
    """`model` is a private copy. `peaks` is in graph order, and `outputs` holds each sample's results."""

    model: ov.Model
    roles: Roles
    peaks: dict[Key, float]
    outputs: list[list[np.ndarray]]


def scan(model: ov.Model, samples: list[Sample], keep_state: bool) -> Scan:
    model = private_copy(model)
    roles = find_roles(model, samples)
    tensors = [tensor for node in model.get_ordered_ops() for tensor in node.outputs()]
    activations = [tensor for tensor in tensors if roles.is_activation(tensor)]
    # Rearranged values keep their peak, and probing them would only stop the plugin from fusing.
    sources = {
        key(tensor): key(tensor.node.input_value(0))
        for tensor in activations
        if kind(tensor.node) in REARRANGING and roles.is_activation(tensor.node.input_value(0))
    }
    probed = [key(tensor) for tensor in activations if key(tensor) not in sources]
    measured, outputs = _measure(model, probed, samples, keep_state, finite_only=False)
    for results in outputs:
        require_finite(model, results)
    # An infinity in float32, such as T5's log(0), is one in float16 too. What counts is the rest.
    if infinite := [name for name, peak in measured.items() if not math.isfinite(peak)]:
        measured |= _measure(model, infinite, samples, keep_state, finite_only=True)[0]

    peaks: dict[Key, float] = {}
    for tensor in tensors:
        name = key(tensor)
        if name in sources:
            peaks[name] = peaks[sources[name]]
        elif name in measured:
            peaks[name] = measured[name]
        elif (peak := _constant_peak(tensor, roles)) > FLOAT16_MAX:
            peaks[name] = peak
    return Scan(model, roles, peaks, outputs)


def _constant_peak(tensor: ov.Output, roles: Roles) -> float:
    """A GPU clips constants to float16. That is harmless in a bound or a mask, but not in arithmetic."""
    users = [use.get_node() for use in tensor.get_target_inputs()] if key(tensor) in roles.constants else []
    if not any(kind(user) in _ARITHMETIC and roles.is_activation(user.output(0)) for user in users):
        return 0.0
    values = plain_constant(tensor)
    return 0.0 if values is None or values.dtype == np.float16 else finite_peak(values)


def _probe(tensor: ov.Output, finite_only: bool) -> list[ov.Node]:
    """The largest and the smallest value. Abs would need a copy of the tensor."""
    if tensor.element_type != ov.Type.f32:
        tensor = ops.convert(tensor, ov.Type.f32).output(0)
    if finite_only:
        tensor = ops.select(ops.is_finite(tensor), tensor, np.float32(0)).output(0)
    flat = ops.reshape(tensor, np.array([-1]), special_zero=False)
    return [reduce(flat, np.array([0]), keep_dims=True) for reduce in (ops.reduce_max, ops.reduce_min)]


def _measure(
    model: ov.Model, names: list[Key], samples: list[Sample], keep_state: bool, finite_only: bool
) -> tuple[dict[Key, float], list[list[np.ndarray]]]:
    probed = model.clone()
    if names:
        nodes = {node.friendly_name: node for node in probed.get_ops()}
        extremes = [node for name, index in names for node in _probe(nodes[name].output(index), finite_only)]
        probed.add_results([ops.result(ops.concat(extremes, axis=0))])
    results = run_samples(compile_model(probed, "CPU", {"CPU": FLOAT32}), samples, keep_state)
    if not names:
        return {}, results
    peaks = np.max([result.pop().reshape(-1, 2) * [1, -1] for result in results], axis=(0, 2), initial=0)
    return dict(zip(names, peaks.tolist(), strict=True)), results
