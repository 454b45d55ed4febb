"""The public `quantize` function and the class of its result."""

from dataclasses import dataclass

import torch
from nbutils.kernels.int8 import dispatch
from nbutils.kernels.int8.packed import Packed, dequantize
from nbutils.kernels.int8.scheme import Scheme
from nbutils.torch_internals import version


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

    def _packed(self) -> Packed:
        """Cached, because packing int4 takes time. An in-place edit invalidates the cache."""
        values, scale = self.values, self.scale
        edits = None if values.is_inference() or scale.is_inference() else version(values) + version(scale)
        cached = vars(self).get("_cache")
        if cached is None or edits is None or cached[0] != edits:
            packed = Packed.of(values, scale, Scheme(self.bits, self.group_size))
            cached = vars(self)["_cache"] = edits, packed
        return cached[1]

    def __repr__(self) -> str:
        grouping = f"in groups of {self.group_size}" if self.group_size else "per channel"
        where = f"by {self.backend} on {self.values.device}"
        return f"Quantized({list(self.values.shape)}, int{self.bits} {grouping}, {where})"


def quantize(
    weight: torch.Tensor, *, bits: int = 8, group_size: int | None = None, backend: str | None = None
) -> Quantized:
    """Rounds `[out, in]` to symmetric integers, with a scale per output channel or per group of inputs.

    `backend` is `"torch"`, `"numba"` or `"triton"`. All give the same bytes; None takes the fastest.
    """
    scheme = Scheme(bits, group_size)
    weight = dispatch.checked_matrix(weight, "weight", "[out, in]")
    with torch.inference_mode(False):  # inference tensors have no version counter, which `_packed` needs
        values, scale, backend = dispatch.run(weight, scheme, backend)
    return Quantized(values, scale, scheme.bits, scheme.group_size, backend)
