"""Runs a kernel on as many threads as torch uses. Each thread takes tasks until none is left."""

import ctypes
import os
import struct
import sys
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nbutils.errors import ExecutionError
from nbutils.kernels.jit import JOB_OFFSET, UNFINISHED_THREADS, c_function
from nbutils.torch_internals import LIBRARY_FILE

_WORKER = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_PROCESS_ID = os.getpid()
_PF_FORKNOEXEC = 0x40  # Linux's flag for a forked process


def thread_count(useful: int) -> int:
    """`useful` is the largest number of threads that the work can keep busy."""
    return max(1, min(torch.get_num_threads(), useful))


@cache
def openmp_parallel() -> Any:
    """The function that starts a parallel region in torch's OpenMP runtime, or None.

    Torch's threads spin for a while after each operation. Separate threads would have to wake up and then
    compete with them for the cores, which takes longer than a small GroupNorm.
    """
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return None
    if os.getpid() != _PROCESS_ID:  # after a fork, OpenMP would wait forever for the parent's threads
        return None
    with suppress(OSError):  # a fork before this module was imported shows only in the process's flags
        if int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _PF_FORKNOEXEC:
            return None
    start = getattr(ctypes.CDLL(LIBRARY_FILE), "GOMP_parallel", None)
    if start is not None:
        start.argtypes, start.restype = (_WORKER, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return start


if sys.platform == "linux":
    os.register_at_fork(after_in_child=openmp_parallel.cache_clear)


def _run_on_threads(worker: Any, argument: int, threads: int) -> None:
    if threads == 1:
        worker(argument)
    elif parallel := openmp_parallel():
        parallel(worker, argument, torch.get_num_threads(), 0)  # all threads, or OpenMP would resize its pool
    else:
        with ThreadPoolExecutor(threads) as pool:
            others = pool.map(worker, [argument] * (threads - 1))
            worker(argument)
            list(others)


@cache
def _load_kernel(function: Any, element: Any, job_type: Any) -> tuple[Any, struct.Struct]:
    fields = "".join("d" if job_type[name] == np.float64 else "q" for name in job_type.names)
    return _WORKER(c_function(function, element).address), struct.Struct(f"{JOB_OFFSET}x{fields}")


def run_job(function: Any, element: Any, job_type: np.dtype, job: tuple, threads: int) -> None:
    """Runs a numba function that uses `start_job` and `take_tasks`. `job` has the fields of `job_type`."""
    worker, layout = _load_kernel(function, element, job_type)
    block = array("q", layout.pack(*job))
    _run_on_threads(worker, block.buffer_info()[0], threads)
    if block[UNFINISHED_THREADS]:  # a C function cannot raise: numba prints the exception and returns
        raise ExecutionError("a numba kernel failed, perhaps for lack of memory; its error is printed above")


def run_tasks(function: Callable[[int], None], tasks: range, threads: int) -> None:
    """Calls a Python function with each task. It should spend its time in code that releases the GIL."""
    remaining, errors = iter(tasks), list[BaseException]()

    def work(_argument: object = None) -> None:
        try:
            while not errors and (task := next(remaining, None)) is not None:
                function(task)
        except BaseException as error:  # ctypes would print it and continue
            errors.append(error)

    if threads > 1:
        _run_on_threads(_WORKER(work), 0, threads)
    work()  # does whatever is left, which for one thread is everything
    if errors:
        raise errors[0]
