"""Helps to call a PyTorch model: explains wrong arguments, and casts or flattens nested values."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import torch
from nbutils.errors import InputError, InputTypeError
from nbutils.torch_internals import pytree


def check_has_weights(model: torch.nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor):
            raise InputError(f"{name} has no shape yet, because the model is lazy; run it once first")
        if tensor.is_meta:
            raise InputError(f"{name} is on the meta device; load all of the weights, with no offloading")


def _signature(model: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(getattr(model, "forward", model))
    except ValueError:  # a traced module has none
        return None


def argument_names(model: Any) -> list[str]:
    parameters = getattr(_signature(model), "parameters", {}).values()
    return [one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]


def describe_arguments(model: Any) -> str:
    name = getattr(model, "__name__", type(model).__name__)
    return f"{name} takes {', '.join(argument_names(model)) or 'no named arguments'}"


def call_with_keywords(model: Any, keywords: Mapping[str, Any]) -> Any:
    """Calls the model. If a keyword is unknown or missing, the error lists the valid ones."""
    try:
        return model(**keywords)
    except (TypeError, ValueError, AttributeError) as error:
        unknown = [name for name in keywords if name not in argument_names(model)]
        try:
            if signature := _signature(model):
                signature.bind(**keywords)
        except TypeError as mismatch:
            raise InputTypeError(f"the inputs do not fit: {mismatch}; {describe_arguments(model)}") from None
        if unknown and len(unknown) == len(keywords) and argument_names(model):  # they all went to **kwargs
            raise InputTypeError(
                f"the inputs ({', '.join(unknown)}) do not fit; {describe_arguments(model)}"
            ) from error
        raise


def is_diffusers_model(model: Any) -> bool:
    return hasattr(model, "register_to_config")


def cast_floats(values: Any, dtype: torch.dtype) -> Any:
    """Casts the floating-point tensors in a nest of tuples, lists and dicts."""
    return pytree.tree_map_only(torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, values)


def flatten(
    value: Any, name: str = "", is_leaf: Callable[[Any], bool] = lambda _: False
) -> Iterator[tuple[str, Any]]:
    """The leaves of nested containers, with names such as `output.hidden_states[0]`."""
    # torch has no names for the items of other containers, such as diffusers' outputs.
    pairs, _ = pytree.tree_flatten_with_path(
        value, lambda x: type(x) not in (dict, list, tuple) or is_leaf(x)
    )
    for keys, leaf in pairs:
        path = name + "".join(f".{key.key}" if hasattr(key, "key") else str(key) for key in keys)
        if isinstance(leaf, Mapping | list | tuple) and not is_leaf(leaf):
            yield from flatten(dict(leaf) if isinstance(leaf, Mapping) else list(leaf), path, is_leaf)
        elif is_dataclass(leaf) and hasattr(leaf, "__dict__") and not isinstance(leaf, type):
            yield from flatten(vars(leaf), path, is_leaf)
        else:
            yield path.removeprefix("."), leaf
