"""Helpers that inspect the nodes and the tensors of an OpenVINO graph."""

import math

import numpy as np
import openvino as ov
from nbutils.openvino.models import as_numbers

Key = tuple[str, int]
VARYING = ("Parameter", "ReadValue", "RandomUniform")
REARRANGING = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Convert", "Broadcast", "Tile"}
SELECTING = {"Slice", "StridedSlice", "Split", "VariadicSplit", "Gather", "GatherND", "GatherElements"}
MOVING_VALUES = REARRANGING | SELECTING


def key(tensor: ov.Output) -> Key:
    """Identifies a tensor, also in a clone. The names must be unique, as after `private_copy`."""
    return tensor.node.friendly_name, tensor.index


def kind(node: ov.Node) -> str:
    return node.get_type_name()


def is_float(tensor: ov.Output) -> bool:
    return tensor.element_type.is_real()


def private_copy(model: ov.Model) -> ov.Model:
    """A clone whose nodes have unique names. It shares the weights."""
    copy, taken = model.clone(), set()
    for node in copy.get_ordered_ops():
        while node.friendly_name in taken:
            node.friendly_name += "'"
        taken.add(node.friendly_name)
    return copy


def plain_constant(tensor: ov.Output) -> np.ndarray | None:
    """The values of a float constant, also behind the Convert that float16 files put after it."""
    node = tensor.node
    if kind(node) == "Convert":
        node = node.input_value(0).node
    if kind(node) != "Constant" or not is_float(node.output(0)) or node.output(0).element_type.bitwidth < 16:
        return None
    return as_numbers(node.get_tensor_view())


def peak_of(values: np.ndarray) -> float:
    """NaN if there is one among them."""
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))


def finite_peak(values: np.ndarray) -> float:
    return peak if math.isfinite(peak := peak_of(values)) else finite_peak(values[np.isfinite(values)])


def scalar(tensor: ov.Output) -> float | None:
    node = tensor.node.input_value(0).node if kind(tensor.node) == "Convert" else tensor.node
    if kind(node) != "Constant" or math.prod(node.shape) != 1:
        return None
    return float(as_numbers(node.get_tensor_view()).item())


def sources(node: ov.Node) -> list[ov.Node]:
    return [tensor.node for tensor in node.input_values()]


def users(node: ov.Node) -> list[ov.Node]:
    return [use.get_node() for tensor in node.outputs() for use in tensor.get_target_inputs()]


def only_user(node: ov.Node, *kinds: str) -> ov.Node | None:
    found = users(node)
    return found[0] if len(found) == 1 and kind(found[0]) in kinds else None


def constant_keys(model: ov.Model) -> set[Key]:
    """The tensors that depend on no input."""
    found: set[Key] = set()
    for node in model.get_ordered_ops():
        if kind(node) not in VARYING and all(key(tensor) in found for tensor in node.input_values()):
            found.update(map(key, node.outputs()))
    return found
