"""Checks a weight, selects the back end that quantizes it, and checks the result."""

import subprocess
import warnings
from functools import cache
from importlib.util import find_spec
from types import ModuleType

import torch
from nbutils.errors import ExecutionError, InputError, MissingExtraError, last_line
from nbutils.kernels.int8 import reference
from nbutils.kernels.int8.scheme import Scheme
from nbutils.kernels.tensors import FLOATS, check_tensor, load_backend


def checked_matrix(tensor: torch.Tensor, name: str, axes: str) -> torch.Tensor:
    check_tensor(tensor, name, FLOATS)
    if tensor.ndim != 2:
        raise InputError(f"{name} must be a matrix, {axes}, but its shape is {list(tensor.shape)}")
    if tensor.is_meta:
        raise InputError(f"{name} must hold values, but it is on meta")
    return tensor.detach()


@cache
def _triton_failure(device: torch.device) -> str | None:
    """Triton builds its launcher on first use, so only a test launch shows whether it works."""
    weight = torch.ones(1, 1, dtype=torch.float32, device=device)
    try:
        level = load_backend("int8", "triton").quantize(weight, Scheme())[0].item()
        cause = "" if level == 127 else f"a test kernel gave {level}, not 127"
    except subprocess.CalledProcessError as error:  # its message is only the long command
        cause = f"{error.cmd[0]} ended with status {error.returncode}"
    except Exception as error:  # Intel's Triton raises the compiler's complete output
        cause = next((line for line in str(error).splitlines() if "error:" in line), last_line(error))
    needs = "a C++ compiler, Level Zero's headers" if device.type == "xpu" else "a C compiler"
    return f"Triton cannot run on {device} ({cause}). It needs {needs} and Python.h" if cause else None


def default_backend(device: torch.device) -> str:
    if device.type == "cpu" and find_spec("numba"):
        return "numba"
    is_supported = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    if (is_supported or device.type == "xpu") and find_spec("triton"):
        if not (failure := _triton_failure(device)):
            return "triton"
        warnings.warn(f"{failure}; using the slower backend 'torch'", stacklevel=1)
    return "torch"


def load(backend: str, device: torch.device, kernel: str = "int8") -> ModuleType:
    if backend not in ("torch", "numba", "triton"):
        raise InputError(f"backend must be 'torch', 'numba', 'triton' or None, not {backend!r}")
    if backend == "numba" and device.type != "cpu":
        raise InputError(f"backend 'numba' needs a CPU tensor, not one on {device}; use backend=None")
    if backend == "triton" and not find_spec("triton"):
        raise MissingExtraError(
            "backend 'triton' needs Triton, which comes with torch's GPU builds for Linux", name="triton"
        )
    if backend == "triton" and device.type in ("cuda", "xpu") and (failure := _triton_failure(device)):
        raise ExecutionError(f"{failure}; backend=None would use torch")
    module = load_backend(kernel, backend)
    if backend == "triton" and device.type not in ("cuda", "xpu") and not module.is_interpreted():
        raise InputError(
            f"backend 'triton' needs a GPU tensor, not one on {device}; backend=None would choose, "
            "and TRITON_INTERPRET=1, set before Triton is imported, runs it slowly on the CPU"
        )
    return module


def run(
    weight: torch.Tensor, scheme: Scheme, backend: str | None, *, transposed: bool = False
) -> tuple[torch.Tensor, torch.Tensor, str]:
    """Returns the values, the scales and the back end. With `transposed`, errors call `weight.T` "x"."""
    backend = default_backend(weight.device) if backend is None else backend
    module = load(backend, weight.device)
    outputs, inputs = weight.shape
    if weight.numel() == 0:
        values = weight.new_empty(scheme.stored_rows(outputs), inputs, dtype=torch.int8)
        dtype = reference.scale_dtype(weight, scheme)
        return values, weight.new_zeros(outputs, scheme.groups(inputs), dtype=dtype), backend

    values, scale = module.quantize(weight, scheme)
    if not scale.max().isfinite():
        n = int(scale.isfinite().all(dim=1).int().argmin())
        k = int(weight[n].isfinite().int().argmin())
        where = f"x[{k}, {n}]" if transposed else f"weight[{n}, {k}]"
        raise InputError(f"{where} is {weight[n, k].item()}: NaN and infinity cannot be quantized")
    return values, scale, backend
