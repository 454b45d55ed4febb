"""The public `quantized_linear` function: checks the arguments and selects the back end."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from nbutils.errors import InputError, InputTypeError
from nbutils.kernels.int8 import dispatch
from nbutils.kernels.int8.linear import reference
from nbutils.kernels.int8.packed import Packed
from nbutils.kernels.int8.quantized import Quantized
from nbutils.kernels.tensors import FLOATS, check_tensor
from nbutils.torch_internals import is_in_forward_ad, is_in_func_transform

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class _WithGradient(torch.autograd.Function):
    """Autograd alone would keep every block of floats until the backward pass."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: Packed, product: Callable) -> torch.Tensor:
        context.weight = weight
        return product(x, weight, None)

    @staticmethod
    def backward(context: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return reference.gradient(grad_output, context.weight), None, None


@cache
def _product(backend: str | None, device: torch.device) -> Callable:
    backend = dispatch.default_backend(device) if backend is None else backend
    return dispatch.load(backend, device, "int8.linear").linear


def _checked_bias(bias: torch.Tensor, x: torch.Tensor, outputs: int) -> torch.Tensor:
    check_tensor(bias, "bias", FLOATS)
    if bias.shape != (outputs,) or bias.device != x.device:
        raise InputError(f"bias must be [{outputs}] on {x.device}, not {list(bias.shape)} on {bias.device}")
    return (bias if bias.dtype == x.dtype else bias.to(x.dtype)).contiguous()


def _needs_torch_ops(x: torch.Tensor) -> bool:
    """A tracer, a transform or a subclass sees only torch's operations, and would miss our kernels."""
    if torch.compiler.is_compiling() or type(x) not in _PLAIN or is_in_forward_ad():
        return True
    return torch.jit.is_tracing() or is_in_func_transform()


def linear(
    x: torch.Tensor, weight: Packed, bias: torch.Tensor | None = None, backend: str | None = None
) -> torch.Tensor:
    check_tensor(x, "x", FLOATS)
    device, shape, outputs = x.device, x.shape, weight.outputs
    if not shape or shape[-1] != weight.inputs:
        raise InputError(f"x is {list(shape)}, but its last size must be the weight's {weight.inputs} inputs")
    if device != weight.codes.device:
        raise InputError(f"x is on {device}, but the weight is on {weight.codes.device}")
    if bias is not None:
        bias = _checked_bias(bias, x, outputs)
    if _needs_torch_ops(x):
        if backend not in (None, "torch"):
            raise InputError(f"backend {backend!r} cannot be traced or take a subclass; use backend=None")
        return reference.linear(x, weight, bias)
    product = _product(backend, device)
    if not outputs or 0 in shape:
        product = reference.linear
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        out = _WithGradient.apply(x, weight, product)
        return out if bias is None else out + bias
    return product(x, weight, bias)


def quantized_linear(
    x: torch.Tensor, weight: Quantized, bias: torch.Tensor | None = None, *, backend: str | None = None
) -> torch.Tensor:
    """`torch.nn.functional.linear` for a result of `quantize`, in `x`'s dtype, with sums in float32.

    `backend` is `"torch"`, `"numba"` or `"triton"`; None takes the fastest.
    """
    if not isinstance(weight, Quantized):
        raise InputTypeError(f"weight must be a result of nbutils.quantize, not {type(weight).__name__}")
    return linear(x, weight._packed(), bias, backend)
