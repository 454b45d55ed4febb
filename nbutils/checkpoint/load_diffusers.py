"""Builds a diffusers model from stored tensors, or a pipeline from such models."""

import re
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import diffusers
import torch
from nbutils.checkpoint.format import without_quantization
from nbutils.checkpoint.lazy_tensors import LazyTensor
from nbutils.checkpoint.source import StoredLayer
from nbutils.errors import InputError, last_line
from nbutils.models.folder import ModelFolder
from nbutils.report import listed
from nbutils.store.folders import read_json
from packaging.version import Version
from torch.nn.modules.module import register_module_parameter_registration_hook

_DTYPE = "dtype" if Version(diffusers.__version__) >= Version("0.41") else "torch_dtype"


def _class_of(folder: ModelFolder, config: Mapping[str, Any], base: type) -> Any:
    found: Any = getattr(diffusers, name := str(config.get("_class_name")), None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(
            f"{folder.name} needs {name}, which diffusers lacks; a model's own code is never run"
        )
    return found


def _empty_model(folder: ModelFolder, dtype: torch.dtype) -> Any:
    """Only the parameters go to the meta device, since buffers such as positions are not stored."""

    def to_meta(_module: Any, _name: str, weight: Any) -> Any:
        return None if weight is None or weight.is_meta else type(weight)(weight.to("meta"), False)

    model_class = _class_of(folder, folder.config, diffusers.ModelMixin)
    with ExitStack() as undo, register_module_parameter_registration_hook(to_meta):
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
        try:
            return model_class.from_config(without_quantization(folder.config))
        except Exception as error:  # each architecture rejects a config in its own way
            raise InputError(f"diffusers cannot make a model of {folder.name}: {last_line(error)}") from error


def load_model(folder: ModelFolder, tensors: Mapping[str, LazyTensor], dtype: torch.dtype) -> Any:
    model, state = _empty_model(folder, dtype), dict[str, Any](tensors)
    model._fix_state_dict_keys_on_load(state)  # the attention of the first diffusers models has other names
    kind, needed, in_float32 = type(model).__name__, model.state_dict(), model._keep_in_fp32_modules or ()
    if missing := sorted(needed.keys() - state.keys()):
        raise InputError(f"{folder.name} has no {missing[0]}, which {kind} needs ({len(missing)} in all)")
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    extra = [key for key in state if key not in needed and not any(re.search(one, key) for one in ignored)]
    if lost := [key for key in extra if isinstance(state[key].stored, StoredLayer)]:
        raise InputError(f"{folder.name} has {lost[0]}, which the {kind} of its config.json lacks")
    if extra:
        warnings.warn(f"{kind} does not use {listed(extra)} of {folder.name}", stacklevel=2)
    for key, like in needed.items():
        lazy, shape = state[key], tuple(like.shape)
        if isinstance(lazy.stored, StoredLayer) and lazy.stored.sizes == (len(like), like[0].numel()):
            lazy = replace(lazy, stored=replace(lazy.stored, sizes=shape))
        if lazy.stored.shape != shape:
            raise InputError(
                f"{key} is {list(lazy.stored.shape)} in {folder.name}, but {kind} needs {list(shape)}"
            )
        wanted = torch.float32 if {*in_float32} & {*key.split(".")} else dtype
        needed[key] = lazy.to(dtype=wanted if like.is_floating_point() else None)
    model.load_state_dict(needed, assign=True)
    model.register_to_config(_name_or_path=str(folder.path))
    return model.eval()


def load_pipeline(folder: ModelFolder, parts: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """diffusers loads the other parts."""
    pipeline_class = _class_of(
        folder, read_json(folder.path / "model_index.json"), diffusers.DiffusionPipeline
    )
    variants = (folder.weights_of_part(name)[0] for name in folder.part_names if name not in parts)
    options = {"variant": next(filter(None, variants), None), "use_safetensors": True, _DTYPE: dtype}
    try:
        return pipeline_class.from_pretrained(folder.path, **parts, **options, trust_remote_code=False)
    except Exception as error:  # a damaged file raises whatever its parser does
        raise InputError(f"diffusers cannot load {folder.name}: {last_line(error)}") from error
