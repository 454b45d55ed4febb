"""The public GroupNorm functions: they check the arguments and select the back end."""

from functools import cache
from importlib.util import find_spec

import torch
from nbutils.errors import InputError
from nbutils.kernels.group_norm import reference
from nbutils.kernels.group_norm.layouts import memory_format, planar_shape
from nbutils.kernels.group_norm.problem import Problem, describe
from nbutils.kernels.tensors import FLOATS, check_tensor, load_backend
from nbutils.torch_internals import is_func_tensor, is_in_forward_ad
from torch.autograd import forward_ad

_BACKENDS = ("reference", "numba", "opencl")


@cache
def _has_numba() -> bool:
    return find_spec("numba") is not None


def _unsupported_reason(x: torch.Tensor, problem: Problem) -> str | None:
    """The kernels read memory directly, so torch cannot trace or differentiate them."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return "cannot be compiled or traced"
    if not x.is_cpu:
        return f"needs a CPU tensor, not one on {x.device}"
    if x.dtype not in FLOATS:
        return f"takes float32, float16 or bfloat16, not {x.dtype}"
    for tensor in (x, problem.weight, problem.bias):
        if tensor is None:
            continue
        if tensor.requires_grad and torch.is_grad_enabled():
            return "gives no gradients: call it under torch.no_grad()"
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return f"needs a plain tensor, not a {type(tensor).__name__}"
        if is_func_tensor(tensor):
            return "cannot run under torch.func"
        if is_in_forward_ad() and forward_ad.unpack_dual(tensor).tangent is not None:
            return "gives no forward-mode gradients"
    return None


def group_norm(
    x: torch.Tensor,
    num_groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """As `torch.nn.functional.group_norm`, followed by SiLU if `activation` is "silu".

    `backend` is "reference", "numba" or "opencl". None takes numba for inference on the CPU, and otherwise
    the reference, which runs on any device and gives gradients.
    """
    check_tensor(x)
    problem = describe(x, x.shape, num_groups, weight, bias, eps, activation)
    if backend is not None and backend not in _BACKENDS:
        raise InputError(f"backend must be 'reference', 'numba', 'opencl' or None, not {backend!r}")
    reason = _unsupported_reason(x, problem)
    if backend == "reference" or (backend is None and (reason or not _has_numba())):
        return reference.group_norm(x, problem)
    if reason:
        raise InputError(f"backend {backend!r} {reason}; backend=None would use torch")
    module = load_backend("group_norm", backend or "numba")
    dense = x.resolve_neg().contiguous(memory_format=memory_format(x))
    return module.group_norm(dense, problem) if x.numel() else torch.empty_like(dense)


def group_norm_blocked(
    blocked: torch.Tensor,
    channels: int,
    num_groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> torch.Tensor:
    """GroupNorm in OpenCL, from and to the layout of `to_blocked`. The padding comes back as zeros."""
    problem = describe(blocked, planar_shape(blocked, channels), num_groups, weight, bias, eps, activation)
    if reason := _unsupported_reason(blocked, problem):
        raise InputError(f"group_norm_blocked {reason}")
    dense = blocked.resolve_neg().contiguous()
    opencl = load_backend("group_norm", "opencl")
    return opencl.run(dense, problem, "blocked")[0] if dense.numel() else torch.empty_like(dense)
