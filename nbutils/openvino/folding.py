"""Infers shapes, and computes the parts of a graph that depend only on them and on constants."""

import math
from collections.abc import Mapping

import numpy as np
import openvino as ov
from nbutils.openvino.graph import kind
from nbutils.openvino.models import as_numbers

Shape = tuple[int, ...]
Shapes = Mapping[ov.Output, Shape]
Size = int | tuple[ov.Output, int]  # a number, or the tensor and the axis where a dynamic size first appears

# Nothing here compares or clamps, so a shape that is right for large unrelated sizes is right for all.
_FOLDABLE = {
    *("Constant", "Convert", "Reshape", "Squeeze", "Unsqueeze", "Broadcast", "Concat", "Gather", "Slice"),
    *("StridedSlice", "Range", "Add", "Subtract", "Multiply", "Divide", "ReduceProd"),
}
_KEEP_THE_SHAPE = {
    *("Convert", "GroupNormalization", "MVN", "Softmax", "Clamp", "Swish", "Sigmoid", "Tanh", "Relu", "Gelu"),
    *("Elu", "HSwish", "Mish", "SoftPlus", "Exp", "Abs", "Negative", "Sqrt"),
}
_BROADCASTING = {"Add", "Subtract", "Multiply", "Divide"}
_FARTHEST = 200  # operations back, which keeps within Python's limit on recursion


class NotConstantError(Exception):
    """The tensor depends on the model's inputs."""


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
    """Shows which dynamic sizes are sure to be equal. Empty if the rank is unknown. `seen` is a cache.

    OpenVINO's converter knows the same, and uses it to take a tensor's shape from some earlier tensor.
    """
    if tensor not in seen:
        dimensions = list(tensor.partial_shape) if tensor.partial_shape.rank.is_static else []
        seen[tensor] = [
            size.get_length()
            if size.is_static
            else _inherited(tensor.node, axis, seen, depth) or (tensor, axis)
            for axis, size in enumerate(dimensions)
        ]
    return seen[tensor]


def _shape(tensor: ov.Output, shapes: Shapes) -> Shape:
    if tensor.partial_shape.is_static:
        return tuple(tensor.shape)
    if tensor in shapes:
        return shapes[tensor]
    seen: dict[ov.Output, list[Size]] = {}
    known = {
        size: n
        for other, shape in shapes.items()
        for size, n in zip(sizes_of(other, seen), shape, strict=False)
    }
    found = [size if isinstance(size, int) else known.get(size, -1) for size in sizes_of(tensor, seen)]
    if not found or -1 in found:
        raise NotConstantError
    return tuple(found)


def _evaluate(tensor: ov.Output, shapes: Shapes) -> ov.Tensor:
    node = tensor.node
    if kind(node) == "ShapeOf":
        source = node.input_value(0)
        return ov.Tensor(np.array(_shape(source, shapes), tensor.element_type.to_dtype()))
    if kind(node) not in _FOLDABLE or tensor.partial_shape.is_dynamic:
        raise NotConstantError
    outputs = ov.TensorVector([ov.Tensor(tensor.element_type, tensor.shape)])
    if not node.evaluate(outputs, ov.TensorVector([_evaluate(x, shapes) for x in node.input_values()])):
        raise NotConstantError
    return outputs[0]


def fold(tensor: ov.Output, shapes: Shapes) -> np.ndarray | None:
    """The values of `tensor` when the dynamic tensors have `shapes`, or None if they depend on more."""
    try:
        result = _evaluate(tensor, shapes)
    except (NotConstantError, RuntimeError):
        return None
    return as_numbers(result).copy()


def reshaped(reshape: ov.Node, shapes: Shapes) -> Shape | None:
    """The shape of a Reshape's result, or None if it is unknown or impossible."""
    pattern, before = fold(reshape.input_value(1), shapes), shapes[reshape.input_value(0)]
    if pattern is None:
        return None
    copies = reshape.get_attributes()["special_zero"]
    sizes = [before[axis] if copies and size == 0 else size for axis, size in enumerate(pattern.tolist())]
    known = math.prod(size for size in sizes if size != -1)
    after = tuple(math.prod(before) // max(known, 1) if size == -1 else size for size in sizes)
    return after if math.prod(after) == math.prod(before) else None
