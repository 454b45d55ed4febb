"""Finds the epsilons that a model's config sets, which a repair may change, and the modules that use them."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from nbutils.models.adapters import base_model
from nbutils.models.arguments import is_diffusers_model


@dataclass(frozen=True)
class ConfigEpsilon:
    """`key` is a path such as `text_config.rms_norm_eps`. `attributes` names each module's copy of it."""

    key: str
    value: float
    attributes: dict[str, str]


def _epsilons_in(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _epsilons_in(value, f"{prefix}{key}.")
        elif "eps" in str(key) and isinstance(value, float) and 0 < value < 0.1:
            yield prefix + key, value


def set_in_config(model: Any, key: str, value: float) -> None:
    if is_diffusers_model(model):  # diffusers' configs are frozen
        model.register_to_config(**{key: value})
    else:
        *parents, name = key.split(".")
        setattr(reduce(getattr, parents, model.config), name, value)


def _rebuilt(model: Any, values: dict[str, float]) -> torch.nn.Module:
    """The model as its class builds it from a config with these values, without weights."""
    with torch.device("meta"):
        if is_diffusers_model(model):
            return type(model).from_config({**model.config, **values})
        holder = copy.copy(model)
        holder.config = copy.deepcopy(model.config)
        for key, value in values.items():
            set_in_config(holder, key, value)
        return type(model)(holder.config)


def config_epsilons(model: torch.nn.Module) -> list[ConfigEpsilon]:
    """A module with an equal epsilon may have it from its code, so the model is rebuilt with other values."""
    base, found = base_model(model), []
    if not hasattr(base, "save_pretrained"):
        return []
    names = {module: name for name, module in model.named_modules()}
    with suppress(Exception):  # a class of the user's may need more than its config
        values = dict(
            _epsilons_in(base.config if isinstance(base.config, Mapping) else base.config.to_dict())
        )
        marked = {key: value * (1 + index / 997) for index, (key, value) in enumerate(values.items(), 1)}
        modules = list(_rebuilt(base, marked).named_modules()) if marked else []
        for key, value in values.items():
            attributes = {
                base.get_submodule(name): attribute
                for name, module in modules
                for attribute, held in vars(module).items()
                if isinstance(held, float) and held == marked[key]
            }
            if attributes and all(vars(module).get(name) == value for module, name in attributes.items()):
                found.append(ConfigEpsilon(key, value, {names[m]: name for m, name in attributes.items()}))
    return found
