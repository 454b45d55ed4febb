"""The reference quantizer, in plain torch. Every other back end returns the same bytes."""

import torch
from nbutils.kernels.int8.layouts import pack
from nbutils.kernels.int8.scheme import ALMOST_HALF, Scheme
from nbutils.kernels.tensors import as_integers

_BLOCK = 2**24  # elements at a time, which bounds the float32 temporaries


def scale_dtype(weight: torch.Tensor, scheme: Scheme) -> torch.dtype:
    return torch.float32 if scheme.float32_scale else weight.dtype


def _scale(peak: torch.Tensor, dtype: torch.dtype, scheme: Scheme) -> torch.Tensor:
    # A tensor as divisor, because CUDA turns division by a number into an inexact multiplication.
    scale = (peak / torch.full_like(peak, scheme.top)).to(dtype)
    # A tiny scale has few digits. Where it rounded down too far, use the next larger float.
    too_small = scale == 0 if scheme.may_clip else peak / scale.float() >= scheme.top + 0.5
    next_up = (as_integers(scale) + 1).view(dtype)
    return torch.where(too_small & (peak > 0), next_up, scale)


def _quantize_rows(weight: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    outputs, inputs = weight.shape
    width = scheme.width(inputs)
    groups = torch.nn.functional.pad(weight.float(), (0, -inputs % width)).reshape(outputs, -1, width)

    scale = _scale(groups.abs().amax(dim=2), scale_dtype(weight, scheme), scheme)
    steps = groups / torch.where(scale == 0, 1, scale.float())[..., None]
    rounded = (steps.abs() + ALMOST_HALF).floor().clamp(max=scheme.top).copysign(steps)

    return rounded.to(torch.int8).flatten(1)[:, :inputs], scale


def quantize(weight: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """The packed values and the `[out, groups]` scales. A non-finite weight gives a non-finite scale."""
    blocks = [_quantize_rows(rows, scheme) for rows in weight.split(max(1, _BLOCK // weight.shape[1]))]
    values, scale = (torch.cat(parts) for parts in zip(*blocks, strict=True))
    return pack(values.contiguous(), scheme.bits, scheme.layout), scale.contiguous()
