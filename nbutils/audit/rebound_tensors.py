"""Restores the tensors that `run` replaces in a dict, a list or an object, as an average of weights does."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

_DEPTH = 5
_MAX_ITEMS = 10_000  # a larger container is data


def _holders(value: Any, depth: int, seen: set[int]) -> Iterator[dict | list]:
    """The dicts and lists that a function can reach by the names in it."""
    if not depth or id(value) in seen or isinstance(value, torch.Tensor | type | ModuleType):
        return
    seen.add(id(value))
    inside: Any = ()
    if isinstance(value, dict | list) and len(value) <= _MAX_ITEMS:
        yield value
        inside = value.values() if isinstance(value, dict) else value
    elif isinstance(value, FunctionType):
        with suppress(ValueError):  # a variable that is not set yet
            names = inspect.getclosurevars(value)
            inside = *names.nonlocals.values(), *names.globals.values()
    elif isinstance(value, MethodType):
        inside = value.__self__, value.__func__
    elif isinstance(value, partial):
        inside = value.func, *value.args, *value.keywords.values()
    elif not isinstance(value, torch.nn.Module | torch.optim.Optimizer):
        inside = [getattr(value, "__dict__", None)]
    for item in list(inside):
        yield from _holders(item, depth - 1, seen)


def _restore(holder: Any, length: int, tensors: dict[Any, torch.Tensor]) -> None:
    if isinstance(holder, dict) or len(holder) == length:  # a list that grew is a log
        for key, tensor in tensors.items():
            holder[key] = tensor


def restore_rebound_tensors(run: Any, cleanup: ExitStack) -> None:
    for holder in _holders(run, _DEPTH, set()):
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        if tensors := {key: value for key, value in items if isinstance(value, torch.Tensor)}:
            cleanup.callback(_restore, holder, len(holder), tensors)
