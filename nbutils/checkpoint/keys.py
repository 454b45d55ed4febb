"""Checks that a checkpoint's tensors are the ones that the loaded model needs: none missing, none extra."""

import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from nbutils.checkpoint.weight import QuantizedWeight
from nbutils.errors import InputError
from nbutils.models.folder import ModelFolder
from nbutils.report import listed


def _missing_from_config(model: Any, key: str, *, layers_too: bool) -> bool:
    """Whether it is the bias of a layer that has none, or is past the end of a list of layers."""
    modules, prefix = dict(model.named_modules()), f"{model.base_model_prefix}."
    for name in (key, key.removeprefix(prefix), prefix + key):
        owner, _, part = name.rpartition(".")
        if part == "bias" and getattr(modules.get(owner), "bias", True) is None:
            return True
        for index in re.finditer(r"\.?\b\d+\.", name) if layers_too else ():
            is_list = isinstance(modules.get(name[: index.start()]), torch.nn.ModuleList)
            if is_list and name[: index.end() - 1] not in modules:
                return True
    return False


def _check_extra(source: ModelFolder, model: Any, keys: Collection[str], quantized: Collection[str]) -> None:
    kind, numbered = type(model).__name__, re.compile(r"\.\d+\.").search
    loaded = [name for name, weight in model.named_parameters() if isinstance(weight, QuantizedWeight)]
    # An original may have layers that its class never loads, and the converter leaves those as floats.
    is_complete = 0 < len([*filter(numbered, quantized)]) == len([*filter(numbered, loaded)])
    if lost := [key for key in keys if _missing_from_config(model, key, layers_too=not is_complete)]:
        raise InputError(
            f"{source.name} has {lost[0]}, which the {kind} of its config.json lacks ({len(lost)} in all); "
            "restore the config.json that it was converted with"
        )
    if keys and kind in (source.config.get("architectures") or ()):
        warnings.warn(f"{kind} does not use {listed(keys)} of {source.name}", stacklevel=2)


def check_keys(source: ModelFolder, model: Any, info: Mapping[str, Any], quantized: Collection[str]) -> None:
    """Only a head that the checkpoint was not saved with may be new."""
    kind = type(model).__name__
    for key, stored, needed in sorted(info["mismatched_keys"]):
        raise InputError(f"{key} is {list(stored)} in {source.name}, but {kind} needs {list(needed)}")
    missing = sorted(info["missing_keys"])
    count, body = len(missing), set(model.base_model.modules())
    if model.base_model is model:
        body -= {child for child in model.children() if isinstance(child, torch.nn.Linear)}
    is_saved_class = kind in (source.config.get("architectures") or ())
    for key in missing:
        if is_saved_class or (model.get_submodule(key.rpartition(".")[0]) in body and "pooler." not in key):
            remedy = "convert the original again" if is_saved_class else "leave model_class out"
            raise InputError(f"{source.name} has no {key}, which {kind} needs ({count} in all); {remedy}")
    if missing:
        warnings.warn(f"{source.name} has no {', '.join(missing)}, so these are random", stacklevel=2)
    _check_extra(source, model, sorted(info["unexpected_keys"]), quantized)
