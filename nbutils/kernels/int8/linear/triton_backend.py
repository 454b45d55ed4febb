"""The Triton kernel for a quantized linear layer. Each program computes one tile of the result."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from nbutils.kernels.int8.packed import Packed
from nbutils.kernels.int8.triton_backend import OPTIONS, is_interpreted, narrow, widen
from nbutils.kernels.tensors import as_integers, dtype_name

__all__ = ["is_interpreted", "linear"]


@triton.jit
def _as_floats(codes: tl.tensor, BITS: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """A nibble is put into the mantissa of a power of two, because converting an integer is slower."""
    if BITS == 8:
        return codes.to(dtype)
    else:
        nibbles = tl.interleave(codes & 15, codes >> 4)
        if dtype == tl.float32:
            return (nibbles.to(tl.int32) | 0x4B000000).to(dtype, bitcast=True) - (2**23 + 8)
        elif dtype == tl.float16:
            return (nibbles.to(tl.int16) | 0x6400).to(dtype, bitcast=True) - (2**10 + 8)
        else:
            return (nibbles.to(tl.int16) | 0x4300).to(dtype, bitcast=True) - (2**7 + 8)


@triton.jit
def multiply(
    x: tl.tensor,
    codes: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    DTYPE: tl.constexpr,
    SCALE_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The tile is transposed, because tensor cores take only their left operand from registers."""
    program, down = tl.program_id(0).to(tl.int64), tl.cdiv(rows, BLOCK_M)
    m = (program % down * BLOCK_M + tl.arange(0, BLOCK_M))[None, :]
    n = (program // down * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    PER_BYTE: tl.constexpr = 8 // BITS
    BYTES: tl.constexpr = (INPUTS + PER_BYTE - 1) // PER_BYTE
    GROUPS: tl.constexpr = (INPUTS + WIDTH - 1) // WIDTH
    STEPS: tl.constexpr = (WIDTH + WIDTH % PER_BYTE + BLOCK_K - 1) // BLOCK_K  # a group may start mid-byte
    sums = tl.zeros((BLOCK_N, BLOCK_K if BLOCK_M == 1 else BLOCK_M), tl.float32)
    for step in tl.range(GROUPS * STEPS, num_stages=STAGES):
        group = step // STEPS
        first = group * WIDTH // PER_BYTE + step % STEPS * (BLOCK_K // PER_BYTE)
        if WIDTH % BLOCK_K == 0:
            first = step * (BLOCK_K // PER_BYTE)  # the same, but the compiler sees that it is aligned
        k = first * PER_BYTE + tl.arange(0, BLOCK_K)[:, None]
        byte = first + tl.arange(0, BLOCK_K // PER_BYTE)[None, :]
        inside = (m < rows) & (k < INPUTS)
        if GROUPS > 1 and WIDTH % BLOCK_K != 0:
            inside &= (k >= group * WIDTH) & (k < (group + 1) * WIDTH)
        inputs = tl.load(x + m * INPUTS + k, inside, other=0)
        if inputs.dtype == tl.int16:
            inputs = widen(inputs, DTYPE)
        stored = tl.load(codes + n * BYTES + byte, (n < outputs) & (byte < BYTES), other=0)
        if BLOCK_M == 1:
            part = _as_floats(stored, BITS, tl.float32) * inputs.to(tl.float32).T
        else:
            part = tl.dot(_as_floats(stored, BITS, inputs.dtype), inputs, input_precision="ieee")
        if GROUPS > 1:
            part *= widen(tl.load(scale + n * GROUPS + group, n < outputs, other=0), SCALE_DTYPE)
        sums += part
    result = tl.sum(sums, axis=1)[:, None] if BLOCK_M == 1 else sums
    if GROUPS == 1:
        result *= widen(tl.load(scale + n, n < outputs, other=0), SCALE_DTYPE)
    if bias is not None:
        result += widen(tl.load(bias + n, n < outputs, other=0), DTYPE)
    result = tl.where(result == result, result, float("nan"))  # a GPU's own would round to bfloat16's zero
    tl.store(out + m * outputs + n, narrow(result, DTYPE), (m < rows) & (n < outputs))


def tile(rows: int, width: int, is_float32: bool, is_tuned: bool) -> dict[str, Any]:
    """Few rows take narrow tiles, so that enough programs run to use the memory's bandwidth.

    The tuned sizes come from an H200, and fit the shared memory of every NVIDIA GPU since Ampere.
    """
    is_short = width <= 128
    if rows == 1:
        down, across, along, warps, stages = (1, 4, 128, 1, 6) if is_short else (1, 4, 1024, 2, 4)
    elif is_float32:
        down, across, along, warps, stages = 16 if rows <= 32 else 64, 128, 32, 4, 3
    elif rows <= 32:
        down, across, along, warps, stages = 16, 32, 256, 2 if is_short else 4, 5
    else:
        down, across, along, warps, stages = 128 if rows > 64 and is_tuned else 64, 64, 128, 4, 3
    # With 16 nibbles in a step, Triton 3.6 multiplies some of them twice.
    along = min(along, max(32, triton.next_power_of_2(width)))
    blocks = {"BLOCK_M": down, "BLOCK_N": across, "BLOCK_K": along}
    return blocks | ({"STAGES": stages, "num_warps": warps} if is_tuned else {"STAGES": 2})


@cache
def _abilities(device: torch.device) -> tuple[bool, bool]:
    """Whether Triton has bfloat16 there, and whether it is an NVIDIA GPU since Ampere."""
    if is_interpreted():
        return False, False
    is_nvidia = device.type == "cuda" and not torch.version.hip
    is_recent = is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)
    return is_recent or not is_nvidia, is_recent


def linear(x: torch.Tensor, weight: Packed, bias: torch.Tensor | None) -> torch.Tensor:
    inputs, outputs = weight.inputs, weight.outputs
    rows, width, out = x.numel() // inputs, weight.width, x.new_empty(*x.shape[:-1], outputs)
    has_bfloat16, is_tuned = _abilities(x.device)
    types = weight.scheme.bits, dtype_name(x), dtype_name(weight.scale)
    x = as_integers(x.contiguous()) if x.dtype == torch.bfloat16 and not has_bfloat16 else x.contiguous()
    blocks = tile(rows, width, x.dtype in (torch.float32, torch.int16), is_tuned)
    programs = triton.cdiv(rows, blocks["BLOCK_M"]) * triton.cdiv(outputs, blocks["BLOCK_N"])
    tensors = x, weight.codes, as_integers(weight.scale), None if bias is None else as_integers(bias)
    with torch.accelerator.device_index(x.device.index):  # Triton launches on the current device
        multiply[(programs,)](
            *tensors, as_integers(out), rows, outputs, inputs, width, *types, **blocks, **OPTIONS
        )
    return out
