"""Measures every tensor's peak, by adding reductions to the graph and running it on the CPU in float32."""

import math
from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from nbutils.float16.graphs.roles import FLOAT16_MAX, REARRANGING, Roles, find_roles
from nbutils.openvino.config import FLOAT32
from nbutils.openvino.graph import Key, finite_peak, key, kind, only_user, plain_constant, private_copy
from nbutils.openvino.models import Sample, require_finite, run_samples
from nbutils.openvino.runtime import compile_model

_LINEAR = ("MatMul", "Convolution", "GroupConvolution")
_ARITHMETIC = ("Add", "Subtract", "Multiply", "Divide", *_LINEAR)
_NEVER_GROWING = ("Split", "VariadicSplit", "Relu", "Gelu", "Swish")
# Probes leave little to fuse, and OpenVINO 2026.4 can crash while it fuses two small linear layers.
NO_SNIPPETS = {"SNIPPETS_MODE": "DISABLE"}
_SMALL_BIAS = 32  # float16's last step


@dataclass(frozen=True)
class Scan:
    """`model` is a private copy, and `outputs` holds each sample's results.

    The peaks of `estimated` tensors, all within range, are those of a neighbour.
    """

    model: ov.Model
    roles: Roles
    peaks: dict[Key, float]
    estimated: set[Key]
    outputs: list[list[np.ndarray]]


def scan(model: ov.Model, samples: list[Sample], keep_state: bool) -> Scan:
    model = private_copy(model)
    roles = find_roles(model, samples)
    tensors = {key(tensor): tensor for node in model.get_ordered_ops() for tensor in node.outputs()}
    activations = [name for name, tensor in tensors.items() if roles.is_activation(tensor)]
    # Compiling a probe costs more than running it, so a tensor gets none if a neighbour will do.
    neighbours = {name: other for name in activations if (other := _neighbour(tensors[name], roles))}
    measured, outputs = _measure(model, [n for n in activations if n not in neighbours], samples, keep_state)
    for results in outputs:
        require_finite(model, results)

    def source(name: Key) -> Key:
        return name if name in measured else source(neighbours[name])

    # An infinity in float32, such as T5's log(0), is one in float16 too: what counts is the rest.
    doubtful = [
        name
        for name in activations
        if not math.isfinite(measured.get(name, 0))
        or (kind(tensors[name].node) in _NEVER_GROWING and measured[source(name)] > FLOAT16_MAX)
    ]
    if doubtful:
        measured |= _measure(model, doubtful, samples, keep_state, finite_only=True)[0]

    peaks = {name: measured[source(name)] for name in activations}
    estimated: set[Key] = set()
    for name in activations:
        exact = name in measured or (
            kind(tensors[name].node) in REARRANGING and neighbours[name] not in estimated
        )
        if not exact and peaks[name] <= FLOAT16_MAX:
            estimated.add(name)
    for name in roles.constants:
        if (peak := _constant_peak(tensors[name], roles)) > FLOAT16_MAX:
            peaks[name] = peak
    return Scan(model, roles, peaks, estimated, outputs)


def _neighbour(tensor: ov.Output, roles: Roles) -> Key | None:
    """The input of an operation that makes nothing larger, or the sum of a product and its small bias."""
    node = tensor.node
    if kind(node) in REARRANGING or kind(node) in _NEVER_GROWING:
        return key(node.input_value(0)) if roles.is_activation(node.input_value(0)) else None
    biased = only_user(node, "Add") if kind(node) in _LINEAR else None
    if biased is None or not roles.is_activation(biased.output(0)):
        return None
    bias = plain_constant(biased.input_value(1))
    return key(biased.output(0)) if bias is not None and finite_peak(bias) <= _SMALL_BIAS else None


def _constant_peak(tensor: ov.Output, roles: Roles) -> float:
    """A GPU clips constants to float16. That is harmless in a bound or a mask, but not in arithmetic."""
    users = [use.get_node() for use in tensor.get_target_inputs()]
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
    if tensor.partial_shape.rank.is_dynamic or len(tensor.partial_shape) == 0:
        tensor = ops.reshape(tensor, np.array([-1]), special_zero=False).output(0)
    axes = np.arange(len(tensor.partial_shape))
    return [ops.result(reduce(tensor, axes, keep_dims=False)) for reduce in (ops.reduce_max, ops.reduce_min)]


def _measure(
    model: ov.Model, names: list[Key], samples: list[Sample], keep_state: bool, finite_only: bool = False
) -> tuple[dict[Key, float], list[list[np.ndarray]]]:
    probed = model.clone()
    nodes = {node.friendly_name: node for node in probed.get_ops()}
    probes = [probe for name, index in names for probe in _probe(nodes[name].output(index), finite_only)]
    # Results run in their order. With the probes last, every tensor would stay in memory until the end.
    own = probed.get_results()
    for result in own:
        probed.remove_result(result)
    probed.add_results([*probes, *own])
    results = run_samples(compile_model(probed, "CPU", {"CPU": FLOAT32}, NO_SNIPPETS), samples, keep_state)
    extremes = np.reshape([result[: len(probes)] for result in results], (len(samples), -1, 2))
    peaks = (extremes * [1, -1]).max(axis=(0, 2), initial=0)
    return dict(zip(names, peaks.tolist(), strict=True)), [result[len(probes) :] for result in results]
