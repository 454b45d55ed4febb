"""Allocates the result of GroupNorm, and reuses the last large result that was freed.

The C library takes large blocks fresh from the system, which zeroes each page first. That costs as much as
the GroupNorm itself, so the last large result to be freed is kept for the next call of the same size.
"""

import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from nbutils.kernels.vectors import aligned_bytes

_MIN_REUSED, _MAX_REUSED = 2**20, 256 * 2**20  # bytes
_LARGER_THAN_CACHE = 32 * 2**20
free_buffers: deque[np.ndarray] = deque(maxlen=1)


def _take_free_buffer(nbytes: int) -> np.ndarray | None:
    with suppress(IndexError):
        memory = free_buffers.pop()
        return memory if len(memory) == nbytes else None
    return None


def empty_like(x: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """For a dense `x`. Also returns whether the memory is not in the CPU's cache; new pages are in it."""
    if x.nbytes < _MIN_REUSED:
        return torch.empty_like(x), False
    reused = _take_free_buffer(x.nbytes)
    memory = aligned_bytes(x.nbytes) if reused is None else reused
    view = memory[:]  # torch holds this array until the last view of the result is gone
    if x.nbytes <= _MAX_REUSED:
        weakref.finalize(view, free_buffers.append, memory)
    storage = torch.from_numpy(view).untyped_storage()
    uncached = reused is not None and x.nbytes >= _LARGER_THAN_CACHE
    return x.new_empty(0).set_(storage, 0, x.shape, x.stride()), uncached
