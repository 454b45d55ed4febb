"""The Triton kernel for a quantized linear layer. Each program computes one tile of the result."""

from typing import Any

import torch
import triton
import triton.language as tl
from nbutils.kernels.int8.packed import Packed
from nbutils.kernels.int8.triton_backend import OPTIONS, is_interpreted, narrow, widen
from nbutils.kernels.tensors import as_integers, dtype_name

__all__ = ["is_interpreted", "linear"]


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
) -> None:
    program, down = tl.program_id(0).to(tl.int64), tl.cdiv(rows, BLOCK_M)
    m = (program % down * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    n = program // down * BLOCK_N + tl.arange(0, BLOCK_N)
    PER_BYTE: tl.constexpr = 8 // BITS
    BYTES: tl.constexpr = (INPUTS + PER_BYTE - 1) // PER_BYTE
    GROUPS: tl.constexpr = (INPUTS + WIDTH - 1) // WIDTH
    STEPS: tl.constexpr = (WIDTH + WIDTH % PER_BYTE + BLOCK_K - 1) // BLOCK_K  # a group may start mid-byte
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(GROUPS * STEPS):
        group = step // STEPS
        first = group * WIDTH // PER_BYTE + step % STEPS * (BLOCK_K // PER_BYTE)
        k, byte = first * PER_BYTE + tl.arange(0, BLOCK_K)[None, :], first + tl.arange(0, BLOCK_K // PER_BYTE)
        inside = (m < rows) & (k >= group * WIDTH) & (k < tl.minimum((group + 1) * WIDTH, INPUTS))
        inputs = widen(tl.load(x + m * INPUTS + k, inside, other=0), DTYPE)
        stored = (n[:, None] < outputs) & (byte[None, :] < BYTES)
        levels = tl.load(codes + n[:, None] * BYTES + byte[None, :], stored, other=0).to(tl.int32)
        if BITS == 4:
            levels = tl.interleave(levels & 15, levels >> 4) - 8
        weights = levels.to(tl.float32)
        if BLOCK_M == 1:
            part = tl.sum(inputs * weights, axis=1)[None, :]
        elif DTYPE == "float16":
            part = tl.dot(inputs.to(tl.float16), weights.to(tl.float16).T)
        elif DTYPE == "bfloat16":  # exact in TF32, which is the default where allowed: on AMD, only gfx942
            part = tl.dot(inputs, weights.T)
        else:
            part = tl.dot(inputs, weights.T, input_precision="ieee")
        sums += part * widen(tl.load(scale + n * GROUPS + group, n < outputs, other=0), SCALE_DTYPE)[None, :]
    if bias is not None:
        sums += widen(tl.load(bias + n, n < outputs, other=0), DTYPE)[None, :]
    sums = tl.where(sums == sums, sums, float("nan"))  # a GPU's own NaN would round up to bfloat16's zero
    tl.store(out + m * outputs + n[None, :], narrow(sums, DTYPE), (m < rows) & (n[None, :] < outputs))


def tile(rows: int, width: int) -> dict[str, Any]:
    """One row takes narrow tiles, so that enough programs run to use the full memory bandwidth."""
    down, across, along = (1, 16, 512) if rows == 1 else (16, 32, 128) if rows <= 32 else (64, 64, 64)
    along = min(along, max(16, triton.next_power_of_2(width)))
    return {"BLOCK_M": down, "BLOCK_N": across, "BLOCK_K": along}


def linear(x: torch.Tensor, weight: Packed, bias: torch.Tensor | None) -> torch.Tensor:
    inputs, outputs = weight.inputs, weight.outputs
    rows, width, out = x.numel() // inputs, weight.width, x.new_empty(*x.shape[:-1], outputs)
    blocks = tile(rows, width)
    programs = triton.cdiv(rows, blocks["BLOCK_M"]) * triton.cdiv(outputs, blocks["BLOCK_N"])
    tensors = (as_integers(x.contiguous()), weight.codes, as_integers(weight.scale))
    types = weight.scheme.bits, dtype_name(x), dtype_name(weight.scale)
    added = None if bias is None else as_integers(bias)
    with torch.accelerator.device_index(x.device.index):  # Triton launches on the current device
        multiply[(programs,)](
            *tensors, added, as_integers(out), rows, outputs, inputs, width, *types, **blocks, **OPTIONS
        )
    return out
