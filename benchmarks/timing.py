"""Paired timings: contestants take turns, and are compared round by round."""

import os
import random
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np

# For every contestant. Without huge pages, page faults make the peers several times slower.
ALLOCATOR = {"THP_MEM_ALLOC_ENABLE": "1", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

Run = Callable[[], object]


def restart_with_huge_pages(keep_heap: bool = False) -> None:
    """With `keep_heap`, glibc never returns memory to the system, so no contestant waits for fresh pages."""
    wanted = dict(ALLOCATOR)
    if keep_heap:
        wanted["GLIBC_TUNABLES"] += f":glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**32}"
    if not wanted.items() <= os.environ.items():  # both are read when a process starts
        sys.exit(subprocess.call([sys.executable, *sys.argv], env={**os.environ, **wanted}))


def seconds(run: Run, calls: int) -> float:
    time.sleep(0.03)  # the last contestant's threads spin for a while before they sleep
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def in_turns(runs: dict[str, Run], rounds: int = 41, calls: int = 1) -> dict[str, list[float]]:
    """The order is shuffled, because each run inherits a cache and a heap from the one before."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(rounds + 1):
        for name in random.Random(turn).sample(list(runs), len(runs)):
            times[name].append(seconds(runs[name], calls))
    return {name: taken[1:] for name, taken in times.items()}  # the first round compiles


def ratio(times: list[float], base: list[float]) -> str:
    low, middle, high = np.percentile(np.divide(times, base), [25, 50, 75])
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"
