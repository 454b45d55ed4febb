"""Loads a transformers or diffusers model from its folder, and writes its weights back."""

import copy
import importlib
import os
import sys
from bisect import bisect_left
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from nbutils.errors import InputError, last_line
from nbutils.models.adapters import base_model
from nbutils.models.arguments import cast_floats, describe_arguments, is_diffusers_model
from nbutils.models.files import USUAL_WEIGHTS, LeftOut
from nbutils.models.folder import ModelFolder, open_model
from nbutils.models.input_source import InputSource
from nbutils.models.kinds import TRANSFORMERS, Kind
from nbutils.models.pytorch_samples import first_sample
from nbutils.models.save import write_config
from nbutils.store.folders import read_json
from nbutils.store.names import Name
from nbutils.store.tensor_files import FLOATS, Tensor, read_header


@dataclass(frozen=True)
class LoadedModel:
    """`model(**inputs)` has been seen to run."""

    model: torch.nn.Module
    inputs: dict[str, Any]
    input_source: InputSource


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Their notices and progress bars would bury a verdict. What matters among them is raised as an error."""
    with ExitStack() as undo:
        for library in filter(None, map(sys.modules.get, ("transformers", "diffusers"))):
            logging = importlib.import_module(f"{library.__name__}.utils.logging")
            undo.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
            if logging.is_progress_bar_enabled():
                undo.callback(logging.enable_progress_bar)
                logging.disable_progress_bar()
        yield


def _stored_tensors(folder: Path, files: Iterable[str]) -> list[Tensor]:
    return [one for file in files if file.endswith(".safetensors") for one in read_header(folder / file)]


def _load_without_adapter(model_class: Any, source: ModelFolder, options: dict[str, Any]) -> Any:
    """Given the folder, transformers would load its adapter too, and report only that one's missing keys."""
    from nbutils.models.transformers_internals import resolve_auto_class
    from safetensors.torch import load_file
    from transformers import AutoConfig

    shards = [load_file(source.path / file) for file in source.weights if file.endswith(".safetensors")]
    config = AutoConfig.from_pretrained(source.path, trust_remote_code=False)
    model_class = resolve_auto_class(model_class, config) or model_class
    return model_class.from_pretrained(None, config=config, state_dict=dict(ChainMap(*shards)), **options)


def load_adapter(model: Any, source: ModelFolder) -> None:
    info = model.load_adapter(str(source.path))
    if lost := sorted({*info.missing_keys, *info.unexpected_keys}):
        raise InputError(f"the adapter in {source.name} does not fit a {type(model).__name__}: see {lost[0]}")


def load_pretrained(source: ModelFolder, dtype: torch.dtype | None = None, may_lack: tuple = ()) -> Any:
    """By default, in the dtype of its files. `may_lack` has the prefixes of weights that may be missing."""
    path, is_diffusers = source.download_for_loading(), source.kind is Kind.DIFFUSERS_MODEL
    library = "diffusers" if is_diffusers else "transformers"
    [name, *_] = source.config.get("architectures") or [source.config.get("_class_name", "AutoModel")]
    model_class: Any = getattr(importlib.import_module(library), str(name), None)
    if not (name == "AutoModel" or torch.nn.Module in getattr(model_class, "__mro__", ())):
        raise InputError(f"{library} has no model {name}, and remote code is not run: load it yourself")
    has_adapter = source.has_adapter() and not is_diffusers
    stored = {FLOATS[t.dtype] for t in _stored_tensors(path, source.weights) if t.dtype in FLOATS}
    dtype = dtype or getattr(torch, stored.pop() if len(stored) == 1 else "float32")  # which rounds none
    options: dict[str, Any] = {} if is_diffusers else {"dtype": dtype, "trust_remote_code": False}
    options |= {"use_safetensors": True, "output_loading_info": True}
    try:
        with quiet_libraries():
            if has_adapter:
                model, info = _load_without_adapter(model_class, source, options)
            else:
                model, info = model_class.from_pretrained(path, **options)
    except Exception as error:  # a damaged file raises whatever its parser does
        raise InputError(f"{name} cannot load {source.name}: {last_line(error)}") from None
    if missing := sorted(key for key in info["missing_keys"] if not key.startswith(may_lack)):
        raise InputError(f"{source.name} lacks weights of {name}, such as {missing[0]}")
    if has_adapter:
        with quiet_libraries():
            load_adapter(model, source)
    return model


def load_saved(model: Any, folder: Path) -> Any:
    """`model` as its own class loads it from `folder`, in float32. The class may be the user's."""
    if not getattr(model, "peft_config", None):
        dtype = {} if is_diffusers_model(model) else {"dtype": torch.float32}
        return type(model).from_pretrained(folder, **dtype)
    source, base = open_model(folder, "The repair", TRANSFORMERS), base_model(model)
    loaded = _load_without_adapter(type(base), source, {"dtype": torch.float32})
    if base is not model:
        return type(model).from_pretrained(loaded, folder)
    load_adapter(loaded, source)
    return loaded


def load_model(name: Name, *, dtype: torch.dtype | None = None) -> LoadedModel:
    """A transformers model from a hub id or a folder, on the CPU, with one sample of inputs for it."""
    model = load_pretrained(source := open_model(name, "load_model", TRANSFORMERS), dtype)
    sample, origin = first_sample(model, source.path)
    tensors = {key: torch.as_tensor(value) for key, value in sample.items() if key != "use_cache"}
    inputs = cast_floats(tensors, model.dtype)
    try:
        with torch.no_grad():
            model(**inputs)
    except Exception as error:  # each architecture rejects inputs in its own way
        raise InputError(
            f"{source.name} fails on the generated inputs ({last_line(error)}), so load it yourself and give "
            f"your own: {describe_arguments(model)}"
        ) from None
    return LoadedModel(model, inputs, origin)


def _changed(config: Any, changes: dict[str, Any]) -> dict[str, Any]:
    """A key such as `text_config.rms_norm_eps` is a path."""
    result = copy.deepcopy(dict(config))
    for key, value in changes.items():
        *parents, name = key.split(".")
        reduce(lambda inner, parent: inner.setdefault(parent, {}), parents, result)[name] = value
    return result


def _as_stored(current: Any, config: dict[str, Any]) -> dict[str, Any]:
    """`config` with numbers that load as `current`'s. In 5.15, each load halves EmbeddingGemma's window."""

    def loaded(key: str, value: int) -> int:
        return getattr(current.from_dict(copy.deepcopy(config) | {key: value}), key)

    again, result = vars(current.from_dict(copy.deepcopy(config))), dict(config)
    for key, value in vars(current).items():
        if type(value) is int and key in config and again.get(key, value) != value:
            result[key] = bisect_left(range(4 * value), value, key=partial(loaded, key))
    return result


def write_pretrained(model: Any, folder: Path, source: ModelFolder | None, changes: dict) -> list[LeftOut]:
    """Writes the weights, and a config with `changes`. Returns the source's tensors that the model lacks."""
    model.save_pretrained(folder)
    if source is None:
        config = read_json(folder / "config.json")
        head = model.get_output_embeddings() if config.get("tie_word_embeddings") else None
        if head is not None and head.weight is not model.get_input_embeddings().weight:
            config["tie_word_embeddings"] = False  # T5 always says true, and transformers 4 believes it
        config = config if is_diffusers_model(model) else _as_stored(model.config, config)
        write_config(folder, _changed(config, changes))
        return []
    for path in folder.iterdir():  # save_pretrained rewrites the configs, so the source's are used
        if not (USUAL_WEIGHTS.fullmatch(path.name) or path.name.startswith("adapter")):
            path.unlink()
    write_config(folder, _changed(source.config, changes))
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    written = _stored_tensors(folder, os.listdir(folder))
    kept = {key.removeprefix(prefix) for key in (*(tensor.name for tensor in written), *model.state_dict())}
    stored = [tensor.name for tensor in _stored_tensors(source.path, source.weights)]
    reason = f"tensors that {type(model).__name__} does not load under that name"
    return [LeftOut(key, reason) for key in stored if key.removeprefix(prefix) not in kept]
