"""Hands a product to the compiled loops, on as many threads as torch uses."""

import struct

import torch
from nbutils.kernels.int8.linear import numba_loops as loops
from nbutils.kernels.int8.linear.numba_tiles import STEP
from nbutils.kernels.int8.linear.reference import without_autocast
from nbutils.kernels.int8.packed import Packed
from nbutils.kernels.threads import run_on_threads

_KINDS = {torch.float32: loops.FLOAT32, torch.bfloat16: loops.BFLOAT16, torch.float16: loops.FLOAT16}
_pack = struct.Struct(f"64x{len(loops.PRODUCT)}q").pack  # a counter at zero, alone in its cache line
_WORTH_THREADS = 2**17  # products
_HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()
# From so many rows, torch's float product repays the writing of floats.
_MANY_ROWS = {torch.float32: 48, torch.float16: 48, torch.bfloat16: 24 if _HAS_BFLOAT16 else 48}


def _job(weight: Packed, *details: int) -> bytes:
    codes, scale, inputs = weight.codes, weight.scale, weight.inputs
    width, kind = min(weight.scheme.group_size or inputs, inputs), _KINDS[scale.dtype]
    return _pack(codes.data_ptr(), scale.data_ptr(), weight.outputs, inputs, width, kind, *details)


def _by_blocks(x: torch.Tensor, weight: Packed, bias: torch.Tensor | None) -> torch.Tensor:
    """Writes a block of floats that fits in the cache, and has torch multiply by it."""
    outputs, inputs = weight.outputs, weight.inputs
    if x.dtype is torch.bfloat16 and _HAS_BFLOAT16:  # its sums are float32 only within one product
        dtype, height, length = x.dtype, max(64, 2**22 // inputs // 64 * 64), inputs
    else:
        dtype, height, length = torch.float32, 1024, 384 if inputs > 768 else inputs
    height = min(height, -(-outputs // 2))
    rows, expand = x.reshape(-1, inputs).to(dtype), loops.worker(loops.expand, weight.scheme.bits)
    memory, out = rows.new_empty(height * length), rows.new_empty(len(rows), outputs)
    if bias is not None:
        out.copy_(bias)
    parts = rows.split(length, dim=1)
    with without_autocast(x.device):
        for n, sums in zip(range(0, outputs, height), out.split(height, dim=1), strict=True):
            for k, part in zip(range(0, inputs, length), parts, strict=True):
                channels, count = sums.shape[1], part.shape[1]
                job = _job(weight, memory.data_ptr(), _KINDS[dtype], n, n + channels, k, k + count)
                run_on_threads(expand, job, torch.get_num_threads())
                block = memory.as_strided((count, channels), (1, count))
                sums.addmm_(part, block, beta=int(k > 0 or bias is not None))
    return out.to(x.dtype).view(*x.shape[:-1], outputs)


def linear(x: torch.Tensor, weight: Packed, bias: torch.Tensor | None) -> torch.Tensor:
    outputs, inputs, scheme, dtype = weight.outputs, weight.inputs, weight.scheme, x.dtype
    rows, width = x.numel() // inputs, scheme.group_size or inputs
    if rows >= _MANY_ROWS[dtype] or inputs < STEP or (width < inputs and width % STEP):
        return _by_blocks(x, weight, bias)
    x, out = x.contiguous(), x.new_empty(*x.shape[:-1], outputs)
    threads = torch.get_num_threads() if rows * outputs * inputs >= _WORTH_THREADS else 1
    added = 0 if bias is None else bias.data_ptr()
    job = _job(weight, out.data_ptr(), _KINDS[dtype], x.data_ptr(), added, rows, threads)
    run_on_threads(loops.worker(loops.multiply, scheme.bits), job, threads)
    return out
