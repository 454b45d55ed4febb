"""The reference GroupNorm, in plain torch. It runs on any device and is differentiable."""

import torch
from nbutils.kernels.group_norm.layouts import memory_format
from nbutils.kernels.group_norm.problem import Problem
from torch.nn import functional


def group_norm(x: torch.Tensor, problem: Problem) -> torch.Tensor:
    if not x.numel():
        return x.clone()
    wide = torch.promote_types(x.dtype, torch.float32)
    grouped = x.to(wide).contiguous().unflatten(1, (problem.groups, -1)).flatten(2)
    # Subtracting the mean first does not change the result, but a large mean costs torch's kernels precision.
    centred = (grouped - grouped.detach().mean(2, keepdim=True)).view_as(x)
    weight, bias = (None if given is None else given.to(wide) for given in (problem.weight, problem.bias))
    y = torch.group_norm(centred, problem.groups, weight, bias, problem.eps)
    y = functional.silu(y) if problem.silu else y
    return y.to(x.dtype).contiguous(memory_format=memory_format(x))
