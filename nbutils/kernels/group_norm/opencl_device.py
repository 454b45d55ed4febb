"""Chooses the OpenCL device, and builds the kernels for it."""

import os
import warnings
from contextlib import suppress
from functools import cache
from importlib.resources import files

import pyopencl as cl
from nbutils.errors import ExecutionError

DEPTH = 32  # the values that one work-item reads
_SOURCES = ("common.cl", "bfyx.cl", "fsv16.cl")


def _devices() -> list[cl.Device]:
    if choice := os.environ.get("PYOPENCL_CTX"):
        try:
            return list(cl.choose_devices(interactive=False))
        except cl.Error as error:
            raise ExecutionError(f"PYOPENCL_CTX={choice!r} names no OpenCL device: {error}") from None
    found = []
    with suppress(cl.Error):  # OpenCL reports "none" as an error
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                found += [device for device in platform.get_devices() if device.max_work_group_size >= 16]
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


@cache
def context() -> cl.Context:
    """Cached separately, because a runtime may drop a context that only a queue refers to."""
    devices = _devices()
    if not devices:
        raise ExecutionError(
            "there is no OpenCL device: install your GPU's OpenCL driver (for Intel on Linux, "
            "intel-opencl-icd), or on Linux pip install pocl-binary-distribution to run on the CPU"
        )
    return cl.Context(devices[:1])


@cache
def queue() -> cl.CommandQueue:
    return cl.CommandQueue(context(), properties=cl.command_queue_properties.PROFILING_ENABLE)


def is_stand_in() -> bool:
    return "NBUTILS_SOFTWARE_GPU" in os.environ  # set by tools/software_gpu.py


def opencl_device() -> str:
    """Names the device of the OpenCL kernels: `PYOPENCL_CTX`'s, or else a GPU if there is one."""
    name = queue().device.name.strip()
    return f"software GPU, a stand-in that runs on {name}" if is_stand_in() else name


def work_group_size() -> int:
    """A power of two, which the reduction's tree needs."""
    return min(256, 1 << queue().device.max_work_group_size.bit_length() - 1)


@cache
def kernels(dtype: str) -> dict[str, cl.Kernel]:
    source = "\n".join((files(__package__) / name).read_text(encoding="utf-8") for name in _SOURCES)
    options = [f"-DSTORE_{dtype}", f"-DITEMS={work_group_size()}", f"-DDEPTH={DEPTH}"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)  # Intel's compiler logs even a clean build
        program = cl.Program(context(), source).build(options)
    return {kernel.function_name: kernel for kernel in program.all_kernels()}
