"""Checks the arguments of a GroupNorm call, and stores them for the back ends."""

import math
import operator
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from nbutils.errors import InputError, InputTypeError
from nbutils.kernels.tensors import check_tensor


@dataclass(frozen=True)
class Problem:
    batch: int
    channels: int
    positions: int  # the product of the spatial sizes
    groups: int
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    eps: float
    silu: bool

    def affine(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The weight and the bias, dense and in float32."""
        weight, bias = (
            torch.full((self.channels,), fill, dtype=torch.float32, device="cpu")
            if given is None
            else given.float().resolve_neg().contiguous()
            for given, fill in ((self.weight, 1), (self.bias, 0))
        )
        return weight, bias


def describe(
    x: torch.Tensor, shape: tuple[int, ...], groups: Any, weight: Any, bias: Any, eps: Any, activation: Any
) -> Problem:
    """`shape` is [batch, channels, ...], however `x` stores it."""
    if len(shape) < 2:
        raise InputError(f"x must be [batch, channels, ...], but its shape is {list(shape)}")
    if isinstance(groups, bool) or not hasattr(groups, "__index__"):
        raise InputTypeError(f"num_groups must be an integer, not {groups!r}")
    groups, channels = operator.index(groups), shape[1]
    if groups < 1 or channels % groups:
        raise InputError(
            f"num_groups must be positive and divide the {channels} channels of x, "
            f"whose shape is {list(shape)}, but it is {groups}"
        )
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            check_tensor(tensor, name)
            if tensor.shape != (channels,):
                raise InputError(f"{name} must have shape [{channels}], not {list(tensor.shape)}")
            if tensor.device != x.device:
                raise InputError(f"{name} is on {tensor.device}, but x is on {x.device}")
    if not isinstance(eps, Real) or not 0 <= float(eps) < math.inf:
        raise InputError(f"eps must be a finite number, zero or more, not {eps!r}")
    if activation not in (None, "silu"):
        raise InputError(f"activation must be 'silu' or None, not {activation!r}")
    positions = math.prod(shape[2:])
    return Problem(shape[0], channels, positions, groups, weight, bias, float(eps), activation == "silu")
