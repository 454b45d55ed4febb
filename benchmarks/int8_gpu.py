"""The Triton kernels against torch, on an NVIDIA GPU.

Usage: python benchmarks/int8_gpu.py [quantize] [linear] [call].
"""

import statistics
import sys
from functools import partial

import nbutils
import torch
from int8_kernels import shortest_quantizer
from nbutils.report import text_table
from timing import Run, ratio
from torch.nn.functional import linear

WEIGHTS = 8 * 4096 * 11008  # in each contestant's layers, which is several times any cache
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def race(runs: dict[str, Run], calls: int = 5) -> dict[str, list[float]]:
    """In turns, by the GPU's clock. Each timing follows a call, because an idle GPU slows down."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(9):
        for name, run in runs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            run()
            start.record()
            for _ in range(calls):
                run()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) / 1e3 / calls)
    return times


def as_graph(run: Run) -> Run:
    """A replay leaves out Python and the launches, as a server's decoding loop does."""
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph.replay


def quantize() -> None:
    others = ("torch back end", "torch.compile", "a cast to int8", "int4 by 128", "Paddle's sm80")
    table = [("quantize, 16384 × 11008", "ms", *(f"{name} ÷ it" for name in others))]
    for dtype in (F32, F16, BF16):
        weight = torch.randn(16384, 11008, dtype=dtype, device="cuda")
        runs: list[Run] = [
            partial(nbutils.quantize, weight, backend="triton"),
            partial(nbutils.quantize, weight, backend="torch"),
            partial(torch.compile(shortest_quantizer, dynamic=False), weight),
            partial(weight.to, torch.int8),
            partial(nbutils.quantize, weight, bits=4, group_size=128, backend="triton"),
            partial(nbutils.weight_quantize, weight.T),
        ]
        times = race(dict(zip(("ours", *others), runs, strict=True)))
        ratios = (ratio(times[name], times["ours"]) for name in others)
        table.append((str(dtype), f"{statistics.median(times['ours']) * 1e3:.2f}", *ratios))
    print(text_table(table), end="\n\n", flush=True)


def products(outputs: int, inputs: int, dtype: torch.dtype, row_counts: tuple[int, ...]) -> None:
    count = WEIGHTS // (outputs * inputs)
    floats = [torch.randn(outputs, inputs, dtype=dtype, device="cuda") for _ in range(count)]
    layers = {
        "torch": [partial(linear, weight=w) for w in floats],
        "int8": [partial(nbutils.quantized_linear, weight=nbutils.quantize(w)) for w in floats],
        "int4": [
            partial(nbutils.quantized_linear, weight=nbutils.quantize(w, bits=4, group_size=128))
            for w in floats
        ],
    }

    def each(name: str, x: torch.Tensor) -> list[torch.Tensor]:
        return [layer(x) for layer in layers[name]]

    table: list[tuple[str, ...]] = [
        (f"{outputs} × {inputs}, {dtype}", "torch, µs", "torch ÷ int8", "torch ÷ int4")
    ]
    for rows in row_counts:
        x = torch.randn(rows, inputs, dtype=dtype, device="cuda")
        times = race({name: as_graph(partial(each, name, x)) for name in layers}, 20 if rows < 512 else 2)
        ratios = (ratio(times["torch"], times[name]) for name in ("int8", "int4"))
        table.append((f"{rows} rows", f"{statistics.median(times['torch']) / count * 1e6:.1f}", *ratios))
    print(text_table(table), end="\n\n", flush=True)


def linears() -> None:
    products(11008, 4096, BF16, (1, 4, 16, 64, 256, 2048))
    products(4096, 11008, BF16, (1, 16, 256))
    products(4096, 4096, F16, (1, 16, 256))
    products(11008, 4096, F32, (1, 16, 256))


def call() -> None:
    weight, x = torch.randn(32, 64, device="cuda"), torch.randn(1, 1, 64, device="cuda")
    ours = partial(nbutils.quantized_linear, x, nbutils.quantize(weight))
    for name, taken in race({"ours": ours, "torch": partial(linear, x, weight)}, 1000).items():
        print(f"A call on a 32 × 64 layer, {name}: {statistics.median(taken) * 1e6:.1f} µs")


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Ratios of times (quartiles).")
    parts = {"quantize": quantize, "linear": linears, "call": call}
    for part in sys.argv[1:] or parts:
        parts[part]()
