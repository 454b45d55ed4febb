"""The scale's dtype. It stays out of `Scheme`, which must not import torch."""

import torch
from nbutils.kernels.int8.scheme import Scheme


def scale_dtype(weight: torch.Tensor, scheme: Scheme) -> torch.dtype:
    return torch.float32 if scheme.float32_scale else weight.dtype
