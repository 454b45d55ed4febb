"""`quantized_linear` against reading its weights, torch's int8 kernel and torch's float products, in turns.

Usage: python benchmarks/int8_linear.py [rows] [shapes] [call] [avx2]. avx2 holds everyone to AVX2.
"""

import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

if "avx2" in sys.argv:  # each library reads its variable when it is imported
    os.environ.update(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+f16c")
    os.environ.update(ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2")

import nbutils
import numba
import numpy as np
import torch
from nbutils.kernels.vectors import INDEX, Array, emitted
from nbutils.report import text_table
from timing import Run, in_turns, ratio, restart_with_huge_pages
from torch.nn.functional import linear

WEIGHTS = 6 * 4096 * 11008  # in each contestant's layers, which is several times any cache
SHAPES = [(11008, 4096), (2048, 2048), (1536, 576), (1000, 3001)]
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


@emitted()
def _prefetch(builder: Any, words: Array, at: Any) -> None:
    words.prefetch(at, 8, INDEX(512), level=1)


@numba.njit(nogil=True)
def _fold(words: Any) -> int:
    """Reads eight runs at once, with prefetches. A plain loop would be slower than the kernel."""
    total, run = 0, len(words) // 64 * 8 - 200
    for start in range(0, run, 8):
        for at in range(start, start + 8 * run, run):
            _prefetch(words, at)
            total ^= words[np.uint64(at)]  # one word brings its whole cache line
    return total


class Layers:
    def __init__(self, outputs: int, inputs: int) -> None:
        self.inputs, weight = inputs, torch.randn(outputs, inputs).to(BF16)
        self.floats = {BF16: [weight.clone() for _ in range(WEIGHTS // weight.numel())]}
        self.int8 = [nbutils.quantize(w) for w in self.floats[BF16]]
        self.int4 = [nbutils.quantize(w, bits=4, group_size=128) for w in self.floats[BF16]]
        self._flat = torch.ones(len(self.int8) * weight.numel() // 8, dtype=torch.int64)
        self._pool = ThreadPoolExecutor(torch.get_num_threads())

    def read(self) -> None:
        list(self._pool.map(_fold, [part.numpy() for part in self._flat.chunk(torch.get_num_threads())]))

    def contestants(self, rows: int, dtype: torch.dtype) -> dict[str, Run]:
        x, some = torch.randn(rows, self.inputs).to(dtype), slice(None)
        if dtype not in self.floats:
            self.floats[dtype] = [w.to(dtype) for w in self.floats[BF16]]
        if rows >= 128:  # arithmetic sets the pace, and without bfloat16 instructions torch takes seconds
            some = slice(len(self.int8) // 3 if dtype == F32 else len(self.int8) // 6)
        runs: dict[str, Run] = {
            "int8": lambda: [nbutils.quantized_linear(x, w) for w in self.int8[some]],
            "int4": lambda: [nbutils.quantized_linear(x, w) for w in self.int4[some]],
            "float": lambda: [linear(x, w) for w in self.floats[dtype][some]],
        }
        if rows <= 16 and dtype == BF16 and self.inputs % 16 == 0:  # otherwise it returns NaN
            runs["torch int8"] = lambda: [
                torch._weight_int8pack_mm(x, w.values, w.scale[:, 0]) for w in self.int8
            ]
        return runs | ({"reading": self.read} if rows == 1 else {})


def race(shape: tuple[int, int], cases: list[tuple[int, torch.dtype]]) -> None:
    layers, others = Layers(*shape), ("reading", "torch int8", "float", "int4")
    table = [(f"{shape[0]} × {shape[1]}", "int8, ms", *(f"{name} ÷ int8" for name in others))]
    for rows, dtype in cases:
        times = in_turns(layers.contestants(rows, dtype), rounds=21 if rows == 1 else 7)
        ratios = (ratio(times[name], times["int8"]) if name in times else "" for name in others)
        table.append((f"{rows} rows, {dtype}", f"{statistics.median(times['int8']) * 1e3:.1f}", *ratios))
    print(text_table(table), end="\n\n", flush=True)


def by_rows() -> None:
    few = [(rows, BF16) for rows in (1, 4, 8, 16)]
    race((4096, 11008), [*few, (1, F32), (128, BF16), (128, F16), (128, F32), (512, BF16), (512, F32)])


def by_shapes() -> None:
    for shape in SHAPES:
        race(shape, [(1, BF16), (4, BF16), (16, BF16), (128, BF16), (128, F32)])


def call() -> None:
    weight, x = torch.randn(32, 64), torch.randn(1, 1, 64)
    runs = {
        "ours": partial(nbutils.quantized_linear, x, nbutils.quantize(weight)),
        "torch": partial(linear, x, weight),
    }
    for name, taken in in_turns(dict(runs), calls=2000).items():
        print(f"A call on a 32 × 64 layer, {name}: {statistics.median(taken) * 1e6:.1f} µs")


if __name__ == "__main__":
    restart_with_huge_pages()
    threads, instructions = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    print(f"{threads} threads, {instructions}. Ratios of times (quartiles).")
    parts = {"rows": by_rows, "shapes": by_shapes, "call": call}
    for part in [name for name in sys.argv[1:] if name != "avx2"] or parts:
        parts[part]()
