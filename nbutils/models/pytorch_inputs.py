"""A PyTorch model's inputs as functions that run it, and its outputs as named arrays."""

import copy
import os
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np
import torch
from nbutils.errors import InputError, InputTypeError
from nbutils.models.arguments import flatten
from nbutils.models.compare import compare_outputs
from nbutils.pytorch.tracing import is_cache
from nbutils.store.folders import read_arrays
from nbutils.store.names import as_path
from nbutils.torch_internals import pytree

Sample = Callable[[torch.nn.Module, torch.dtype], Any]
_FORMS = (
    "a dict of keyword arguments, a tuple of positional ones, a function that is given the model, "
    "or a list of those"
)


def device_of(model: torch.nn.Module) -> torch.device:
    return next((t.device for t in chain(model.parameters(), model.buffers())), torch.device("cpu"))


def copy_inputs(values: Any, model: torch.nn.Module, dtype: torch.dtype) -> Any:
    device = device_of(model)

    def own_copy(value: Any) -> Any:  # a model may write into its inputs, or fill a cache
        if not isinstance(value, torch.Tensor | np.ndarray):
            return copy.deepcopy(value)
        tensor = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
        return tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)

    return pytree.tree_map(own_copy, values)


def call_with_copies(args: Any, kwargs: Any, model: torch.nn.Module, dtype: torch.dtype) -> Any:
    return model(*copy_inputs(args, model, dtype), **copy_inputs(kwargs, model, dtype))


def _as_sample(given: Any) -> Sample:
    if isinstance(given, str | os.PathLike):
        arrays = read_arrays(as_path(given))  # numpy.savez calls those without a name arr_0, arr_1, ...
        given = tuple(arrays.values()) if all(name.startswith("arr_") for name in arrays) else arrays
    if isinstance(given, Mapping):
        return partial(call_with_copies, (), dict(given))
    if isinstance(given, tuple | torch.Tensor | np.ndarray):
        return partial(call_with_copies, given if isinstance(given, tuple) else (given,), {})
    if callable(given):
        return lambda model, _: given(model)
    raise InputTypeError(f"a PyTorch model's inputs are {_FORMS}, not {type(given).__name__}")


def as_samples(inputs: Any) -> list[Sample]:
    if inputs is None or (isinstance(inputs, list) and not inputs):
        raise InputError(f"a PyTorch model needs inputs: {_FORMS}")
    return [_as_sample(given) for given in (inputs if isinstance(inputs, list) else [inputs])]


def _is_list_of_numbers(value: Any) -> bool:
    """Such as `tolist` gives. A short tuple more likely holds unrelated numbers."""
    if not ((type(value) is list and value) or (type(value) is tuple and len(value) > 4)):
        return False
    if all(isinstance(item, Number) for item in value):
        return True
    return all(map(_is_list_of_numbers, value)) and len({np.shape(item) for item in value}) == 1


def outputs_of(returned: Any, *, share_memory: bool = False) -> tuple[dict[str, np.ndarray], set[str]]:
    """Tensors, arrays, numbers and text by name, and the classes of the objects that cannot be compared."""
    arrays, opaque = {}, set()
    as_array = np.asarray if share_memory else np.array
    for path, leaf in flatten(returned, "output", _is_list_of_numbers):
        name = path.replace("[", ".").replace("]", "")
        if isinstance(leaf, torch.Tensor):
            leaf = (leaf.float() if leaf.is_floating_point() else leaf).to_dense().numpy(force=True)
        is_array = isinstance(leaf, Number | str | list | tuple) or hasattr(leaf, "__array_interface__")
        if is_array and (array := as_array(leaf)).dtype.kind in "fiubcU":
            arrays[name] = np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
        # A cache's values have already reached the other outputs.
        elif not (leaf is None or is_cache(leaf) or isinstance(leaf, torch.dtype | torch.device)):
            opaque.add(type(leaf).__name__)
    return arrays, opaque


def output_errors(actual: Any, expected: Any) -> dict[str, float]:
    """The relative error of each tensor that a module returned. NaN or another shape gives infinity."""
    ours, theirs = outputs_of(actual)[0], outputs_of(expected)[0]
    if not any(array.size and array.dtype.kind != "U" for array in theirs.values()):
        raise InputError(f"this {type(expected).__name__} has no tensor to compare; return tensors instead")
    return compare_outputs([ours], [theirs])
