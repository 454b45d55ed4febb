"""Runs a kernel on as many threads as torch uses."""

import ctypes
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from nbutils.torch_internals import LIBRARY_FILE

_callable = cache(lambda address: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address))


def thread_count(shares: int) -> int:
    """`shares` is how many threads the work is worth."""
    return max(1, min(torch.get_num_threads(), shares))


def on_threads(work: Callable[[int], object], threads: int) -> None:
    """Calls `work` with each thread's number. A pool that was kept would not survive a fork."""
    with ThreadPoolExecutor(threads) as pool:
        others = pool.map(work, range(1, threads))
        work(0)
        list(others)


@cache
def _torch_team() -> Any:
    """OpenMP's entry point for a parallel region, in the runtime that torch itself has loaded.

    Torch's threads spin for a while after each operation. Threads of our own would have to be woken, and
    would then fight those for the cores, which takes longer than a small GroupNorm.
    """
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return None
    start = getattr(ctypes.CDLL(LIBRARY_FILE), "GOMP_parallel", None)
    if start is not None:
        start.argtypes, start.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return start


def run_on_threads(function: int, argument: int | bytes, threads: int) -> None:
    """Calls the C function at an address, with a pointer. The calls share the work out among themselves."""
    if threads == 1:
        _callable(function)(argument)
    elif team := _torch_team():
        team(function, argument, torch.get_num_threads(), 0)  # all of them, or OpenMP would resize its pool
    else:
        on_threads(lambda _: _callable(function)(argument), threads)
