"""Finds the tensors that may exceed float16's range without harm: masks, constants and float32 regions."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import openvino as ov
from nbutils.float16.openvino.plugin import plan
from nbutils.models.compare import MASK_FILL
from nbutils.openvino import graph
from nbutils.openvino.graph import Key, constant_keys, is_float, key, kind, plain_constant, users
from nbutils.openvino.models import Sample, port_name

COMPARING = frozenset({"Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual"})
_CARRY_A_MASK = graph.MOVING_VALUES | {
    *("Add", "Subtract", "Multiply", "Divide", "Select", "Maximum", "Minimum", "Clamp", "Concat", "Pad"),
    *("ScatterNDUpdate", "ScatterUpdate", "ScatterElementsUpdate", "SliceScatter", "ConvertLike"),
}  # fmt: skip
_END_A_MASK = COMPARING | {"Softmax", "ShapeOf", "ReduceMax"}


@dataclass(frozen=True)
class Roles:
    """A GPU computes the `protected` tensors, and all that reads them, in float32."""

    constants: set[Key]
    masks: set[Key]
    protected: set[Key]

    def is_activation(self, tensor: ov.Output) -> bool:
        """Whether a GPU stores this tensor in float16 as it runs, and its true size matters."""
        groups = (self.constants, self.masks, self.protected)
        return (
            is_float(tensor)
            and kind(tensor.node) not in ("Result", "Assign")
            and not any(key(tensor) in group for group in groups)
        )


def find_roles(model: ov.Model, samples: list[Sample], peaks: Mapping[Key, float]) -> Roles:
    nodes, planned = model.get_ordered_ops(), plan(model)
    mask_inputs = {
        key(port)
        for port in model.inputs
        if is_float(port) and any(_has_mask_values(sample[port_name(port)]) for sample in samples)
    }
    unrounded = planned.float32 - planned.cast_back
    protected = {
        key(tensor)
        for node in nodes
        if node.friendly_name in unrounded
        and all(
            user.friendly_name in planned.float32 or kind(user) in ("Result", "ShapeOf")
            for user in users(node)
        )
        for tensor in node.outputs()
    }
    return Roles(constant_keys(model), _find_masks(nodes, mask_inputs, peaks), protected)


def _has_mask_values(values: np.ndarray | None) -> bool:
    return values is not None and values.min(initial=0) <= MASK_FILL and values.max(initial=0) < -MASK_FILL


def leading_to_softmax(nodes: list[ov.Node]) -> set[Key]:
    """The tensors in which minus infinity does as well as any very negative number."""
    harmless: set[Key] = set()

    def absorbs(use: ov.Input) -> bool:
        user = use.get_node()
        if kind(user) == "ScaledDotProductAttention":
            return use.get_index() == 3
        if kind(user) in ("Subtract", "Divide") and use.get_index() == 1:
            return False
        if kind(user) in _CARRY_A_MASK:
            return all(key(tensor) in harmless or not is_float(tensor) for tensor in user.outputs())
        return kind(user) in _END_A_MASK

    for node in reversed(nodes):
        floats = filter(is_float, node.outputs())
        harmless.update(key(tensor) for tensor in floats if all(map(absorbs, tensor.get_target_inputs())))
    return harmless


def _find_masks(nodes: list[ov.Node], mask_inputs: set[Key], peaks: Mapping[Key, float]) -> set[Key]:
    """The tensors that hold very negative mask values and lead only to a softmax."""
    harmless = leading_to_softmax(nodes)
    masks = mask_inputs & harmless
    for node in nodes:
        outputs = harmless.intersection(map(key, node.outputs()))
        if outputs and kind(node) in _CARRY_A_MASK:
            inputs = node.input_values()
            filled = [key(t) in masks or _has_mask_values(plain_constant(t)) for t in inputs]
            others = [peaks.get(key(t), 0) for t, is_fill in zip(inputs, filled, strict=True) if not is_fill]
            # A mask value is multiplied by 0 or 1. With a larger factor, it is not a mask.
            scales = kind(node) == "Multiply" or (
                kind(node) == "Divide" and plain_constant(inputs[1]) is None
            )
            if any(filled) and not (scales and max(others, default=0) > 1):
                masks |= outputs
    return masks
