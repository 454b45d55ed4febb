import inspect
import subprocess
import sys
import threading
import time

import nbutils
import pytest
import torch
from nbutils.pytorch import memory
from nbutils.pytorch.measuring import measure_reserve

from tests.devices import every_device

MB = 10**6


def fill(megabytes, device="cpu"):
    return torch.ones(megabytes * MB, dtype=torch.uint8, device=device)


def test_the_peak_is_the_blocks_own():
    held = fill(100)
    for megabytes in (200, 600, 200):
        with nbutils.measure("cpu") as cost:
            fill(megabytes)
        assert cost.peak_bytes == pytest.approx(megabytes * MB, rel=0.1)
    kind = "process memory" if sys.platform == "linux" else "process memory, sampled"
    assert (cost.device, cost.memory_kind, len(held)) == ("cpu", kind, 100 * MB)
    assert f"MB ({kind})" in str(cost)


REUSING_THE_HEAP = """
import time, nbutils, torch
from nbutils.pytorch import memory, measuring

def block():
    pieces = [torch.ones(50_000, dtype=torch.uint8) for _ in range(4000)]
    time.sleep(0.1)

def after_a_larger_block(measuring):
    pieces = [torch.ones(50_000, dtype=torch.uint8) for _ in range(8000)]
    pins.append(pieces[::100])  # so that glibc cannot shrink the heap
    del pieces
    with measuring as cost:
        block()
    print(cost.peak_bytes)

pins = []
after_a_larger_block(nbutils.measure("cpu"))
after_a_larger_block(measuring.measure_reserve(torch.device("cpu"), []))
memory._malloc = list
after_a_larger_block(nbutils.measure("cpu"))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="this is about glibc's heap")
def test_memory_that_an_earlier_block_left_resident_is_counted():
    output = subprocess.check_output([sys.executable, "-c", REUSING_THE_HEAP])
    *measured, resident_alone = map(int, output.split())
    assert measured == pytest.approx([200 * MB] * 2, rel=0.1) and resident_alone < 50 * MB


@every_device
def test_an_inner_block_does_not_erase_the_outer_peak(device):
    with nbutils.measure(device) as outer:
        fill(400, device)
        with nbutils.measure(device) as inner:
            fill(200, device)
    assert [outer.peak_bytes, inner.peak_bytes] == pytest.approx([400 * MB, 200 * MB], rel=0.1)
    assert outer.seconds > inner.seconds > 0


def test_an_error_passes_through_and_leaves_no_thread():
    threads = set(threading.enumerate())
    with pytest.raises(KeyError), nbutils.measure("cpu") as cost:
        assert (cost.seconds, cost.peak_bytes) == (None, None)
        time.sleep(0.05)
        raise KeyError
    assert cost.seconds >= 0.05 and set(threading.enumerate()) <= threads


def test_a_system_with_no_peak_counter_is_sampled(monkeypatch, tmp_path):
    memory.trim_heap()  # or the block may reuse memory that an earlier test left resident
    monkeypatch.setattr(memory, "_CLEAR_REFS", tmp_path / "absent")
    monkeypatch.setattr(memory, "_libc", None)
    with nbutils.measure("cpu") as cost:
        held = fill(200)
        time.sleep(0.2)
        del held
    assert cost.peak_bytes == pytest.approx(200 * MB, rel=0.1)
    assert cost.memory_kind == "process memory, sampled"


def test_an_absent_device_is_refused_at_once(pretend):
    pretend()
    with pytest.raises(ValueError, match="no device 'cuda'"):
        nbutils.measure("cuda")


class Card:
    """A caching allocator that works only when it is waited for. Its calls must fit the real signatures."""

    def __init__(self, kind, real, monkeypatch):
        self.used = self.reserve = self.peak = self.reserve_peak = 0
        self.queue, self.kind = [], kind
        calls = {
            "synchronize": self.finish,
            "empty_cache": lambda: setattr(self, "reserve", self.used),
            "current_device_index": lambda: 0,
            "reset_peak_memory_stats": self.reset,
            "memory_allocated": lambda: self.used,
            "current_allocated_memory": lambda: self.used,
            "max_memory_allocated": lambda: self.peak,
            "memory_reserved": lambda: self.reserve,
            "driver_allocated_memory": lambda: self.reserve,
            "max_memory_reserved": lambda: self.reserve_peak,
        }
        # Each kind gets only the calls that serve it, so that any other call fails or reads a false 0.
        own = {"hpu": calls, "mps": ("empty_cache", "current_allocated_memory", "driver_allocated_memory")}
        shared = {"hpu": (), "mps": ("synchronize", "current_device_index")}
        for fake, original, names in (
            (getattr(torch, kind), real, own.get(kind, ())),
            (torch.accelerator, torch.accelerator, shared.get(kind, calls)),
        ):
            for name in (name for name in names if hasattr(original, name)):
                signature, call = inspect.signature(getattr(original, name)), calls[name]
                monkeypatch.setattr(
                    fake, name, lambda *a, s=signature, c=call: (s.bind(*a), c())[1], raising=False
                )

    def finish(self):
        while self.queue:
            self.used += self.queue.pop(0)
            self.peak, self.reserve = max(self.peak, self.used), max(self.reserve, self.used + 10)
            self.reserve_peak = max(self.reserve_peak, self.reserve)

    def reset(self):
        self.peak, self.reserve_peak = 0 if self.kind == "hpu" else self.used, self.reserve


@pytest.fixture
def card(pretend, gaudi, kind, monkeypatch):
    real = gaudi.hpu if kind == "hpu" else getattr(torch, kind)
    pretend(**{kind: 1})
    card = Card(kind, real, monkeypatch)
    card.queue += [1000, -950]
    return card


@pytest.mark.parametrize("kind", ["cuda", "xpu", "hpu"])
def test_a_card_is_waited_for_at_both_ends(card, kind):
    with nbutils.measure(kind) as outer:
        with nbutils.measure(kind) as cost:
            card.queue += [200, -200]
        with nbutils.measure(kind) as idle:
            pass
    assert (outer.peak_bytes, cost.peak_bytes, idle.peak_bytes) == (200, 200, 0)
    assert cost.memory_kind == "allocated by torch"


@pytest.mark.parametrize("kind", ["mps"])
def test_samples_that_saw_nothing_give_none(card, kind):
    with nbutils.measure(kind) as cost:
        card.queue += [200]
    assert (cost.peak_bytes, cost.memory_kind) == (200, "allocated by torch, sampled")
    with nbutils.measure(kind) as idle:
        pass
    assert idle.peak_bytes is None and "peak unknown" in str(idle)


@pytest.mark.parametrize(
    ("kind", "peak", "name"),
    [
        ("cuda", 210, "reserved by torch"),
        ("xpu", 210, "reserved by torch"),
        ("mps", 210, "held by Metal, sampled"),
        ("hpu", 200, "allocated by torch"),
    ],
)
def test_a_sweep_counts_the_reserve_where_it_means_something(card, kind, peak, name):
    history = []
    with measure_reserve(torch.device(kind), history) as cost:
        card.queue += [200, -200]
        card.finish()
        time.sleep(0.5)
    assert (cost.peak_bytes, cost.memory_kind) == (peak, name)
    assert history[-1:] == ([] if kind == "hpu" else [peak])
