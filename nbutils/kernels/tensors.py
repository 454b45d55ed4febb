"""Helpers for all kernels: checks a tensor, views its bits, and imports a back end."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from nbutils.errors import InputError, InputTypeError
from nbutils.extras import explain_missing_extra

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
PLAIN = (torch.Tensor, torch.nn.Parameter)
LIBRARY, OPERATORS = torch.library.Library("nbutils", "FRAGMENT"), torch.ops.nbutils


def check_tensor(x: torch.Tensor, name: str = "x", dtypes: tuple = (*FLOATS, torch.float64)) -> None:
    if not isinstance(x, torch.Tensor):
        raise InputTypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
    if x.dtype not in dtypes:
        raise InputError(f"{name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}")
    if x.layout != torch.strided or x.is_nested:
        raise InputError(f"{name} must be a dense tensor, not {'nested' if x.is_nested else x.layout}")


def define_operator(name: str, arguments: str, function: Callable, fake: Callable | None = None) -> Any:
    """`fake` gives an empty result for tracing. Without it, tracing looks into `function`."""
    LIBRARY.define(f"{name}({arguments}) -> Tensor")
    LIBRARY.impl(name, function, "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
    operator = getattr(OPERATORS, name).default
    if fake:
        torch.library.register_fake(operator, fake)
    return operator


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


@cache
def load_backend(kernel: str, backend: str) -> ModuleType:
    """The back end "torch" is the reference. Any other needs the extra that is named after the kernel."""
    module = "reference" if backend == "torch" else f"{backend}_backend"
    with explain_missing_extra(f"backend {backend!r}", kernel.partition(".")[0].replace("_", "-")):
        return import_module(f"nbutils.kernels.{kernel}.{module}")


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def as_integers(floats: torch.Tensor) -> torch.Tensor:
    """A view of the same bits."""
    return floats.view(torch.int32 if floats.dtype == torch.float32 else torch.int16)
