"""Splits a tensor into pieces for the numba GroupNorm, and runs it on as many threads as torch uses."""

import math
from array import array

import torch
from nbutils.kernels.floats import CARRIERS
from nbutils.kernels.group_norm import outputs
from nbutils.kernels.group_norm.numba_intrinsics import DEPTH, LANES
from nbutils.kernels.group_norm.numba_loops import JOB, SCALE, SUM, normalize
from nbutils.kernels.group_norm.problem import Problem
from nbutils.kernels.tensors import dtype_name
from nbutils.kernels.threads import run_job, thread_count

_MIN_PER_THREAD = 2**15  # elements
_PIECES_PER_THREAD = 8  # enough to balance the load


def group_norm(x: torch.Tensor, problem: Problem) -> torch.Tensor:
    """`x` is dense, and either planar or channels last."""
    channels_last = not x.is_contiguous()
    spans = problem.batch if channels_last else problem.batch * problem.groups
    size = x.numel() // spans
    # A multiple of both the vector size and the channels, so that a column always holds the same channel.
    width = min(math.lcm(problem.channels, LANES), size) if channels_last else LANES
    threads = thread_count(x.numel() // _MIN_PER_THREAD)
    unit = DEPTH * width
    wanted = -(-threads * _PIECES_PER_THREAD // spans) if threads > 1 else 1
    piece = -(-size // (wanted * unit)) * unit
    pieces = -(-size // piece)

    out, uncached = outputs.empty_like(x)
    weight, bias = problem.affine()
    sums = array("d", bytes(16 * problem.batch * problem.groups * pieces))
    addresses = (x.data_ptr(), out.data_ptr(), weight.data_ptr(), bias.data_ptr(), sums.buffer_info()[0])
    sizes = (spans, size, piece, pieces, problem.channels, problem.groups, width)
    # A span of one piece is scaled at once, while it is still in the cache.
    for steps in (SUM | SCALE,) if pieces == 1 else (SUM, SCALE):
        settings = (channels_last, problem.silu, uncached, steps, problem.eps)
        run_job(normalize, CARRIERS[dtype_name(x)], JOB, (*addresses, *sizes, *settings), threads)
    return out
