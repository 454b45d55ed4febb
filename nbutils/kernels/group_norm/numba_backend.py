"""Cuts a tensor into pieces for the compiled loops, and runs them on as many threads as torch uses."""

import math
import struct
from array import array

import torch
from nbutils.kernels.group_norm import outputs
from nbutils.kernels.group_norm.numba_intrinsics import DEPTH, LANES
from nbutils.kernels.group_norm.numba_loops import JOB, SCALE, SUM, worker
from nbutils.kernels.group_norm.problem import Problem
from nbutils.kernels.tensors import dtype_name
from nbutils.kernels.threads import run_on_threads, thread_count

_WORTH_A_THREAD = 2**15  # elements
_PIECES_A_THREAD = 8  # enough to even out the threads' shares
_COUNTER_AND_JOB = struct.Struct(f"q56x{JOB.itemsize // 8 - 1}qd")


def group_norm(x: torch.Tensor, problem: Problem) -> torch.Tensor:
    """`x` is dense, and either planar or channels last."""
    channels_last = not x.is_contiguous()
    spans = problem.batch if channels_last else problem.batch * problem.groups
    size = x.numel() // spans
    # Whole vectors and whole positions, so that a column always holds the same channel.
    width = min(math.lcm(problem.channels, LANES), size) if channels_last else LANES
    threads = thread_count(x.numel() // _WORTH_A_THREAD)
    unit = DEPTH * width
    wanted = -(-threads * _PIECES_A_THREAD // spans) if threads > 1 else 1
    piece = -(-size // (wanted * unit)) * unit
    pieces = -(-size // piece)

    out, uncached = outputs.empty_like(x)
    weight, bias = problem.affine()
    sums = array("d", bytes(16 * problem.batch * problem.groups * pieces))
    addresses = (x.data_ptr(), out.data_ptr(), weight.data_ptr(), bias.data_ptr(), sums.buffer_info()[0])
    sizes = (spans, size, piece, pieces, problem.channels, problem.groups, width)
    work = worker(dtype_name(x)).address
    # A span of one piece is scaled at once, while its sums have it in the cache.
    for steps in (SUM | SCALE,) if pieces == 1 else (SUM, SCALE):
        settings = (channels_last, problem.silu, uncached, steps, problem.eps)
        job = array("q", _COUNTER_AND_JOB.pack(0, *addresses, *sizes, *settings))
        run_on_threads(work, job.buffer_info()[0], threads)
    return out
