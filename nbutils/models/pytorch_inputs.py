"""What a user gives as a module's inputs, and what comes back as its outputs."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from nbutils.errors import InputError, InputTypeError
from nbutils.torch_internals import pytree

Sample = Callable[[torch.nn.Module, torch.dtype], Any]
_FORMS = (
    "a dict of keyword arguments, a tuple of positional ones, a function that is given the model, "
    "or a list of those"
)


def device_of(model: torch.nn.Module) -> torch.device:
    return next((t.device for t in (*model.parameters(), *model.buffers())), torch.device("cpu"))


def _call(args: Any, kwargs: Any, model: torch.nn.Module, dtype: torch.dtype) -> Any:
    device = device_of(model)

    def fresh(value: Any) -> Any:  # a model may write into its inputs, or fill a cache
        if not isinstance(value, torch.Tensor | np.ndarray):
            return copy.deepcopy(value)
        tensor = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
        return tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)

    return model(*pytree.tree_map(fresh, args), **pytree.tree_map(fresh, kwargs))


def _as_sample(given: Any) -> Sample:
    if isinstance(given, Mapping):
        return partial(_call, (), dict(given))
    if isinstance(given, tuple | torch.Tensor | np.ndarray):
        return partial(_call, given if isinstance(given, tuple) else (given,), {})
    if callable(given):
        return lambda model, _: given(model)
    raise InputTypeError(f"a PyTorch model's inputs are {_FORMS}, not {type(given).__name__}")


def as_samples(inputs: Any) -> list[Sample]:
    if inputs is None or (isinstance(inputs, list) and not inputs):
        raise InputError(f"a PyTorch model needs inputs: {_FORMS}")
    return [_as_sample(given) for given in (inputs if isinstance(inputs, list) else [inputs])]


def tensors_in(value: Any, depth: int = 6) -> Iterator[torch.Tensor]:
    """Also those inside other objects, such as a cache."""
    if isinstance(value, torch.Tensor):
        yield from [value] if value.layout == torch.strided else []
    elif depth and not isinstance(value, torch.nn.Module | type):
        inside = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", ())
        for item in inside.values() if isinstance(inside, Mapping) else inside:
            yield from tensors_in(item, depth - 1)


def _named(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named(item, f"{name}.{key}")
    else:
        yield name, value


def outputs_of(returned: Any) -> tuple[dict[str, np.ndarray], set[str]]:
    """The tensors by name, and the classes of the objects that hold more."""
    arrays, closed = {}, set()
    for name, leaf in _named(returned, "output"):
        if isinstance(leaf, torch.Tensor):
            leaf = (torch.view_as_real(leaf) if leaf.is_complex() else leaf).detach().cpu()
            arrays[name] = (leaf.float() if leaf.is_floating_point() else leaf).numpy().copy()
        elif isinstance(leaf, np.ndarray) or next(tensors_in(leaf), None) is not None:
            closed.add(type(leaf).__name__)
    return arrays, closed
