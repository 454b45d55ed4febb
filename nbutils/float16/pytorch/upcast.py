"""Decides whether a repaired VAE may lose `force_upcast`, which makes pipelines run it in float32."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from nbutils.float16.limits import FLOAT16_MAX
from nbutils.float16.pytorch.arithmetic import copy_of
from nbutils.float16.pytorch.runner import Observer, Runner
from nbutils.models.inputs import photograph
from nbutils.models.pytorch_samples import autoencoder_samples

_SIDES = (128, 256)  # larger pictures take minutes and gigabytes on a CPU
_LIMIT = FLOAT16_MAX / 2  # a margin for other pictures, and for the extrapolation


class _Peaks(Observer):
    def __init__(self) -> None:
        self.by_module: defaultdict[str | None, float] = defaultdict(float)

    def module_boundary(self, modules: Sequence[str | None], tensors: list[torch.Tensor]) -> None:
        peaks = (max(-low.item(), high.item()) for low, high in map(torch.aminmax, tensors))
        self.by_module[modules[-1]] = max([self.by_module[modules[-1]], *peaks])


def _peaks_at(vae: Any, side: int) -> dict[str | None, float]:
    """Into and out of each module, as it encodes and decodes a photograph."""
    copy, peaks = copy_of(vae, torch.float32, share=True), _Peaks()
    parts = autoencoder_samples(copy, [photograph().resize((side, side))])
    Runner(copy, torch.float32, peaks).all_outputs([sample for part in parts.values() for sample in part])
    return peaks.by_module


def needs_upcast(vae: Any) -> tuple[bool, str]:
    """Also returns the evidence, which is for the size that its config names."""
    size = getattr(vae.config, "sample_size", None)
    size = max(size) if isinstance(size, list | tuple) else size
    if not size or not (peaks := _peaks_at(vae, min(size, _SIDES[1]))):
        return True, "it could not be run on a picture of the size in its config"
    peak, how = max(peaks.values()), "measured"
    if size > _SIDES[1]:
        smaller, doublings = _peaks_at(vae, _SIDES[0]), math.log2(size / _SIDES[1])
        growth = {name: max(1, value / (smaller[name] or math.inf)) for name, value in peaks.items()}
        peak = max(value * growth[name] ** doublings for name, value in peaks.items())
        how = f"extrapolated from {_SIDES[0]} and {_SIDES[1]} px"
    evidence = f"its largest value at {size} px is {peak:,.0f} ({how}); the limit is {_LIMIT:,.0f}"
    return peak > _LIMIT, evidence
