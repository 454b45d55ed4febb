"""Reads the current and the peak memory use of each kind of device."""

import ctypes
import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import torch

_STATUS, _CLEAR_REFS = Path("/proc/self/status"), Path("/proc/self/clear_refs")
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_PURGE_DELAY = 0.12  # seconds


@dataclass(frozen=True)
class MemoryCounter:
    """A counter without `peak` must be sampled. `includes_cache` refers to the allocator's cache."""

    kind: str
    now: Callable[[], int]
    peak: Callable[[], int] | None = None
    reset_peak: Callable[[], object] = lambda: None
    includes_cache: bool = False


class _Mallinfo2(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB".encode(), _STATUS.read_bytes())[0]) * 1024


def _resident() -> MemoryCounter:
    if sys.platform == "win32":
        # There torch allocates with mimalloc, which keeps freed memory resident for the next block to reuse.
        time.sleep(_PURGE_DELAY)
        torch.empty(2**26, dtype=torch.uint8)  # it gives that back when it next frees a large block
    elif os.access(_CLEAR_REFS, os.W_OK) and b"VmHWM" in _STATUS.read_bytes():
        now, peak = partial(_status, "VmRSS"), partial(_status, "VmHWM")
        reset_peak = partial(_CLEAR_REFS.write_text, "5")
        return MemoryCounter("process memory", now, peak, reset_peak, includes_cache=True)
    process = psutil.Process()
    return MemoryCounter("process memory, sampled", lambda: process.memory_info().rss, includes_cache=True)


def _malloc() -> list[MemoryCounter]:
    """Code that reuses freed memory does not increase the resident size, but glibc counts it."""
    mallinfo = getattr(_libc, "mallinfo2", None)
    if mallinfo is None:
        return []
    mallinfo.restype = _Mallinfo2

    def in_use() -> int:
        heap = mallinfo()
        return heap.uordblks + heap.hblkhd

    return [MemoryCounter("process memory", in_use)]


def _allocator(device: torch.device, statistic: str) -> MemoryCounter:
    """The device must be present: without one, `torch.accelerator` reports 0 and raises no error."""
    # Gaudi is not known to support torch.accelerator. Its own calls take no device: a process has one card.
    backend, arguments = (torch.hpu, ()) if device.type == "hpu" else (torch.accelerator, (device,))
    now, peak, reset = (
        partial(getattr(backend, name), *arguments)
        for name in (f"memory_{statistic}", f"max_memory_{statistic}", "reset_peak_memory_stats")
    )
    return MemoryCounter(f"{statistic} by torch", now, peak, reset, includes_cache=statistic == "reserved")


def in_use(device: torch.device) -> list[MemoryCounter]:
    """Counters of the memory that live objects use. Each can only undercount, so use the highest."""
    if device.type == "cpu":
        return [_resident(), *_malloc()]
    if device.type == "mps":
        return [MemoryCounter("allocated by torch, sampled", torch.mps.current_allocated_memory)]
    return [_allocator(device, "allocated")]


def trim_heap() -> None:
    """glibc keeps freed memory that lies between live blocks."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def reserved_after_emptying_cache(device: torch.device) -> MemoryCounter:
    """Empties the allocator's cache, and returns the counter of reserved memory, which PEFT reports."""
    if device.type == "hpu":  # Gaudi reserves all of its memory at the start
        return _allocator(device, "allocated")
    if device.type == "cpu":
        trim_heap()
        return _resident()
    if device.type == "mps":  # torch.accelerator has no call for the memory that Metal holds
        torch.mps.empty_cache()
        return MemoryCounter("held by Metal, sampled", torch.mps.driver_allocated_memory, includes_cache=True)
    torch.accelerator.empty_cache()
    return _allocator(device, "reserved")
