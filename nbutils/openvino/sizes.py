"""Finds which dynamic sizes are sure to be equal.

OpenVINO's converter knows the same, and uses it to take a tensor's shape from some earlier tensor.
"""

import openvino as ov
from nbutils.openvino.graph import kind

Size = int | tuple[ov.Output, int]  # a number, or the tensor and the axis where a dynamic size first appears

_KEEP_THE_SHAPE = {
    *("Convert", "GroupNormalization", "MVN", "Softmax", "Clamp", "Swish", "Sigmoid", "Tanh", "Relu", "Gelu"),
    *("Elu", "HSwish", "Mish", "SoftPlus", "Exp", "Abs", "Negative", "Sqrt"),
}
_BROADCASTING = {"Add", "Subtract", "Multiply", "Divide"}
_FARTHEST = 200  # operations back, which keeps within Python's limit on recursion


def _keeps_the_size(convolution: ov.Node, axis: int) -> bool:
    settings, kernel = convolution.get_attributes(), convolution.input_value(1).partial_shape[axis + 2]
    if kernel.is_dynamic or settings["strides"][axis] != 1:
        return False
    padding = settings["pads_begin"][axis] + settings["pads_end"][axis]
    return padding == (kernel.get_length() - 1) * settings["dilations"][axis]


def _inherited(node: ov.Node, axis: int, seen: dict[ov.Output, list[Size]], depth: int) -> Size | None:
    given, rank = node.input_values(), len(node.output(0).partial_shape)
    if not given or depth > _FARTHEST or any(tensor.partial_shape.rank.is_dynamic for tensor in given):
        return None
    if kind(node) == "Reshape" and kind(given[1].node) == "ShapeOf":
        given = given[1].node.input_values()
    elif kind(node) in _BROADCASTING:
        back = axis - rank
        operands = [tensor for tensor in given if len(tensor.partial_shape) >= -back]
        never_one = [tensor for tensor in operands if tensor.partial_shape[back].get_min_length() > 1]
        sizes = {sizes_of(tensor, seen, depth + 1)[back] for tensor in never_one[:1] or operands} - {1}
        return sizes.pop() if len(sizes) == 1 else None
    elif kind(node) == "Convolution":
        if axis == 1 or (axis > 1 and not _keeps_the_size(node, axis - 2)):
            return None
    elif kind(node) not in _KEEP_THE_SHAPE:
        return None
    return next(iter(sizes_of(given[0], seen, depth + 1)[axis:]), None)


def sizes_of(tensor: ov.Output, seen: dict[ov.Output, list[Size]], depth: int = 0) -> list[Size]:
    """Empty when the rank is unknown. `seen` keeps the answers of earlier calls."""
    if tensor not in seen:
        dimensions = list(tensor.partial_shape) if tensor.partial_shape.rank.is_static else []
        seen[tensor] = [
            size.get_length()
            if size.is_static
            else _inherited(tensor.node, axis, seen, depth) or (tensor, axis)
            for axis, size in enumerate(dimensions)
        ]
    return seen[tensor]
