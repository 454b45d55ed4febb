"""Copies a CPU tensor to the OpenCL device, runs the three kernels, and copies the result back."""

import statistics
import threading

import numpy as np
import pyopencl as cl
import torch
from nbutils.errors import ExecutionError, InputError, OutOfMemoryError
from nbutils.kernels.group_norm import opencl_device as device
from nbutils.kernels.group_norm.layouts import BLOCK, to_blocked
from nbutils.kernels.group_norm.opencl_device import DEPTH, queue
from nbutils.kernels.group_norm.problem import Problem, describe
from nbutils.kernels.tensors import FLOATS, as_integers, check_tensor, dtype_name

_LAUNCHING = threading.Lock()  # a kernel object holds its arguments
_FLOAT4_BYTES = 16


def _memory(dense: torch.Tensor) -> np.ndarray:
    return as_integers(dense.detach().as_strided((dense.numel(),), (1,))).numpy()


def _buffer(nbytes: int) -> cl.Buffer:
    if nbytes > (most := queue().device.max_mem_alloc_size):
        raise OutOfMemoryError(
            f"{device.opencl_device()} takes {most:,} bytes in one buffer, but this needs {nbytes:,}"
        )
    return cl.Buffer(queue().context, cl.mem_flags.READ_WRITE, nbytes)


def _upload(dense: torch.Tensor) -> cl.Buffer:
    buffer = _buffer(dense.nbytes)
    cl.enqueue_copy(queue(), buffer, _memory(dense))
    return buffer


def _geometry(problem: Problem, layout: str) -> tuple[int, int, list[np.generic]]:
    """The number of work-groups, the pieces in a channel, and the kernels' last arguments."""
    channels, positions = problem.channels, problem.positions
    lanes = 1 if layout == "planar" else BLOCK
    blocks, pieces = -(-channels // lanes), -(-positions // (device.work_group_size() // lanes * DEPTH))
    per_group = channels // problem.groups
    arguments: list[np.generic] = [np.uint64(positions), np.uint32(per_group), np.uint32(pieces)]
    if layout != "planar":
        blocked = (blocks * positions * BLOCK, positions * BLOCK, BLOCK)
        strides = blocked if layout == "blocked" else (positions * channels, BLOCK, channels)
        arguments += [np.uint32(channels), *map(np.uint64, strides)]
    return problem.batch * blocks * pieces, pieces, arguments


def run(x: torch.Tensor, problem: Problem, layout: str) -> tuple[torch.Tensor, float]:
    """The result, and the kernels' time in seconds. `layout` is "planar", "blocked" or "channels_last"."""
    tasks, pieces, geometry = _geometry(problem, layout)
    rows, items = problem.batch * problem.channels, device.work_group_size()
    source, weight, bias = map(_upload, (x, *problem.affine()))
    target, partials, pivots, coefficients = map(
        _buffer, (x.nbytes, rows * pieces * _FLOAT4_BYTES, rows * 4, rows * _FLOAT4_BYTES)
    )
    kind = "planar" if layout == "planar" else "blocked"
    combining = (coefficients, np.uint32(problem.channels), *geometry[1:3], np.float32(problem.eps))
    launches = (
        (f"sum_{kind}", tasks, (source, partials, pivots, *geometry)),
        ("combine", problem.batch * problem.groups, (partials, pivots, weight, bias, *combining)),
        (f"scale_{kind}", tasks, (source, target, coefficients, np.int32(problem.silu), *geometry)),
    )
    with _LAUNCHING:
        built = device.kernels(dtype_name(x))
        events = [built[name](queue(), (count * items,), (items,), *given) for name, count, given in launches]
    out = torch.empty_like(x)
    cl.enqueue_copy(queue(), _memory(out), target, wait_for=events)
    return out, sum(event.profile.end - event.profile.start for event in events) / 1e9


def group_norm(x: torch.Tensor, problem: Problem) -> torch.Tensor:
    return run(x, problem, "planar" if x.is_contiguous() else "channels_last")[0]


def time_opencl_group_norm(
    x: torch.Tensor, num_groups: int, *, blocked: bool = False, activation: str | None = None
) -> float:
    """The kernels' median seconds by the device's clock, for bfyx or, if `blocked`, for b_fs_yx_fsv16."""
    check_tensor(x)
    problem = describe(x, x.shape, num_groups, None, None, 1e-5, activation)
    if x.dtype not in FLOATS or not x.is_cpu or not x.numel():
        raise InputError("x must be a CPU tensor of float32, float16 or bfloat16, and not empty")
    if device.is_stand_in():
        raise ExecutionError(f"times mean nothing on the {device.opencl_device()}")
    stored, layout = (to_blocked(x), "blocked") if blocked else (x.contiguous(), "planar")
    return statistics.median(run(stored.detach(), problem, layout)[1] for _ in range(7))
