"""Sorts a model's tensors into those whose size matters to float16 and those that only look large."""

from dataclasses import dataclass

import numpy as np
import openvino as ov
from nbutils.openvino.graph import Key, is_float, key, kind, only_user, plain_constant, scalar
from nbutils.openvino.models import Sample, port_name

FLOAT16_MAX = 65504.0
REARRANGING = frozenset({"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Convert", "Broadcast", "Tile"})
SELECTING = frozenset(
    {"Slice", "StridedSlice", "Split", "VariadicSplit", "Gather", "GatherND", "GatherElements"}
)
COMPARING = frozenset({"Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual"})
_CARRY_A_MASK = REARRANGING | SELECTING | {
    *("Add", "Subtract", "Multiply", "Divide", "Select", "Maximum", "Minimum", "Clamp", "Concat", "Pad"),
    *("ScatterNDUpdate", "ScatterUpdate", "ScatterElementsUpdate", "SliceScatter", "ConvertLike"),
}  # fmt: skip
_END_A_MASK = COMPARING | {"Softmax", "ShapeOf", "ReduceMax"}
_MASK_FILL = -8192  # libraries fill with -10,000, -65,504, -1e9 or the lowest float32
_SOURCES = ("Parameter", "ReadValue", "RandomUniform")


@dataclass(frozen=True)
class Roles:
    constants: set[Key]
    masks: set[Key]
    norm_insides: set[Key]

    def is_activation(self, tensor: ov.Output) -> bool:
        """Whether a GPU stores this tensor in float16 as it runs, and its true size matters."""
        groups = (self.constants, self.masks, self.norm_insides)
        return (
            is_float(tensor)
            and kind(tensor.node) not in ("Result", "Assign")
            and not any(key(tensor) in group for group in groups)
        )


def find_roles(model: ov.Model, samples: list[Sample]) -> Roles:
    nodes = model.get_ordered_ops()
    constants: set[Key] = set()
    for node in nodes:
        if kind(node) not in _SOURCES and all(key(tensor) in constants for tensor in node.input_values()):
            constants.update(map(key, node.outputs()))
    mask_inputs = {
        key(port)
        for port in model.inputs
        if is_float(port) and any(_fills_a_mask(sample[port_name(port)]) for sample in samples)
    }
    insides = {key(inner.output(0)) for node in nodes for inner in _norm_starting_at(node)}
    return Roles(constants, _find_masks(nodes, mask_inputs), insides)


def _fills_a_mask(values: np.ndarray | None) -> bool:
    return values is not None and values.min(initial=0) <= _MASK_FILL and values.max(initial=0) < -_MASK_FILL


def _find_masks(nodes: list[ov.Node], mask_inputs: set[Key]) -> set[Key]:
    """What holds a very negative fill and leads only to a softmax, where minus infinity does as well."""
    harmless: set[Key] = set()

    def absorbs(use: ov.Input) -> bool:
        user = use.get_node()
        if kind(user) == "ScaledDotProductAttention":
            return use.get_index() == 3
        if kind(user) in _CARRY_A_MASK:
            return all(key(tensor) in harmless or not is_float(tensor) for tensor in user.outputs())
        return kind(user) in _END_A_MASK

    for node in reversed(nodes):
        harmless.update(
            key(t) for t in node.outputs() if is_float(t) and all(map(absorbs, t.get_target_inputs()))
        )
    masks = mask_inputs & harmless
    for node in nodes:
        outputs = harmless.intersection(map(key, node.outputs()))
        if outputs and kind(node) in _CARRY_A_MASK:
            inputs = node.input_values()
            if any(key(tensor) in masks or _fills_a_mask(plain_constant(tensor)) for tensor in inputs):
                masks |= outputs
    return masks


def _norm_starting_at(node: ov.Node) -> list[ov.Node]:
    """1 / sqrt(mean(x²) + eps), as written out in RMS and layer norms. The GPU computes it in float32."""
    if kind(node) != "Power" or scalar(node.input_value(1)) != 2:
        return []
    mean = only_user(node, "ReduceMean")
    with_eps = mean and only_user(mean, "Add")
    root = with_eps and only_user(with_eps, "Sqrt", "Power")
    if root is None or (kind(root) == "Power" and scalar(root.input_value(1)) not in (0.5, -0.5)):
        return []
    inverse = only_user(root, "Divide", "Power")
    inverts = inverse is not None and any(scalar(tensor) is not None for tensor in inverse.input_values())
    return [node, mean, with_eps, root, *([inverse] if inverts else [])]
