"""The quantized product as a torch operator, which `torch.compile` and `torch.export` keep.

With `ends`, the weight is a stack of experts: expert n has the nth equal share of the channels, and the rows
of `x` that end at `ends[n]`.
"""

from functools import cache
from itertools import pairwise
from typing import Any

import torch
from nbutils.errors import InputError
from nbutils.kernels.int8 import dispatch
from nbutils.kernels.int8.linear import reference
from nbutils.kernels.int8.packed import Packed
from nbutils.kernels.int8.scheme import Scheme
from nbutils.kernels.tensors import FLOATS, check_tensor, define_operator, needs_gradient
from nbutils.torch_internals import is_traced

_ARGUMENTS = "Tensor x, Tensor codes, Tensor scale, int? group_size, Tensor? bias, Tensor? ends, str? backend"
_scheme = cache(Scheme)


@cache
def _backend(backend: str | None, device: torch.device) -> Any:
    backend = dispatch.default_backend(device) if backend is None else backend
    return dispatch.load(backend, device, "int8.linear")


def check_arguments(x: torch.Tensor, weight: Packed, bias: torch.Tensor | None) -> torch.Tensor | None:
    """Returns the bias as the kernels read it."""
    check_tensor(x, "x", FLOATS)
    device, shape, outputs = x.device, x.shape, weight.outputs
    if not shape or shape[-1] != weight.inputs:
        raise InputError(f"x is {list(shape)}, but its last size must be the weight's {weight.inputs} inputs")
    if device != weight.codes.device:
        raise InputError(f"x is on {device}, but the weight is on {weight.codes.device}")
    if bias is None:
        return None
    check_tensor(bias, "bias", FLOATS)
    if bias.shape != (outputs,) or bias.device != device:
        raise InputError(f"bias must be [{outputs}] on {device}, not {list(bias.shape)} on {bias.device}")
    return (bias if bias.dtype == x.dtype else bias.to(x.dtype)).contiguous()


def multiply(x: torch.Tensor, weight: Packed, bias: torch.Tensor | None, backend: str | None) -> torch.Tensor:
    """For checked arguments."""
    product = _backend(backend, x.device).linear
    if weight.outputs and x.numel():
        return product(x, weight, bias)
    out = x.new_zeros(*x.shape[:-1], weight.outputs)  # such as for an expert that has no token
    return out if bias is None else out + bias


def _packed(inputs: int, codes: torch.Tensor, scale: torch.Tensor, group_size: int | None) -> Packed:
    return Packed(codes, scale, _scheme(8 if codes.dtype is torch.int8 else 4, group_size), inputs)


def _checked(x: Any, codes: Any, scale: Any, group_size: Any, bias: Any, ends: Any) -> tuple[Packed, Any]:
    weight = _packed(x.shape[-1], codes, scale, group_size)
    if ends is not None:
        fits = x.ndim == 2 and ends.ndim == 1 and len(ends) and not weight.outputs % len(ends)
        if not fits or bias is not None or ends.device != x.device:
            raise InputError(f"ends {list(ends.shape)} do not fit x {list(x.shape)} and the experts' weights")
    return weight, check_arguments(x, weight, bias)


def _experts(weight: Packed, ends: torch.Tensor) -> list[tuple[slice, Packed]]:
    """Each expert that has any rows."""
    size, spans = weight.outputs // len(ends), enumerate(pairwise([0, *ends.tolist()]))
    return [(slice(a, b), weight.channels(slice(n * size, (n + 1) * size))) for n, (a, b) in spans if a < b]


def _run(x: Any, codes: Any, scale: Any, group_size: Any, bias: Any, ends: Any, backend: Any) -> torch.Tensor:
    weight, bias = _checked(x, codes, scale, group_size, bias, ends)
    if ends is None:
        return multiply(x, weight, bias, backend)
    at_once = getattr(_backend(backend, x.device), "grouped_linear", None)
    if not (at_once and x.numel() and weight.outputs) or (out := at_once(x, weight, ends)) is None:
        out = x.new_zeros(len(x), weight.outputs // len(ends))
        for rows, expert in _experts(weight, ends):
            out[rows] = multiply(x[rows], expert, None, backend)
    return out


def _choose(x: Any, codes: Any, scale: Any, group_size: Any, bias: Any, ends: Any, backend: Any) -> Any:
    """`torch.compile` runs this once, while it traces, and keeps only the operator that it calls."""
    is_inference_graph = is_traced(x) and x.is_cpu and not needs_gradient(x, bias)
    if is_inference_graph and (trace := getattr(_backend(backend, x.device), "trace", None)):
        weight, bias = _checked(x, codes, scale, group_size, bias, ends)
        if x.numel() and weight.outputs and (out := trace(x, weight, bias, ends)) is not None:
            return out
    return _opaque(x, codes, scale, group_size, bias, ends, backend)


def _gradient(grad: Any, codes: Any, scale: Any, group_size: Any, inputs: int, ends: Any) -> torch.Tensor:
    """`grad` times the weight, with a block of floats at a time."""
    weight = _packed(inputs, codes, scale, group_size)
    if ends is None:
        return reference.gradient(grad, weight)
    out = grad.new_zeros(len(grad), inputs)
    for rows, expert in _experts(weight, ends):
        out[rows] = reference.gradient(grad[rows], expert)
    return out


def _fake(x: Any, codes: Any, _scale: Any, _group_size: Any, _bias: Any, ends: Any, _backend: Any) -> Any:
    return x.new_empty(*x.shape[:-1], codes.shape[0] // (1 if ends is None else ends.shape[0]))


def _fake_gradient(grad: Any, _codes: Any, _scale: Any, _group_size: Any, inputs: int, _ends: Any) -> Any:
    return grad.new_empty(*grad.shape[:-1], inputs)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    x, *weight, ctx.bias, ends, _ = inputs
    ctx.arguments = *weight, x.shape[-1], ends


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
    of_bias = None if ctx.bias is None else grad.sum_to_size(ctx.bias.shape)
    return input_gradient(grad, *ctx.arguments), None, None, None, of_bias, None, None


linear = define_operator("quantized_linear", _ARGUMENTS, _choose)
_opaque = define_operator("_quantized_linear", _ARGUMENTS, _run, _fake)
input_gradient = define_operator(
    "_input_gradient",
    "Tensor grad, Tensor codes, Tensor scale, int? group_size, SymInt inputs, Tensor? ends",
    _gradient,
    _fake_gradient,
)
torch.library.register_autograd(_opaque, _backward, setup_context=_save)
