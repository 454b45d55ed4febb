"""Compiles the numba kernels, caches them on disk, and defines how their threads share a job.

Each thread of a kernel gets the same pointer. It points to two counters, and 64 bytes later to the *job*:
a record with the kernel's arguments. `threads.run_job` writes this block, and `start_job` reads it.
"""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from nbutils.kernels.vectors import atomic_add, pointer
from numba import carray, from_dtype, njit, types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc

_SOURCES = sorted(Path(__file__).parent.rglob("[a-z]*.py"))
CACHE_KEY = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:8]

JOB_OFFSET = 64  # the counters change all the time, so they have their own cache line
NEXT_TASK, UNFINISHED_THREADS = 0, 1  # the counters


class _Cache(FunctionCache):
    """numba's own raises an error for a damaged file or a full disk. Here either only costs a compilation."""

    def load_overload(self, *key: Any) -> Any:
        with suppress(Exception):  # a damaged pickle raises almost anything
            return super().load_overload(*key)
        with suppress(OSError):
            self.flush()
        return None

    def save_overload(self, *entry: Any) -> None:
        with suppress(Exception):
            super().save_overload(*entry)


def _with_cache(kernel: Any, function: Any) -> Any:
    # numba checks only the file that defines a function. But it names its cache files after the function,
    # so with the key in that name, a change to any kernel file causes a new compilation.
    function.__qualname__ = f"{function.__name__}_{CACHE_KEY}"
    with suppress(RuntimeError):  # no writable cache folder, as in a read-only container
        kernel._cache = _Cache(function)
    return kernel


def compiled(function: Any, **options: Any) -> Any:
    """Releases the GIL. numba's own thread pool is not used, because concurrent callers can abort it."""
    return _with_cache(njit(nogil=True, error_model="numpy", **options)(function), function)


@cache
def c_function(function: Any, element: Any) -> Any:
    """Compiles a function of one pointer. The pointer's type, `element`, selects the specialization."""
    signature = (types.CPointer(from_dtype(np.dtype(element))),), types.void
    kernel = _with_cache(CFunc(function, signature, {}, {"error_model": "numpy"}), function)
    kernel.compile()
    return kernel


@njit(inline="always")  # a record cannot be returned by reference
def start_job(argument: Any, job_type: Any) -> tuple[Any, Any]:
    """Returns the counters and the job."""
    address = carray(argument, 1).ctypes.data
    counters = carray(pointer(address), 2, np.int64)
    atomic_add(counters, UNFINISHED_THREADS, 1)
    return counters, carray(pointer(address + JOB_OFFSET), 1, job_type)[0]


@njit
def take_tasks(counters: Any, count: int) -> Iterator[int]:
    """Yields this thread's share of `count` tasks, and then marks the thread as finished."""
    task = atomic_add(counters, NEXT_TASK, 1)
    while task < count:
        yield task
        task = atomic_add(counters, NEXT_TASK, 1)
    atomic_add(counters, UNFINISHED_THREADS, -1)
