"""Times the OpenCL kernels by the device's own clock, which leaves out the copies to and from the host."""

import statistics

import torch
from nbutils.kernels.dtypes import FLOATS
from nbutils.kernels.group_norm import opencl_backend
from nbutils.kernels.group_norm.layouts import to_blocked
from nbutils.kernels.group_norm.opencl_device import is_stand_in, opencl_device
from nbutils.kernels.group_norm.problem import check_tensor, describe


def time_opencl_group_norm(
    x: torch.Tensor, num_groups: int, *, blocked: bool = False, activation: str | None = None
) -> float:
    """The median seconds of the kernels for `x`, stored as bfyx or, if `blocked`, as b_fs_yx_fsv16."""
    check_tensor(x)
    problem = describe(x, x.shape, num_groups, None, None, 1e-5, activation)
    if x.dtype not in FLOATS or not x.is_cpu or not x.numel():
        raise ValueError("x must be a CPU tensor of float32, float16 or bfloat16, and not empty")
    if is_stand_in():
        raise RuntimeError(f"times mean nothing on the {opencl_device()}")
    stored, layout = (to_blocked(x), "blocked") if blocked else (x.contiguous(), "planar")
    return statistics.median(opencl_backend.run(stored.detach(), problem, layout)[1] for _ in range(7))
