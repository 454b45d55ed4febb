"""The torch operators that keep a `QuantizedWeight` as integers. Each returns None for other cases."""

from collections.abc import Callable
from typing import Any

import torch
from nbutils.kernels.int8.linear import operators
from nbutils.kernels.int8.linear.dispatch import linear
from nbutils.kernels.int8.packed import Packed


def _is_quantized(weight: Any, ndim: int, transposed: bool | None = None) -> bool:
    """Whether it is a quantized matrix or, with three dimensions, a stack of them."""
    if len(getattr(weight, "sizes", ())) != ndim or weight.sizes[-1] != weight.packed.inputs:
        return False
    return transposed in (None, weight.transposed)


def _parts(weight: Any) -> tuple[Any, ...]:
    return weight.codes, weight.scale, weight.group_size


def _changed(weight: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Packed:
    return Packed(change(weight.codes), change(weight.scale), weight.packed.scheme, weight.packed.inputs)


def _picked(weight: Any, pick: Callable[[torch.Tensor], torch.Tensor]) -> Packed:
    """`pick` selects along the first dimension."""
    return _changed(weight, lambda part: pick(part.unflatten(0, (weight.sizes[0], -1))).flatten(0, -2))


def _alias(weight: Any) -> Any:
    return type(weight)(weight.packed, weight.dtype, weight.sizes, weight.transposed)


def _to(weight: Any, *, dtype: Any = None, device: Any = None, copy: bool = False, **options: Any) -> Any:
    """The scale keeps its dtype, since rounding it would change every weight."""
    dtype, reorders = dtype or weight.dtype, options.get("memory_format") == torch.contiguous_format
    if not dtype.is_floating_point or (reorders and weight.transposed):
        return None
    packed = _changed(weight, lambda part: part.to(device or weight.device, copy=copy))
    return type(weight)(packed, dtype, weight.sizes, weight.transposed)


def _transpose(weight: Any, one: int = 0, other: int = 1) -> Any:
    ndim = len(weight.sizes)
    if not (_is_quantized(weight, ndim) and {one % ndim, other % ndim} == {ndim - 2, ndim - 1}):
        return None
    return type(weight)(weight.packed, weight.dtype, weight.sizes, not weight.transposed)


def _select(weight: Any, dim: int, index: int) -> Any:
    if not (_is_quantized(weight, 3) and dim == 0):
        return None
    return type(weight)(_picked(weight, lambda part: part[index]), weight.dtype, (), weight.transposed)


def _index(weight: Any, indices: list[Any]) -> Any:
    if not (_is_quantized(weight, 3) and len(indices) == 1 and indices[0].ndim == 1):
        return None
    packed, sizes = _picked(weight, lambda part: part[indices[0]]), (-1, *weight.sizes[1:])
    return type(weight)(packed, weight.dtype, sizes, weight.transposed) if packed.outputs else None


def _embedding(weight: Any, ids: torch.Tensor, *_options: Any) -> Any:
    """`index_select` refuses a negative id, as torch's embedding does."""
    if not _is_quantized(weight, 2, False):
        return None
    rows = _changed(weight, lambda part: part.index_select(0, ids.flatten()))
    return rows.floats(slice(None), weight.dtype).view(*ids.shape, rows.inputs)


def _addmm(bias: Any, x: Any, weight: Any, **factors: Any) -> Any:
    if (
        factors
        or not _is_quantized(weight, 2)
        or hasattr(x, "floats")
        or (bias is not None and bias.ndim != 1)
    ):
        return None
    if weight.transposed:
        return linear(x, weight.packed, bias)
    return operators.input_gradient(x, *_parts(weight), weight.sizes[1], None) if bias is None else None


def _grouped_mm(x: Any, weight: Any, offs: Any = None, *others: Any) -> Any:
    if (
        others
        or not _is_quantized(weight, 3)
        or x.ndim != 2
        or offs is None
        or offs.shape != weight.sizes[:1]
    ):
        return None
    if weight.transposed:
        return operators.linear(x, *_parts(weight), None, offs, None)
    return operators.input_gradient(x, *_parts(weight), weight.sizes[2], offs)


def _bmm(x: Any, weight: Any) -> Any:
    if _is_quantized(x, 3, False) and not hasattr(weight, "floats"):
        result = _bmm(weight.mT, _transpose(x, 1, 2))
        return None if result is None else result.mT.contiguous()
    if not _is_quantized(weight, 3, True) or hasattr(x, "floats") or x.shape[0] != weight.sizes[0]:
        return None
    ends = torch.arange(1, len(x) + 1, device=x.device) * x.shape[1]
    return _grouped_mm(x.flatten(0, 1), weight, ends).unflatten(0, x.shape[:2])


def _convolution(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, _dilation: Any, *rest: Any
) -> Any:
    """A 1 x 1 convolution is a linear layer over the channels. `rest` has `transposed` and `groups`."""
    if set(getattr(weight, "sizes", ())[2:]) != {1} or any(padding) or rest[0] or {*stride, rest[2]} != {1}:
        return None
    result = linear(x.movedim(1, -1), weight.packed, bias).movedim(-1, 1)
    return result.contiguous() if x.is_contiguous() else result


def _layout(weight: Any) -> Any:
    return hasattr(weight, "packed") and (weight.sizes, weight.transposed)


def _equal(one: Any, other: Any) -> bool | None:
    """Asked of tied weights."""
    if _layout(one) != _layout(other) or one.packed.scheme != other.packed.scheme:
        return None
    return one.codes.equal(other.codes) and one.scale.equal(other.scale)


def _copy_into(target: Any, source: Any, *_options: Any) -> Any:
    """For `load_state_dict`, from a weight that is stored alike."""
    if _layout(target) != _layout(source) or target.packed.scheme != source.packed.scheme:
        return None
    if [(x.shape, x.dtype) for x in _parts(target)[:2]] != [(x.shape, x.dtype) for x in _parts(source)[:2]]:
        return None
    target.codes.copy_(source.codes)
    target.scale.copy_(source.scale)
    return target


OPERATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("aten::detach", "aten::alias"), _alias),
    "aten::_to_copy": _to,
    "aten::clone": lambda weight, **options: _to(weight, copy=True, **options),
    **dict.fromkeys(("aten::t", "aten::transpose.int"), _transpose),
    "aten::permute": lambda weight, order: _transpose(weight) if list(order) == [1, 0] else None,
    "aten::select.int": _select,
    "aten::index.Tensor": _index,
    "aten::embedding": _embedding,
    "aten::addmm": _addmm,
    "aten::mm": lambda x, weight: _addmm(None, x, weight),
    "aten::bmm": _bmm,
    **dict.fromkeys(("aten::_grouped_mm", "transformers::grouped_mm_fallback"), _grouped_mm),
    "aten::convolution": _convolution,
    "aten::equal": _equal,
    "aten::copy_": _copy_into,
}
