"""The float types that the kernels take."""

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def as_integers(floats: torch.Tensor) -> torch.Tensor:
    """A view of the same bits."""
    return floats.view(torch.int32 if floats.dtype == torch.float32 else torch.int16)
