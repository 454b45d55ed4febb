"""Computes the parts of a graph that depend only on constants and on shapes."""

import math
from collections.abc import Mapping

import numpy as np
import openvino as ov
from nbutils.openvino.graph import kind
from nbutils.openvino.models import as_numbers
from nbutils.openvino.sizes import Size, sizes_of

Shape = tuple[int, ...]
Shapes = Mapping[ov.Output, Shape]

# Nothing here compares or clamps, so a shape that is right for large unrelated sizes is right for all.
_FOLDABLE = {
    *("Constant", "Convert", "Reshape", "Squeeze", "Unsqueeze", "Broadcast", "Concat", "Gather", "Slice"),
    *("StridedSlice", "Range", "Add", "Subtract", "Multiply", "Divide", "ReduceProd"),
}


class NotConstantError(Exception):
    """The tensor depends on the model's inputs."""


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
