"""Splits a tensor into pieces for the numba GroupNorm, and runs it on as many threads as torch uses."""

import math
import weakref
from array import array
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from nbutils.kernels.floats import CARRIERS
from nbutils.kernels.group_norm.numba_intrinsics import DEPTH, LANES
from nbutils.kernels.group_norm.numba_loops import JOB, SCALE, SUM, normalize
from nbutils.kernels.group_norm.problem import Problem
from nbutils.kernels.tensors import dtype_name
from nbutils.kernels.threads import run_job, thread_count
from nbutils.kernels.vectors import aligned

_MIN_PER_THREAD = 2**15  # elements
_PIECES_PER_THREAD = 8  # enough to balance the load
_MIN_REUSED, _MAX_REUSED = 32 * 2**20, 256 * 2**20  # bytes
# The C library takes such blocks fresh from the system, which zeroes each page first. That costs as much as
# the GroupNorm itself, so the last large result to be freed is kept for the next call of the same size.
free_buffers: deque[np.ndarray] = deque(maxlen=1)


def _take_free_buffer(nbytes: int) -> np.ndarray | None:
    with suppress(IndexError):
        memory = free_buffers.pop()
        return memory if len(memory) == nbytes else None
    return None


def _large_like(x: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """For a dense `x`. Also returns whether the memory is not in the CPU's cache; new pages are in it."""
    reused = _take_free_buffer(x.nbytes)
    memory = aligned(x.nbytes, np.int8) if reused is None else reused
    view = memory[:]  # torch holds this array until the last view of the result is gone
    if x.nbytes <= _MAX_REUSED:
        weakref.finalize(view, free_buffers.append, memory)
    storage = torch.from_numpy(view).untyped_storage()
    return x.new_empty(0).set_(storage, 0, x.shape, x.stride()), reused is not None


def prepare(x: torch.Tensor, problem: Problem) -> Callable[..., torch.Tensor]:
    """A function for dense tensors like `x`, planar or channels last, and a dense float32 weight and bias."""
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
    zeros, carrier = bytes(16 * problem.batch * problem.groups * pieces), CARRIERS[dtype_name(x)]
    sizes = (spans, size, piece, pieces, problem.channels, problem.groups, width, channels_last, problem.silu)
    # A span of one piece is scaled at once, while it is still in the cache.
    passes = (SUM | SCALE,) if pieces == 1 else (SUM, SCALE)
    eps, is_large = problem.eps, x.nbytes >= _MIN_REUSED  # `run` is cached, so it must hold no tensor

    def run(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        out, uncached = _large_like(x) if is_large else (torch.empty_like(x), False)
        sums = array("d", zeros)
        addresses = (x.data_ptr(), out.data_ptr(), weight.data_ptr(), bias.data_ptr(), sums.buffer_info()[0])
        for steps in passes:
            run_job(normalize, carrier, JOB, (*addresses, *sizes, uncached, steps, eps), threads)
        return out

    return run
