"""The time and the peak memory of a block of code, on any device."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

import torch
from nbutils.pytorch import gauges
from nbutils.pytorch.devices import synchronize, torch_device
from nbutils.pytorch.gauges import Gauge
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


class _Track:
    """The highest reading of one gauge. It starts at the first, because Gaudi resets its counter to 0."""

    def __init__(self, gauge: Gauge) -> None:
        self.gauge = gauge
        self.start = self.high = gauge.now()
        self._lock = threading.Lock()

    def _note(self, reading: int) -> int:
        with self._lock:
            self.high = max(self.high, reading)
        return reading

    def update(self) -> None:
        self._note((self.gauge.peak or self.gauge.now)())

    def follow(self, done: threading.Event) -> None:
        """Samples often only while a new peak is being set, which keeps the cost low."""
        wait = _SHORTEST_WAIT
        while not done.wait(wait):
            before = self.high
            self.update()
            tolerance = max(2e6, (self.high - self.start) * 0.03)
            wait *= tolerance / max(self.high - before, tolerance / 2)
            wait = min(max(wait, _SHORTEST_WAIT), _LONGEST_WAIT)

    def rise(self) -> int | None:
        """Samples that saw no rise may have missed it."""
        self.update()
        return self.high - self.start if self.gauge.peak or self.high > self.start else None

    def record(self, history: list[int], done: threading.Event) -> None:
        while not done.wait(_HISTORY_WAIT):
            # Noted too, because Linux's peak counter can lag by some pages.
            history.append(max(self._note(self.gauge.now()) - self.start, 0))


_live: set[_Track] = set()
_resetting = threading.Lock()


@contextmanager
def _tracking(gauge: Gauge, history: list[int] | None) -> Iterator[_Track]:
    with _resetting:
        if gauge.peak:
            for outer in _live:  # they share the counter that is about to be reset
                outer.update()
            gauge.reset_peak()
        _live.add(track := _Track(gauge))
    done = threading.Event()
    threads = [] if gauge.peak else [threading.Thread(target=track.follow, args=[done], daemon=True)]
    if history is not None and gauge.reserve:
        threads.append(threading.Thread(target=track.record, args=[history, done], daemon=True))
    try:
        for thread in threads:
            thread.start()
        yield track
    finally:
        done.set()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
        with _resetting:
            _live.remove(track)


@contextmanager
def _measuring(device: torch.device, history: list[int] | None) -> Iterator[Measurement]:
    synchronize(device)
    if device.type in ("cuda", "xpu") and device.index is None:  # a sampling thread has its own default
        device = torch.device(device.type, getattr(torch, device.type).current_device())
    chosen = gauges.in_use(device) if history is None else [gauges.emptied_reserve(device)]
    result = Measurement(str(device), chosen[0].kind)
    with ExitStack() as stack:
        tracks = [stack.enter_context(_tracking(gauge, history)) for gauge in chosen]
        start = time.perf_counter()
        try:
            yield result
            synchronize(device)  # not after an error, which a broken device would replace with its own
        finally:
            result.seconds = time.perf_counter() - start
            rises = [rise for track in tracks if (rise := track.rise()) is not None]
            result.peak_bytes = max(rises, default=None)


def measure(device: str | torch.device = "auto") -> AbstractContextManager[Measurement]:
    """`with measure(device) as cost:` gives `cost.seconds` and `cost.peak_bytes`. Blocks may nest."""
    return _measuring(torch_device(device), None)


def measure_reserve(device: torch.device, history: list[int]) -> AbstractContextManager[Measurement]:
    """Measures as PEFT does, cache included, and appends evenly spaced readings to `history`."""
    return _measuring(device, history)
