"""Measures the time and the peak memory of a block of code, on any device."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

import torch
from nbutils.pytorch import memory
from nbutils.pytorch.devices import synchronize, torch_device
from nbutils.pytorch.memory import MemoryCounter
from nbutils.report import byte_size

_SHORTEST_WAIT, _LONGEST_WAIT, _HISTORY_WAIT = 0.0005, 0.01, 0.05


@dataclass
class Measurement:
    """Filled in when the block ends. `peak_bytes` is the rise over the block's start, or None if unknown."""

    device: str
    memory_kind: str
    seconds: float | None = None
    peak_bytes: int | None = None

    def __str__(self) -> str:
        if self.seconds is None:
            return f"Still measuring on {self.device}"
        peak = "unknown" if self.peak_bytes is None else byte_size(self.peak_bytes)
        return f"{self.seconds:.3g} s on {self.device}, peak {peak} ({self.memory_kind})"


class _PeakTracker:
    """The highest reading of one counter. It includes the first, because Gaudi resets its peak to 0."""

    def __init__(self, counter: MemoryCounter) -> None:
        self.counter = counter
        self.start = self.peak = counter.now()
        self._lock = threading.Lock()

    def _note(self, reading: int) -> int:
        with self._lock:
            self.peak = max(self.peak, reading)
        return reading

    def update(self) -> None:
        self._note((self.counter.peak or self.counter.now)())

    def sample(self, done: threading.Event) -> None:
        """Samples often only while a new peak is being set, which keeps the cost low."""
        wait = _SHORTEST_WAIT
        while not done.wait(wait):
            before = self.peak
            self.update()
            tolerance = max(2e6, (self.peak - self.start) * 0.03)
            wait *= tolerance / max(self.peak - before, tolerance / 2)
            wait = min(max(wait, _SHORTEST_WAIT), _LONGEST_WAIT)

    def rise(self) -> int | None:
        """None if sampling saw no rise, because it may have missed one."""
        self.update()
        return self.peak - self.start if self.counter.peak or self.peak > self.start else None

    def record(self, history: list[int], done: threading.Event) -> None:
        while not done.wait(_HISTORY_WAIT):
            # This also updates the peak, because Linux's peak counter can lag by some pages.
            history.append(max(self._note(self.counter.now()) - self.start, 0))


_active_trackers: set[_PeakTracker] = set()
_reset_lock = threading.Lock()


@contextmanager
def _tracking(counter: MemoryCounter, history: list[int] | None) -> Iterator[_PeakTracker]:
    with _reset_lock:
        if counter.peak:
            for outer in _active_trackers:  # they share the counter that is about to be reset
                outer.update()
            counter.reset_peak()
        _active_trackers.add(tracker := _PeakTracker(counter))
    done = threading.Event()
    threads = [] if counter.peak else [threading.Thread(target=tracker.sample, args=[done], daemon=True)]
    if history is not None and counter.includes_cache:
        threads.append(threading.Thread(target=tracker.record, args=[history, done], daemon=True))
    try:
        for thread in threads:
            thread.start()
        yield tracker
    finally:
        done.set()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
        with _reset_lock:
            _active_trackers.remove(tracker)


@contextmanager
def _measuring(device: torch.device, history: list[int] | None) -> Iterator[Measurement]:
    synchronize(device)
    if device.type in ("cuda", "xpu") and device.index is None:  # a sampling thread has its own default
        device = torch.device(device.type, torch.accelerator.current_device_index())
    chosen = memory.in_use(device) if history is None else [memory.reserved_after_emptying_cache(device)]
    result = Measurement(str(device), chosen[0].kind)
    with ExitStack() as stack:
        trackers = [stack.enter_context(_tracking(counter, history)) for counter in chosen]
        start = time.perf_counter()
        try:
            yield result
            synchronize(device)  # not after an error, which a broken device would replace with its own
        finally:
            result.seconds = time.perf_counter() - start
            rises = [rise for tracker in trackers if (rise := tracker.rise()) is not None]
            result.peak_bytes = max(rises, default=None)


def measure(device: str | torch.device = "auto") -> AbstractContextManager[Measurement]:
    """`with measure(device) as cost:` gives `cost.seconds` and `cost.peak_bytes`. Blocks may nest."""
    return _measuring(torch_device(device), None)


def measure_reserve(device: torch.device, history: list[int]) -> AbstractContextManager[Measurement]:
    """Measures as PEFT does, cache included, and appends evenly spaced readings to `history`."""
    return _measuring(device, history)
