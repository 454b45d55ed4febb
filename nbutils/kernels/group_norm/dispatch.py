"""The public GroupNorm functions: they check the arguments and select the back end."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from nbutils.errors import InputError
from nbutils.kernels.group_norm import reference
from nbutils.kernels.group_norm.layouts import memory_format, planar_shape
from nbutils.kernels.group_norm.problem import Problem, describe
from nbutils.kernels.tensors import FLOATS, PLAIN, check_tensor, define_operator, load_backend, needs_gradient
from nbutils.torch_internals import is_func_tensor, is_in_forward_ad, is_plain_inference, is_traced
from torch.autograd import forward_ad

_BACKENDS = ("reference", "numba", "opencl")
_prepared: dict[Any, Callable[..., torch.Tensor]] = {}  # by `_signature`
_MOST_PREPARED, _SIMPLE = 1024, {int, float, str, type(None)}


@cache
def _has_numba() -> bool:
    return find_spec("numba") is not None


def _unsupported_reason(x: torch.Tensor, problem: Problem, in_graph: bool = False) -> str | None:
    """The kernels read memory directly, so torch cannot transform or differentiate them."""
    if torch.jit.is_tracing():
        return "cannot be traced"
    if not x.is_cpu:
        return f"needs a CPU tensor, not one on {x.device}"
    if x.dtype not in FLOATS:
        return f"takes float32, float16 or bfloat16, not {x.dtype}"
    for tensor in (x, problem.weight, problem.bias):
        if tensor is None:
            continue
        if needs_gradient(tensor):
            return "gives no gradients: call it under torch.no_grad()"
        if type(tensor) not in PLAIN and not in_graph:
            return f"needs a plain tensor, not a {type(tensor).__name__}"
        if is_func_tensor(tensor):
            return "cannot run under torch.func"
        if is_in_forward_ad() and forward_ad.unpack_dual(tensor).tangent is not None:
            return "gives no forward-mode gradients"
    return None


def _signature(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    """All that the checks depend on, for the usual case of plain CPU tensors in inference. Otherwise None."""
    if not (is_plain_inference() and _SIMPLE.issuperset(map(type, options))):
        return None
    signature = (*options, type(options[0]), torch.get_num_threads())
    for tensor in (x, weight, bias):
        if (
            type(tensor) not in PLAIN
            or not tensor.is_cpu
            or tensor.layout is not torch.strided
            or tensor.is_nested
            or tensor.is_neg()
        ):
            return None
        signature += (tensor.dtype, tensor.shape, tensor.stride())
    return signature


def _run(
    x: Any, groups: Any, weight: Any, bias: Any, eps: Any, activation: Any, backend: Any
) -> torch.Tensor:
    check_tensor(x)
    problem = describe(x, x.shape, groups, weight, bias, eps, activation)
    if backend is not None and backend not in _BACKENDS:
        raise InputError(f"backend must be 'reference', 'numba', 'opencl' or None, not {backend!r}")
    reason = _unsupported_reason(x, problem, in_graph := is_traced(x))
    if backend == "reference" or (backend is None and (reason or not _has_numba())):
        return reference.group_norm(x, problem)
    if reason:
        raise InputError(f"backend {backend!r} {reason}; backend=None would use torch")
    dense = x.resolve_neg().contiguous(memory_format=memory_format(x))
    if in_graph:
        return _opaque(dense, groups, weight, bias, eps, activation, backend)
    module = load_backend("group_norm", backend or "numba")
    if not x.numel():
        return torch.empty_like(dense)
    if backend == "opencl":
        return module.group_norm(dense, problem)
    prepared, affine = module.prepare(dense, problem), problem.affine()
    needed_no_copy = dense is x and affine[0] is weight and affine[1] is bias
    if needed_no_copy and (signature := _signature(x, weight, bias, groups, eps, activation, backend)):
        _prepared[signature] = prepared
        if len(_prepared) > _MOST_PREPARED:
            _prepared.clear()
    return prepared(dense, *affine)


def _in_graph(x: Any, *arguments: Any) -> torch.Tensor:
    with torch.no_grad():
        return group_norm(x, *arguments[:4], activation=arguments[4], backend=arguments[5])


# Tracing looks into the first operator, which then calls the second or the reference.
_ARGUMENTS = "Tensor x, int groups, Tensor? weight, Tensor? bias, float eps, str? activation, str? backend"
_operator = define_operator("group_norm", _ARGUMENTS, _run)
_opaque = define_operator("_group_norm", _ARGUMENTS, _in_graph, lambda x, *_: torch.empty_like(x))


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
    if torch.compiler.is_compiling():
        return _operator(x, num_groups, weight, bias, eps, activation, backend)
    # After a convolution has emptied the caches, the checks would take as long as the kernel.
    if prepared := _prepared.get(_signature(x, weight, bias, num_groups, eps, activation, backend)):
        return prepared(x, weight, bias)
    return _run(x, num_groups, weight, bias, eps, activation, backend)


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
    reason = "cannot be compiled" if torch.compiler.is_compiling() else _unsupported_reason(blocked, problem)
    if reason:
        raise InputError(f"group_norm_blocked {reason}")
    dense = blocked.resolve_neg().contiguous()
    opencl = load_backend("group_norm", "opencl")
    return opencl.run(dense, problem, "blocked")[0] if dense.numel() else torch.empty_like(dense)
