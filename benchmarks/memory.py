"""Samples the memory of this process and all that it starts. Linux only."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil


@dataclass
class Usage:
    """`resident` includes mapped files, which the system can drop under pressure; `private` does not."""

    seconds: float = 0.0
    resident: int = 0
    private: int = 0

    def __str__(self) -> str:
        resident, private = self.resident / 1e9, self.private / 1e9
        return f"{self.seconds:6.1f} s {resident:5.1f} GB resident {private:5.1f} GB private"


@contextmanager
def watch_memory() -> Iterator[Usage]:
    usage, done, me = Usage(), threading.Event(), psutil.Process()

    def sample() -> None:
        while not done.wait(0.05):
            with suppress(psutil.Error):
                tree = [process.memory_info() for process in (me, *me.children(recursive=True))]
                usage.resident = max(usage.resident, sum(info.rss for info in tree))
                usage.private = max(usage.private, sum(info.rss - info.shared for info in tree))

    sampler, start = threading.Thread(target=sample), time.perf_counter()
    sampler.start()
    try:
        yield usage
    finally:
        usage.seconds = time.perf_counter() - start
        done.set()
        sampler.join()
