"""Copies a CPU tensor to the OpenCL device, runs the three kernels, and copies the result back."""

import threading

import numpy as np
import pyopencl as cl
import torch
from nbutils.kernels.dtypes import as_integers, dtype_name
from nbutils.kernels.group_norm.layouts import BLOCK
from nbutils.kernels.group_norm.opencl_device import DEPTH, kernels, opencl_device, queue, work_group_size
from nbutils.kernels.group_norm.problem import Problem

_LAUNCHING = threading.Lock()  # a kernel object holds its arguments
_FLOAT4_BYTES = 16


def _memory(dense: torch.Tensor) -> np.ndarray:
    return as_integers(dense.detach().as_strided((dense.numel(),), (1,))).numpy()


def _buffer(nbytes: int) -> cl.Buffer:
    if nbytes > (most := queue().device.max_mem_alloc_size):
        raise MemoryError(f"{opencl_device()} takes {most:,} bytes in one buffer, but this needs {nbytes:,}")
    return cl.Buffer(queue().context, cl.mem_flags.READ_WRITE, nbytes)


def _upload(dense: torch.Tensor) -> cl.Buffer:
    buffer = _buffer(dense.nbytes)
    cl.enqueue_copy(queue(), buffer, _memory(dense))
    return buffer


def _geometry(problem: Problem, layout: str) -> tuple[int, int, list[np.generic]]:
    """The work-groups, the pieces in a channel, and the kernels' last arguments."""
    channels, positions = problem.channels, problem.positions
    lanes = 1 if layout == "planar" else BLOCK
    blocks, pieces = -(-channels // lanes), -(-positions // (work_group_size() // lanes * DEPTH))
    arguments: list[np.generic] = [
        np.uint64(positions),
        np.uint32(channels // problem.groups),
        np.uint32(pieces),
    ]
    if layout != "planar":
        blocked = (blocks * positions * BLOCK, positions * BLOCK, BLOCK)
        strides = blocked if layout == "blocked" else (positions * channels, BLOCK, channels)
        arguments += [np.uint32(channels), *map(np.uint64, strides)]
    return problem.batch * blocks * pieces, pieces, arguments


def run(x: torch.Tensor, problem: Problem, layout: str) -> tuple[torch.Tensor, float]:
    """The result, and the kernels' own seconds. `layout` is "planar", "blocked" or "channels_last"."""
    tasks, pieces, geometry = _geometry(problem, layout)
    rows, items = problem.batch * problem.channels, work_group_size()
    source, weight, bias = map(_upload, (x, *problem.affine()))
    target, partials, pivots, coefficients = map(
        _buffer, (x.nbytes, rows * pieces * _FLOAT4_BYTES, rows * 4, rows * _FLOAT4_BYTES)
    )
    kind = "planar" if layout == "planar" else "blocked"
    combining = (np.uint32(problem.channels), *geometry[1:3], np.float32(problem.eps))
    launches = (
        (f"sum_{kind}", tasks, (source, partials, pivots, *geometry)),
        (
            "combine",
            problem.batch * problem.groups,
            (partials, pivots, weight, bias, coefficients, *combining),
        ),
        (f"scale_{kind}", tasks, (source, target, coefficients, np.int32(problem.silu), *geometry)),
    )
    with _LAUNCHING:
        built = kernels(dtype_name(x))
        events = [built[name](queue(), (count * items,), (items,), *given) for name, count, given in launches]
    out = torch.empty_like(x)
    cl.enqueue_copy(queue(), _memory(out), target, wait_for=events)
    return out, sum(event.profile.end - event.profile.start for event in events) / 1e9


def group_norm(x: torch.Tensor, problem: Problem) -> torch.Tensor:
    return run(x, problem, "planar" if x.is_contiguous() else "channels_last")[0]
