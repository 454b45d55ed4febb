"""Selects the numba loop for a quantized linear layer, and runs it on as many threads as torch uses."""

from typing import Any

import torch
import torch.nn.functional as F
from nbutils.kernels.int8.linear import numba_loops as loops
from nbutils.kernels.int8.linear.numba_tiles import HAS_PAIRS, STEP, WIDE_STEP
from nbutils.kernels.int8.linear.reference import without_autocast
from nbutils.kernels.int8.packed import Packed
from nbutils.kernels.threads import run_job
from nbutils.torch_internals import has_amx

_KINDS = {torch.float32: loops.FLOAT32, torch.bfloat16: loops.BFLOAT16, torch.float16: loops.FLOAT16}
_MIN_FOR_THREADS = 2**17  # multiplications
_HAS_AMX = has_amx()


def _run(loop: Any, code: str, weight: Packed, out: torch.Tensor, x: int, bias: int, rows: int) -> None:
    codes, scale, outputs, inputs = weight.codes, weight.scale, weight.outputs, weight.inputs
    threads = torch.get_num_threads() if rows * outputs * inputs >= _MIN_FOR_THREADS else 1
    of_weight = codes.data_ptr(), scale.data_ptr(), outputs, inputs, weight.width, _KINDS[scale.dtype]
    job = (*of_weight, out.data_ptr(), _KINDS[out.dtype], x, bias, rows, threads)
    run_job(loop, code, loops.JOB, job, threads)


def _with_amx(x: torch.Tensor, weight: Packed, bias: torch.Tensor | None, code: str) -> torch.Tensor:
    """Only torch can use Intel's matrix units, so it gets a block of channels at a time."""
    height = min(max(64, 2**22 // weight.inputs // 64 * 64), -(-weight.outputs // 2))
    block, parts = x.new_empty(height, weight.inputs), []
    with without_autocast(x.device):
        for top in range(0, weight.outputs, height):
            some = slice(top, top + height)
            part = Packed(weight.codes[some], weight.scale[some], weight.scheme, weight.inputs)
            _run(loops.to_bfloat16, code, part, block, 0, 0, 1)
            parts.append(F.linear(x, block[: part.outputs], None if bias is None else bias[some]))
    return torch.cat(parts, dim=-1)


def linear(x: torch.Tensor, weight: Packed, bias: torch.Tensor | None) -> torch.Tensor:
    inputs, width, x = weight.inputs, weight.width, x.contiguous()
    rows, code = x.numel() // inputs, "int8" if weight.scheme.bits == 8 else "uint8"
    is_native = x.dtype is torch.bfloat16 and (HAS_PAIRS or _HAS_AMX)
    is_many = rows >= (loops.MANY_BFLOAT16_ROWS if is_native else loops.MANY_ROWS)
    if is_many and is_native and _HAS_AMX:
        return _with_amx(x, weight, bias, code)
    loop, edge = loops.multiply, width % inputs  # a step must not cross a group boundary
    if is_many or inputs < STEP or edge % STEP:
        loop = loops.multiply_many
    elif code == "uint8" and width >= WIDE_STEP and edge % WIDE_STEP == inputs % 8 == 0:
        code = "uint32"
    out = x.new_empty(*x.shape[:-1], weight.outputs)
    _run(loop, code, weight, out, x.data_ptr(), 0 if bias is None else bias.data_ptr(), rows)
    return out
