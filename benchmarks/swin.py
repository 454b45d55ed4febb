"""Each Swin family at its default size, patched against unpatched, in turns.

Usage: python benchmarks/swin.py [DEVICE]. The weights are random, which does not change the time.
"""

import copy
import statistics
import sys
from functools import partial

import nbutils
import torch
import transformers
from nbutils.report import text_table
from timing import in_turns, ratio, restart_with_huge_pages

FAMILIES = ("Swin", "Swinv2", "Swin2SR", "DonutSwin", "MaskFormerSwin")


@torch.inference_mode()
def forward(model: torch.nn.Module, pixels: torch.Tensor) -> None:
    output = model(pixels)  # kept, or a lazy device might skip the work
    nbutils.synchronize(pixels.device)
    del output


def main(device: torch.device) -> None:
    rows = [(f"float32 on {device}", "ms unpatched", "patched ÷ unpatched (quartiles)", "a copy ÷ unpatched")]
    for family in FAMILIES:
        stock = (
            transformers.AutoModel.from_config(getattr(transformers, f"{family}Config")()).eval().to(device)
        )
        # The copy shows how far two equal models differ through noise and their place in memory.
        models = {
            "stock": stock,
            "patched": nbutils.patch_swin(copy.deepcopy(stock)),
            "copy": copy.deepcopy(stock),
        }
        pixels = torch.randn(1, 3, stock.config.image_size, stock.config.image_size, device=device)
        rounds = 31 if family == "Swin2SR" else 151  # the difference is small, and Swin2SR is slow
        times = in_turns({name: partial(forward, model, pixels) for name, model in models.items()}, rounds)
        ratios = [ratio(times[name], times["stock"]) for name in ("patched", "copy")]
        rows.append((family, f"{statistics.median(times['stock']) * 1e3:.0f}", ratios[0], ratios[1]))
    print(text_table(rows))


if __name__ == "__main__":
    restart_with_huge_pages()
    main(nbutils.torch_device(*sys.argv[1:2]))
