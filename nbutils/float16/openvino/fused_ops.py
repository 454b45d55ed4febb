"""Emulates the GPU kernels that round to float16 internally, such as attention, norms and products.

Each function takes a step, its rounded inputs, the rounding, and the operation in float32.
The sums are those of an Iris Xe. A GPU with matrix units adds in float32, and does better.
"""

import math
from collections.abc import Callable

import numpy as np
from nbutils.float16.limits import FLOAT16_MAX
from nbutils.float16.openvino.patterns import has_kernel_axes, over_channels
from nbutils.float16.openvino.plugin import NORMS
from nbutils.float16.openvino.release import SINCE_2026_5
from nbutils.float16.openvino.rounding import Half
from nbutils.openvino.graph import key, kind, peak_of, sources, users
from nbutils.openvino.interpreter import Step

Arrays = list[np.ndarray]
Exact = Callable[[Arrays], np.ndarray]
_LARGEST_EXPONENT = math.log(np.finfo(np.float32).max)
_STALLS_AFTER = 2048  # a float16 sum of this many equal terms stops growing
_TILE = 16  # a linear layer sums this many terms separately, and then adds them to the total


def apply_float32_overflow(operation: str, x: np.ndarray, result: np.ndarray) -> np.ndarray:
    """log(1 + exp(x)) and log(softmax(x)) are computed naively, so they overflow in float32 too."""
    if operation == "SoftPlus":
        return result if SINCE_2026_5 else np.where(x > _LARGEST_EXPONENT, np.float32(np.inf), result)
    return np.where(result < 2 - _LARGEST_EXPONENT, np.float32(-np.inf), result)


def _soft_plus(step: Step, arrays: Arrays, half: Half, exact: Exact) -> np.ndarray:
    result = exact(arrays)
    return half(apply_float32_overflow(step.kind, arrays[0], result) if half.overflows else result)


def _log_softmax(_step: Step, arrays: Arrays, half: Half, exact: Exact) -> np.ndarray:
    result = exact(arrays)
    # The kernel rounds twice, so the two smallest subnormals may become zero as well.
    probabilities = np.where(result < math.log(2.0**-23), np.float32(0), half(np.exp(result)))
    return half(np.log(probabilities) if half.underflows else result)


def _divide(_step: Step, arrays: Arrays, half: Half, _exact: Exact) -> np.ndarray:
    """It multiplies by the reciprocal, which overflows for a tiny divisor and underflows for a large one."""
    inverse = Half(overflows=half.underflows, underflows=half.overflows)
    return half(arrays[0] * inverse(1 / arrays[1]))


def _reduce_l2(_step: Step, arrays: Arrays, half: Half, exact: Exact) -> np.ndarray:
    return half(exact([np.sqrt(half(np.square(arrays[0]))), *arrays[1:]]))


def _norm(step: Step, arrays: Arrays, half: Half, exact: Exact) -> np.ndarray:
    """A norm's own kernel stores the inverse deviation in float16. Decomposed, it stores the squares."""
    attributes, x = step.node.get_attributes(), arrays[0]
    if step.kind == "GroupNormalization":
        x, axes, eps = x.reshape(len(x), attributes["num_groups"], -1), (-1,), attributes["epsilon"]
    elif attributes.get("normalize_variance", True) and arrays[1:]:
        axes, eps = tuple(arrays[1].ravel().tolist()), attributes["eps"]
    else:
        return half(exact(arrays))
    if step.kind == "MVN" and not has_kernel_axes(step.node):
        fails = peak_of(x - x.mean(axes, keepdims=True)) ** 2 > half.largest
    elif step.kind == "MVN" and over_channels(step.node, 4):
        fails = False  # this kernel stores no deviation
    else:
        eps = eps**2 if attributes.get("eps_mode") == "OUTSIDE_SQRT" else eps
        smallest = (half.scale / FLOAT16_MAX) ** 2 * half.underflows
        fails = eps < smallest and x.var(axes).min(initial=1) + eps < smallest
    return half(exact(arrays) * np.float32(np.nan if fails else 1))


def _probabilities(scores: np.ndarray, axis: int, half: Half) -> np.ndarray:
    powers = np.exp(scores - scores.max(axis, keepdims=True, initial=-np.inf))
    return half(powers / powers.sum(axis, keepdims=True))


def _softmax(step: Step, arrays: Arrays, half: Half, _exact: Exact) -> np.ndarray:
    """Scores that come from a product of two activations, with at most one step between, are clamped."""
    [scores], [before] = arrays, sources(step.node)
    between = kind(before) in ("Add", "Subtract", "Multiply", "Divide", "Reshape") and len(users(before)) == 1
    product = sources(before)[0] if between else before
    if (
        kind(product) == "MatMul"
        and len(users(product)) == 1
        and key(product.input_value(1)) not in step.constants
    ):
        scores = scores.clip(-half.largest, half.largest)
    return _probabilities(scores, step.node.get_attributes()["axis"], half)


def _attention(step: Step, arrays: Arrays, half: Half, exact: Exact) -> np.ndarray:
    """The scaled scores are float16. A mask cannot push them to minus infinity."""
    query, keys, value, *rest = arrays
    if rest[2:]:  # attention sinks
        return half(exact(arrays))
    mask = rest[0] if rest else np.zeros((), np.float32)
    if step.node.get_attributes()["causal"]:
        mask = np.tri(query.shape[-2], keys.shape[-2], dtype=bool)
    if mask.dtype == bool:
        mask = np.where(mask, np.float32(0), np.float32(-np.inf))
    query = query * (rest[1].reshape(()) if rest[1:] else np.float32(query.shape[-1] ** -0.5))
    if query.ndim > 2 and 1 < keys.shape[-3] < query.shape[-3]:  # grouped heads
        keys, value = (x.repeat(query.shape[-3] // keys.shape[-3], -3) for x in (keys, value))
    heads = np.broadcast_shapes(query.shape[:-2], keys.shape[:-2], mask.shape[:-2])
    query, keys, value = (np.broadcast_to(x, (*heads, *x.shape[-2:])) for x in (query, keys, value))
    mask = np.broadcast_to(mask, (*query.shape[:-1], keys.shape[-2]))
    result = np.empty((*query.shape[:-1], value.shape[-1]), np.float32)
    for head in np.ndindex(heads):
        scores = half(half(query[head] @ keys[head].T, query.shape[-1]) + mask[head])
        scores = np.maximum(scores, max(-half.largest, float(np.finfo(np.float32).min)))
        result[head] = _probabilities(scores, -1, half) @ value[head]
    return half(result, keys.shape[-2] / _TILE)


def _cumulative_sum(step: Step, arrays: Arrays, half: Half, exact: Exact) -> np.ndarray:
    attributes, axis = step.node.get_attributes(), arrays[1].item() if arrays[1:] else 0
    order = np.flip if attributes["reverse"] else lambda x, _: x
    if not (half.overflows and half.underflows) and peak_of(result := exact(arrays)) > FLOAT16_MAX:
        return half(result)
    total = order(arrays[0], axis).cumsum(axis, np.float16)
    if attributes["exclusive"]:
        total = np.delete(np.insert(total, 0, 0, axis), -1, axis)
    return half(order(total, axis).astype(np.float32))


def _product(step: Step, arrays: Arrays, half: Half, exact: Exact) -> np.ndarray:
    """A float16 accumulator loses digits, can overflow in a partial sum, and finally stops growing."""
    first, second, *rest = arrays
    if step.kind == "MatMul":
        axis = -2 if step.node.get_attributes()["transpose_a"] and first.ndim > 1 else -1
        terms = additions = first.shape[axis]
        if step.inputs[1] in step.constants:
            additions = min(terms, terms // _TILE + 2 * _TILE)
        elif all(tensor.partial_shape.is_static for tensor in step.node.input_values()):
            return half(exact(arrays))  # the kernel for fixed shapes adds in float32
    else:
        shape = second.shape[2 if step.kind == "GroupConvolution" else 1 :]
        if step.kind == "ConvolutionBackpropData":  # input channels come first, and a stride skips weights
            shape = (len(second), *np.ceil(np.divide(shape[1:], step.node.get_attributes()["strides"])))
        axis, terms = 1, int(math.prod(shape))
        additions = terms
    result = exact(arrays)
    may_overflow = 4 * math.sqrt(terms) * peak_of(first) * peak_of(second) > half.largest
    may_stall = additions > _STALLS_AFTER and peak_of(result) > _STALLS_AFTER / 4 * _rms(first) * _rms(second)
    if not (may_overflow or may_stall) or not math.isfinite(peak_of(result)):
        return half(result, additions)
    squares = exact([np.square(first), np.square(second), *rest])
    head = first.copy()
    np.moveaxis(head, axis, 0)[first.shape[axis] // 2 :] = 0
    partial_sum = np.maximum(np.sqrt(squares), np.abs(exact([head, second, *rest])))
    limit = _STALLS_AFTER * terms / additions * squares / np.abs(result)
    result = np.where(np.abs(result) > limit, np.copysign(limit, result), result)
    return half(np.where(partial_sum > half.largest, np.copysign(np.inf, result), result), additions)


def _rms(values: np.ndarray) -> float:
    return math.sqrt(float(np.vdot(values, values)) / max(values.size, 1))


PRODUCTS = ("MatMul", "Convolution", "GroupConvolution", "ConvolutionBackpropData")
FUSED_OPS: dict[str, Callable[[Step, Arrays, Half, Exact], np.ndarray]] = {
    "SoftPlus": _soft_plus,
    "LogSoftmax": _log_softmax,
    "Divide": _divide,
    "ReduceL2": _reduce_l2,
    "Softmax": _softmax,
    "ScaledDotProductAttention": _attention,
    "CumSum": _cumulative_sum,
    **dict.fromkeys(NORMS, _norm),
    **dict.fromkeys(PRODUCTS, _product),
}
