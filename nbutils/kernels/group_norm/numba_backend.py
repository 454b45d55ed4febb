"""Cuts a tensor into pieces for the compiled loops, and runs them on as many threads as torch uses."""

import ctypes
import math
import struct

import numpy as np
import torch
from nbutils.kernels.dtypes import dtype_name
from nbutils.kernels.group_norm import outputs
from nbutils.kernels.group_norm.numba_intrinsics import DEPTH, LANES
from nbutils.kernels.group_norm.numba_loops import JOB, SCALE, SUM, worker
from nbutils.kernels.group_norm.problem import Problem
from nbutils.kernels.group_norm.threads import run_on_threads
from nbutils.kernels.numba_common import CARRIERS

_WORTH_A_THREAD = 2**15  # elements
_PIECES_A_THREAD = 8  # enough to even out the threads' shares
_COUNTER_AND_JOB = struct.Struct(f"q56x{JOB.itemsize // 8 - 1}qd")


def _row_width(problem: Problem, channels_last: bool) -> int:
    """Whole vectors and whole positions, so that a column always holds the same channel."""
    return (
        min(math.lcm(problem.channels, LANES), problem.channels * problem.positions)
        if channels_last
        else LANES
    )


def group_norm(x: torch.Tensor, problem: Problem) -> torch.Tensor:
    """`x` is dense, and either planar or channels last."""
    channels_last = not x.is_contiguous()
    spans = problem.batch if channels_last else problem.batch * problem.groups
    size, width = x.numel() // spans, _row_width(problem, channels_last)
    threads = max(1, min(torch.get_num_threads(), x.numel() // _WORTH_A_THREAD))
    unit = DEPTH * width
    wanted = -(-threads * _PIECES_A_THREAD // spans) if threads > 1 else 1
    piece = -(-size // (wanted * unit)) * unit
    pieces = -(-size // piece)

    out, uncached = outputs.empty_like(x)
    sums = torch.empty(problem.batch * problem.groups * pieces * 2, dtype=torch.float64, device="cpu")
    tensors = (x, out, *problem.affine(), sums)
    sizes = (spans, size, piece, pieces, problem.channels, problem.groups, width)
    work = worker(np.dtype(CARRIERS[dtype_name(x)])).address
    # A span of one piece is scaled at once, while its sums have it in the cache.
    for steps in (SUM | SCALE,) if pieces == 1 else (SUM, SCALE):
        settings = (channels_last, problem.silu, uncached, steps, problem.eps)
        packed = _COUNTER_AND_JOB.pack(0, *(tensor.data_ptr() for tensor in tensors), *sizes, *settings)
        job = (ctypes.c_int64 * (len(packed) // 8)).from_buffer_copy(packed)
        run_on_threads(work, ctypes.addressof(job), threads)
    return out
