"""Times per-channel int8 against a lower bound and other quantizers, on several shapes.

Usage: python benchmarks/int8_kernels.py [THREADS]. The peers are not requirements of the project:
pip install torchao optimum-quanto bitsandbytes. One that is missing is skipped; torch.compile needs g++.
"""

import logging
import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import nbutils
import numba
import torch
from nbutils.report import text_table
from timing import Run, in_turns, ratio, restart_with_huge_pages

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
SHAPE = (4096, 11008)
OTHER_SHAPES = ((1536, 576), (3072, 768), (2048, 2048), (4096, 4096), (14336, 4096))


@numba.njit(nogil=True)
def fold(words: Any, out: Any) -> None:
    if len(words) == 2 * len(out):
        for i in range(len(out)):
            out[i] = words[2 * i] ^ words[2 * i + 1]
    else:
        for i in range(len(out)):
            out[i] = words[4 * i] ^ words[4 * i + 1] ^ words[4 * i + 2] ^ words[4 * i + 3]


def floor(weight: torch.Tensor) -> None:
    """Reads every byte, and writes one byte per weight into new memory."""
    threads, out = torch.get_num_threads(), torch.empty(weight.shape, dtype=torch.int8)
    parts = ([part.view(torch.int64).numpy().ravel() for part in t.chunk(threads)] for t in (weight, out))
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fold, *parts))


def shortest_quantizer(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """It checks nothing and rounds ties to even, which gives the compiler the least to do."""
    scale = weight.float().abs().amax(dim=1, keepdim=True) / 127
    return (weight.float() / scale).round().to(torch.int8), scale


def torch_compile(weight: torch.Tensor) -> Run:
    compiled = torch.compile(shortest_quantizer, dynamic=False)
    return lambda: compiled(weight)


def torchao(weight: torch.Tensor) -> Run:
    from torchao.quantization import Int8Tensor, PerRow

    return lambda: Int8Tensor.from_hp(weight, granularity=PerRow())


def optimum_quanto(weight: torch.Tensor) -> Run:
    from optimum.quanto import AbsmaxOptimizer, qint8, quantize_weight

    return lambda: quantize_weight(weight, qint8, 0, AbsmaxOptimizer()(weight, qint8, 0))


def bitsandbytes(weight: torch.Tensor) -> Run:
    from bitsandbytes.functional import int8_vectorwise_quant

    return lambda: int8_vectorwise_quant(weight)


def nncf(weight: torch.Tensor) -> Run:
    """On an OpenVINO tensor, NNCF takes its fastest path: a compiled OpenVINO model."""
    import openvino as ov
    from nncf import CompressWeightsMode, set_log_level
    from nncf.quantization.algorithms.weight_compression.config import WeightCompressionConfig
    from nncf.quantization.algorithms.weight_compression.weight_lowering import do_integer_quantization
    from nncf.tensor import Tensor

    set_log_level(logging.ERROR)
    kind = {torch.float32: ov.Type.f32, torch.float16: ov.Type.f16, torch.bfloat16: ov.Type.bf16}[
        weight.dtype
    ]
    tensor = Tensor(ov.Tensor(weight.view(torch.uint8).numpy(), ov.Shape(SHAPE), kind))
    config = WeightCompressionConfig(mode=CompressWeightsMode.INT8_SYM)
    return lambda: do_integer_quantization(tensor, config, reduction_axes=(1,))


def contestants(weight: torch.Tensor) -> tuple[dict[str, Run], dict[str, Run]]:
    x, flipped = weight.T.contiguous(), weight.clone()
    ours: dict[str, Run] = {
        "floor": lambda: floor(weight),
        "quantize": lambda: nbutils.quantize(weight),
        "quantize, int4 by 128": lambda: nbutils.quantize(weight, bits=4, group_size=128),
        "sm80, x = weight.T": lambda: nbutils.weight_quantize(weight.T),
        "sm80, x contiguous 11008 × 4096": lambda: nbutils.weight_quantize(x),
        "sm80, x contiguous 4096 × 11008": lambda: nbutils.weight_quantize(flipped),
        "sm70, x contiguous 11008 × 4096": lambda: nbutils.weight_quantize(x, arch=70),
    }
    peers = {}
    for prepare in (torch_compile, torchao, optimum_quanto, bitsandbytes, nncf):
        try:
            peers[prepare.__name__] = prepare(weight)
        except ImportError as error:
            print(f"Skipping {prepare.__name__}: {error}")
    return ours, peers


def main() -> None:
    for dtype in DTYPES:
        ours, peers = contestants(torch.randn(SHAPE).to(dtype))
        times = in_turns(ours | peers)
        rows = [(f"{dtype}, {torch.get_num_threads()} threads", "ms", "× floor (quartiles)", "× quantize")]
        for name, taken in times.items():
            against = [ratio(taken, times["floor"]), ratio(taken, times["quantize"]) if name in peers else ""]
            rows.append((name, f"{statistics.median(taken) * 1e3:.1f}", against[0], against[1]))
        print(text_table(rows), end="\n\n", flush=True)


def other_shapes() -> None:
    rows = [("torch.compile, × quantize", *map(str, DTYPES))]
    for shape in OTHER_SHAPES:
        ratios = []
        for dtype in DTYPES:
            torch.compiler.reset()  # or Dynamo reaches its limit on recompilations
            weight = torch.randn(shape).to(dtype)
            times = in_turns({"ours": partial(nbutils.quantize, weight), "theirs": torch_compile(weight)})
            ratios.append(ratio(times["theirs"], times["ours"]))
        rows.append((f"{shape[0]} × {shape[1]}", *ratios))
    print(text_table(rows))


if __name__ == "__main__":
    restart_with_huge_pages()
    if len(sys.argv) > 1:
        torch.set_num_threads(int(sys.argv[1]))
        if hasattr(os, "sched_setaffinity"):  # OpenVINO, under NNCF, counts the cores that it may use
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
    main()
    other_shapes()
