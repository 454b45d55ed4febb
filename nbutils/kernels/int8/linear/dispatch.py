"""The public `quantized_linear` function: calls a kernel directly, or through its torch operator."""

import torch
from nbutils.errors import InputError, InputTypeError
from nbutils.kernels.int8.linear import operators, reference
from nbutils.kernels.int8.packed import Packed
from nbutils.kernels.int8.quantized import Quantized
from nbutils.kernels.tensors import PLAIN, needs_gradient
from nbutils.torch_internals import is_in_forward_ad, is_in_func_transform, is_traced


def _needs_torch_ops(x: torch.Tensor) -> bool:
    """A transform or a subclass knows only torch's own operations, and so does whatever reads a trace."""
    return type(x) not in PLAIN or is_in_forward_ad() or torch.jit.is_tracing() or is_in_func_transform()


def linear(
    x: torch.Tensor, weight: Packed, bias: torch.Tensor | None = None, backend: str | None = None
) -> torch.Tensor:
    bias = operators.check_arguments(x, weight, bias)
    is_compiling = torch.compiler.is_compiling() or is_traced(weight.codes)
    if not is_compiling and _needs_torch_ops(x):
        if backend not in (None, "torch"):
            raise InputError(f"backend {backend!r} cannot be traced or take a subclass; use backend=None")
        return reference.linear(x, weight, bias)
    if is_compiling or needs_gradient(x, bias):
        return operators.linear(x, weight.codes, weight.scale, weight.scheme.group_size, bias, None, backend)
    return operators.multiply(x, weight, bias, backend)


def quantized_linear(
    x: torch.Tensor, weight: Quantized, bias: torch.Tensor | None = None, *, backend: str | None = None
) -> torch.Tensor:
    """`torch.nn.functional.linear` for a result of `quantize`, in `x`'s dtype, with sums in float32.

    `backend` is `"torch"`, `"numba"` or `"triton"`; None takes the fastest.
    """
    if not isinstance(weight, Quantized):
        raise InputTypeError(f"weight must be a result of nbutils.quantize, not {type(weight).__name__}")
    if torch.compiler.is_compiling():  # a graph would miss later edits of a packed copy, so it reads `values`
        return operators.linear(x, weight.values, weight.scale, weight.group_size, bias, None, backend)
    return linear(x, weight._packed(), bias, backend)
