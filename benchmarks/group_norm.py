"""GroupNorm in float32 with 32 groups, against a copy, torch, torch.compile and OpenVINO's CPU plugin.

Usage: python benchmarks/group_norm.py [--threads N] [--keep-heap]. torch.compile needs g++.
"""

import argparse
import itertools
import statistics
from functools import partial

import nbutils
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch
from nbutils.report import text_table
from timing import Run, in_turns, ratio, restart_with_huge_pages

SHAPES = ((320, 64), (512, 64), (256, 256), (128, 512))
GROUPS = 32
PEERS = ("torch", "torch.compile", "OpenVINO")


def plain_torch(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, silu: bool) -> torch.Tensor:
    y = torch.nn.functional.group_norm(x, GROUPS, weight, bias)
    return torch.nn.functional.silu(y, inplace=True) if silu else y


def openvino(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, silu: bool) -> Run:
    """It reads the input in place and reuses its output, so unlike the others it allocates nothing."""
    last = not x.is_contiguous()
    memory = (x.permute(0, 2, 3, 1) if last else x).numpy()
    y = parameter = ops.parameter(memory.shape, np.float32)
    y = ops.transpose(y, [0, 3, 1, 2]) if last else y
    y = ops.group_normalization(y, weight.numpy(), bias.numpy(), GROUPS, 1e-5)
    y = ops.swish(y) if silu else y
    y = ops.transpose(y, [0, 2, 3, 1]) if last else y
    settings = dict(nbutils.FLOAT32) | {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,
    }
    request = ov.compile_model(ov.Model([y], [parameter]), "CPU", settings).create_infer_request()

    def run() -> torch.Tensor:
        result = torch.from_numpy(request.infer([memory], share_inputs=True, share_outputs=True)[0])
        return result.permute(0, 3, 1, 2) if last else result

    return run


def race(x: torch.Tensor, silu: bool) -> dict[str, list[float]]:
    weight, bias = torch.randn(2, x.shape[1])
    torch.compiler.reset()
    runs: dict[str, Run] = {
        "ours": partial(nbutils.group_norm, x, GROUPS, weight, bias, activation="silu" if silu else None),
        "torch": partial(plain_torch, x, weight, bias, silu),
        "torch.compile": partial(torch.compile(plain_torch, dynamic=False), x, weight, bias, silu),
        "OpenVINO": openvino(x, weight, bias, silu),
    }
    for peer in PEERS:
        torch.testing.assert_close(runs[peer](), runs["ours"](), atol=0.02, rtol=0.01)
    # A short call is repeated, so that its time is not mostly that of waking the threads.
    return in_turns(runs | {"copy": x.clone}, rounds=21, calls=20 if x.numel() < 2**22 else 2)


def main() -> None:
    rows = [
        (
            f"{torch.get_num_threads()} threads",
            "ours, ms",
            *(f"{peer} ÷ ours" for peer in PEERS),
            "ours ÷ copy",
        )
    ]
    for (channels, side), last, silu in itertools.product(SHAPES, (False, True), (False, True)):
        x = torch.randn(1, channels, side, side)
        times = race(x.contiguous(memory_format=torch.channels_last) if last else x, silu)
        case = f"{channels}×{side}², {'channels_last' if last else 'planar'}{', SiLU' if silu else ''}"
        against = [ratio(times[peer], times["ours"]) for peer in PEERS]
        ours = f"{statistics.median(times['ours']) * 1e3:.2f}"
        rows.append((case, ours, *against, ratio(times["ours"], times["copy"])))
    print(text_table(rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--keep-heap", action="store_true", help="spare the peers from page faults")
    options = parser.parse_args()
    restart_with_huge_pages(options.keep_heap)
    torch.set_num_threads(options.threads)
    main()
