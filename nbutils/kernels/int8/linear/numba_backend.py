"""Selects the numba loop for a quantized linear layer, and runs it on as many threads as torch uses."""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from nbutils.kernels.int8.linear import numba_loops as loops
from nbutils.kernels.int8.linear.numba_tiles import HAS_FIXED_POINT, HAS_PAIRS, STEP, WIDE_STEP
from nbutils.kernels.int8.linear.reference import without_autocast
from nbutils.kernels.int8.packed import Packed
from nbutils.kernels.tensors import OPERATORS
from nbutils.kernels.threads import openmp_parallel, run_job
from nbutils.torch_internals import has_amx

_KINDS = {torch.float32: loops.FLOAT32, torch.bfloat16: loops.BFLOAT16, torch.float16: loops.FLOAT16}
_HAS_AMX = has_amx()


def _run(
    loop: Any, code: str, weight: Packed, out: torch.Tensor, x: int, bias: int, rows: int, ends: Any = None
) -> None:
    experts, ends_address = (0, 0) if ends is None else (ends.numel(), ends.data_ptr())
    codes, scale, inputs = weight.codes, weight.scale, weight.inputs
    outputs = weight.outputs // (experts or 1)
    threads = torch.get_num_threads() if rows * outputs * inputs >= loops.MIN_FOR_THREADS else 1
    of_weight = codes.data_ptr(), scale.data_ptr(), outputs, inputs, weight.width, _KINDS[scale.dtype]
    job = (*of_weight, experts, ends_address, out.data_ptr(), _KINDS[out.dtype], x, bias, rows, threads)
    run_job(loop, code, loops.JOB, job, threads)


def _with_amx(x: torch.Tensor, weight: Packed, bias: torch.Tensor | None, code: str) -> torch.Tensor:
    """Only torch can use Intel's matrix units, so it gets a block of channels at a time."""
    height = min(max(64, 2**22 // weight.inputs // 64 * 64), -(-weight.outputs // 2))
    block, parts = x.new_empty(height, weight.inputs), []
    with without_autocast(x.device):
        for top in range(0, weight.outputs, height):
            some = slice(top, top + height)
            part = weight.channels(some)
            _run(loops.to_bfloat16, code, part, block, 0, 0, 1)
            parts.append(F.linear(x, block[: part.outputs], None if bias is None else bias[some]))
    return torch.cat(parts, dim=-1)


@lru_cache(1024)
def _choose(rows: int, dtype: torch.dtype, inputs: int, width: int, bits: int) -> tuple[Any, str]:
    """The loop, or None for AMX, and the type as which it reads the codes."""
    code, is_native = "int8" if bits == 8 else "uint8", dtype is torch.bfloat16 and (HAS_PAIRS or _HAS_AMX)
    if rows >= (loops.MANY_BFLOAT16_ROWS if is_native else loops.MANY_ROWS):
        return None if is_native and _HAS_AMX else loops.multiply_many, code
    edge = width % inputs  # a step must not cross a group boundary
    if inputs < STEP or edge % STEP:
        return loops.multiply_many, code
    if bits == 4 and width >= WIDE_STEP and edge % WIDE_STEP == inputs % 8 == 0:
        code = "uint16" if HAS_FIXED_POINT and dtype is not torch.float32 else "uint32"
    return loops.multiply, code


def linear(x: torch.Tensor, weight: Packed, bias: torch.Tensor | None) -> torch.Tensor:
    x, rows = x.contiguous(), x.numel() // weight.inputs
    loop, code = _choose(rows, x.dtype, weight.inputs, weight.width, weight.scheme.bits)
    if loop is None:
        return _with_amx(x, weight, bias, code)
    out = x.new_empty(*x.shape[:-1], weight.outputs)
    _run(loop, code, weight, out, x.data_ptr(), 0 if bias is None else bias.data_ptr(), rows)
    return out


def grouped_linear(x: torch.Tensor, weight: Packed, ends: torch.Tensor) -> torch.Tensor | None:
    """All experts in one job. None where they have so many rows that a job for each is as fast."""
    loop, code = _choose(len(x), x.dtype, weight.inputs, weight.width, weight.scheme.bits)
    if loop is not loops.multiply:
        return None
    x, ends = x.contiguous(), ends.to(torch.int32).contiguous()
    out = x.new_zeros(len(x), weight.outputs // len(ends))
    _run(loop, code, weight, out, x.data_ptr(), 0, len(x), ends)
    return out


def trace(x: torch.Tensor, weight: Packed, bias: torch.Tensor | None, ends: torch.Tensor | None) -> Any:
    """Puts the loop for few rows into a graph. None for more rows, or without torch's OpenMP."""
    is_few = bool(x.numel() < loops.MANY_BFLOAT16_ROWS * weight.inputs)  # the rows may be a symbol
    sizes = int(weight.inputs), int(weight.width)
    loop, code = _choose(1, x.dtype, *sizes, weight.scheme.bits)
    if not (is_few and loop is loops.multiply and openmp_parallel()):
        return None
    from nbutils.kernels.int8.linear.numba_operator import prepare

    experts = 0 if ends is None else len(ends)
    outputs = int(weight.outputs) // (experts or 1)
    out = (x.new_zeros if experts else x.new_empty)(*x.shape[:-1], outputs)
    extra = ends.to(torch.int32).contiguous() if ends is not None else weight.scale if bias is None else bias
    numbers = int(bias is not None), experts, outputs, *sizes, _KINDS[weight.scale.dtype], _KINDS[x.dtype]
    OPERATORS._multiply(out, x.contiguous(), weight.codes, weight.scale, extra, *numbers, prepare(code))
    return out
