"""The 30 GroupNorms inside sd-vae-ft-mse's decoder, where the convolutions empty the caches between them.

Usage: python benchmarks/group_norm_decoder.py
"""

import statistics
import time
from functools import partial
from typing import Any

import nbutils
import torch
from diffusers import AutoencoderKL
from nbutils.report import text_table
from timing import in_turns, ratio
from torch.nn.functional import group_norm, silu


def decode(decoder: Any, latent: torch.Tensor, ours: bool, fused: bool, spent: list[float]) -> None:
    """Adds the seconds that its GroupNorms took to `spent`. With `fused`, those of their SiLUs too."""

    def forward(layer: Any, activation: str | None, x: torch.Tensor) -> torch.Tensor:
        arguments, start = (x, layer.num_groups, layer.weight, layer.bias, layer.eps), time.perf_counter()
        y = nbutils.group_norm(*arguments, activation=activation) if ours else group_norm(*arguments)
        y = silu(y) if activation and not ours else y
        spent[-1] += time.perf_counter() - start
        return y

    for name, layer in decoder.named_modules():
        if isinstance(layer, torch.nn.GroupNorm):
            layer.forward = partial(forward, layer, "silu" if fused and "attentions" not in name else None)
        elif isinstance(layer, torch.nn.SiLU):
            layer.forward = torch.nn.Identity().forward if fused else silu
    spent.append(0.0)
    decoder(latent)


def main() -> None:
    decoder = AutoencoderKL.from_pretrained(nbutils.fetch_model("stabilityai/sd-vae-ft-mse")).decoder
    rows = [("Picture", "SiLU", "Ours, ms", "torch's ÷ ours", "The whole decode")]
    for side, fused in ((128, False), (128, True), (256, False), (256, True)):
        latent, spent = torch.randn(1, 4, side // 8, side // 8), {False: list[float](), True: list[float]()}
        runs = {str(ours): partial(decode, decoder, latent, ours, fused, spent[ours]) for ours in spent}
        whole = in_turns(dict(runs), rounds=11 if side == 128 else 5)
        ratios = ratio(spent[False][1:], spent[True][1:]), ratio(whole["False"], whole["True"])
        rows.append(
            (str(side), "yes" if fused else "no", f"{statistics.median(spent[True]) * 1e3:.1f}", *ratios)
        )
    print(text_table(rows))


if __name__ == "__main__":
    with torch.no_grad():
        main()
