"""The dtype rules that the back ends share. They stay out of `Scheme`, which must not import torch."""

import torch
from nbutils.kernels.int8.scheme import Scheme


def scale_dtype(weight: torch.Tensor, scheme: Scheme) -> torch.dtype:
    return torch.float32 if scheme.float32_scale else weight.dtype


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def as_integers(floats: torch.Tensor) -> torch.Tensor:
    """A view of the same bits."""
    return floats.view(torch.int32 if floats.dtype == torch.float32 else torch.int16)
