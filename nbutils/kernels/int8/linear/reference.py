"""The reference quantized linear layer, in plain torch."""

from contextlib import nullcontext
from typing import Any

import torch
from nbutils.kernels.int8.packed import Packed

_BLOCK = 2**21  # weights that are dequantized at a time


def _blocks(weight: Packed) -> list[slice]:
    step = max(1, min(_BLOCK // max(1, weight.inputs), -(-weight.outputs // 2)))
    return [slice(start, start + step) for start in range(0, max(1, weight.outputs), step)]


def without_autocast(device: torch.device) -> Any:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def linear(x: torch.Tensor, weight: Packed, bias: torch.Tensor | None) -> torch.Tensor:
    rows = x.float()
    with without_autocast(x.device):
        sums = torch.cat([rows @ weight.floats(channels).T for channels in _blocks(weight)], dim=-1)
    return (sums if bias is None else sums + bias).to(x.dtype)


def gradient(grad_output: torch.Tensor, weight: Packed) -> torch.Tensor:
    """The gradient with respect to `x`."""
    with without_autocast(grad_output.device):
        parts = (grad_output[..., channels].float() @ weight.floats(channels) for channels in _blocks(weight))
        return sum(parts, start=next(parts)).to(grad_output.dtype)
