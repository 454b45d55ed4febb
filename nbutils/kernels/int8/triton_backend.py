"""Quantizes on a GPU with two Triton kernels: one finds the scales, and one rounds and packs.

Floats are passed as their bits, because sm70 has no bfloat16 and Triton's interpreter rounds it wrongly.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from nbutils.kernels.int8.reference import scale_dtype
from nbutils.kernels.int8.scheme import ALMOST_HALF, Scheme
from nbutils.kernels.tensors import as_integers, dtype_name

_ALMOST_HALF = tl.constexpr(ALMOST_HALF)
OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 warns unless told, as 3.10 changes the default


@triton.jit
def widen(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == "float16":
        return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        return (bits.to(tl.int32) << (16 if DTYPE == "bfloat16" else 0)).to(tl.float32, bitcast=True)


@triton.jit
def narrow(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The bits of the nearest number, ties to even."""
    bits = value.to(tl.int32, bitcast=True)
    if DTYPE == "float16":
        bits = value.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
    elif DTYPE == "bfloat16":
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return bits


@triton.jit
def find_scales(
    weight: tl.tensor,
    scale: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    stride_n: tl.tensor,
    stride_k: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    BITS: tl.constexpr,
    DTYPE: tl.constexpr,
    SCALE_DTYPE: tl.constexpr,
    MAY_CLIP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)  # 64-bit offsets follow from this
    n, group = program // groups * BLOCK_N + tl.arange(0, BLOCK_N), program % groups
    stop = tl.minimum((group + 1) * width, inputs)
    # Without their sign, floats sort as integers, with infinity and NaN last.
    peaks = tl.zeros((BLOCK_N, BLOCK_K), tl.int32)
    start = group * width
    while start < stop:
        k = start + tl.arange(0, BLOCK_K)
        inside = (n[:, None] < outputs) & (k[None, :] < stop)
        bits = tl.load(weight + n[:, None] * stride_n + k[None, :] * stride_k, inside, other=0)
        peaks = tl.maximum(peaks, widen(bits, DTYPE).to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        start += BLOCK_K
    peak = tl.minimum(tl.max(peaks, axis=1), 0x7F800000).to(tl.float32, bitcast=True)

    top = tl.full((BLOCK_N,), 2 ** (BITS - 1) - 1, tl.float32)
    chosen = narrow(tl.div_rn(peak, top), SCALE_DTYPE)
    too_small = chosen == 0
    if not MAY_CLIP:
        too_small |= tl.div_rn(peak, widen(tl.maximum(chosen, 1), SCALE_DTYPE)) >= top + 0.5
    tl.store(scale + n * groups + group, chosen + (too_small & (peak > 0)).to(tl.int32), n < outputs)


@triton.jit
def _levels(
    weights: tl.tensor,
    scales: tl.tensor,
    inside: tl.tensor,
    BITS: tl.constexpr,
    DTYPE: tl.constexpr,
    SCALE_DTYPE: tl.constexpr,
) -> tl.tensor:
    step = widen(tl.load(scales, inside, other=0), SCALE_DTYPE)
    steps = tl.div_rn(widen(tl.load(weights, inside, other=0), DTYPE), tl.where(step == 0, 1.0, step))
    size = tl.minimum(tl.abs(steps) + _ALMOST_HALF, 2.0 ** (BITS - 1) - 1).to(tl.int32)
    return tl.where(steps < 0, -size, size)


@triton.jit
def round_and_pack(
    weight: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    stride_n: tl.tensor,
    stride_k: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    BITS: tl.constexpr,
    DTYPE: tl.constexpr,
    SCALE_DTYPE: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(inputs, BLOCK_K)
    n = (program // across * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    k = (program % across * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
    HALF: tl.constexpr = 16 // BITS  # values in half a 32-bit register
    if LAYOUT == "sm70":
        place = k * outputs + n - n % (2 * HALF) + n % 2 * HALF + n % (2 * HALF) // 2
    elif LAYOUT == "sm80":
        tile = (n - n % HALF) * inputs + (k // 64 * HALF + n % HALF) * 64
        place = tile + k % 64 - k % (8 * HALF) + k % 8 * HALF + k % (8 * HALF) // 8
    else:
        place = n * inputs + k

    inside = (n < outputs) & (k < inputs)
    if BITS == 4 and LAYOUT != "plain":
        inside &= place % 2 == 0  # the low nibble's lane writes both nibbles
    weights, scales = weight + n * stride_n + k * stride_k, scale + n * groups + k.to(tl.int32) // width
    code = _levels(weights, scales, inside, BITS, DTYPE, SCALE_DTYPE)
    if LAYOUT != "plain":
        code += 2 ** (BITS - 1)
        if BITS == 4:
            if LAYOUT == "sm70":
                weights, scales = weights + tl.cast(stride_n, tl.int64) * 2, scales + 2 * groups
            else:
                weights += tl.cast(stride_k, tl.int64) * 8
            code |= (_levels(weights, scales, inside, BITS, DTYPE, SCALE_DTYPE) + 8) << 4
            place //= 2
    tl.store(out + place, code.to(tl.int8), inside)


def is_interpreted() -> bool:
    return not isinstance(find_scales, triton.JITFunction)


def quantize(weight: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    outputs, inputs = weight.shape
    width, groups = scheme.width(inputs), scheme.groups(inputs)
    scale = weight.new_empty(outputs, groups, dtype=scale_dtype(weight, scheme))
    out = weight.new_empty(scheme.stored_rows(outputs), inputs, dtype=torch.int8)

    # Blocks are long in the direction in which memory is contiguous.
    block_k = min(256 if weight.stride(1) == 1 else 64, max(16, triton.next_power_of_2(width)))
    block_n = 2048 // block_k
    tensors = as_integers(weight), as_integers(scale)
    sizes = outputs, inputs, *weight.stride(), width, groups
    constants: dict[str, Any] = {
        "BITS": scheme.bits,
        "DTYPE": dtype_name(weight),
        "SCALE_DTYPE": dtype_name(scale),
        "BLOCK_N": block_n,
        "BLOCK_K": block_k,
        **OPTIONS,
    }
    down = triton.cdiv(outputs, block_n)
    with torch.accelerator.device_index(weight.device.index):  # Triton launches on the current device
        find_scales[(down * groups,)](*tensors, *sizes, MAY_CLIP=scheme.may_clip, **constants)
        round_and_pack[(down * triton.cdiv(inputs, block_k),)](
            *tensors, out, *sizes, LAYOUT=scheme.layout, **constants
        )
    return out, scale
