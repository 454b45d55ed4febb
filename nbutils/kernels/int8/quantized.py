"""`quantize` and its result."""

from dataclasses import dataclass

import torch
from nbutils.kernels.int8 import dispatch
from nbutils.kernels.int8.scheme import Scheme


@dataclass(frozen=True, repr=False, eq=False)
class Quantized:
    """`values` is int8 `[out, in]`, for four bits too. `scale` is `[out, groups]`, in the weight's dtype."""

    values: torch.Tensor
    scale: torch.Tensor
    bits: int
    group_size: int | None
    backend: str

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Values times scales, in the weight's dtype unless another is given."""
        return dequantize(self.values, self.scale, self.group_size, dtype or self.scale.dtype)

    def __repr__(self) -> str:
        grouping = f"in groups of {self.group_size}" if self.group_size else "per channel"
        where = f"by {self.backend} on {self.values.device}"
        return f"Quantized({list(self.values.shape)}, int{self.bits} {grouping}, {where})"


def dequantize(
    values: torch.Tensor, scale: torch.Tensor, group_size: int | None, dtype: torch.dtype
) -> torch.Tensor:
    steps = scale.to(torch.promote_types(dtype, torch.float32))
    if steps.shape[1] != 1:
        steps = steps.repeat_interleave(group_size, dim=1)[:, : values.shape[1]]
    largest = torch.finfo(dtype).max  # a scale that rounded up can carry the largest weight past it
    return (values * steps).clamp_(-largest, largest).to(dtype)


def quantize(
    weight: torch.Tensor, *, bits: int = 8, group_size: int | None = None, backend: str | None = None
) -> Quantized:
    """Rounds `[out, in]` to symmetric integers, with a scale per output channel or per group of inputs.

    `backend` is `"torch"`, `"numba"` or `"triton"`. All give the same bytes; None takes the fastest.
    """
    scheme = Scheme(bits, group_size)
    values, scale, backend = dispatch.run(
        dispatch.checked_matrix(weight, "weight", "[out, in]"), scheme, backend
    )
    return Quantized(values, scale, scheme.bits, scheme.group_size, backend)
