"""`load_quantized`: transformers loads the model as usual, from weights that stay integers."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from nbutils.checkpoint.format import scheme_of, without_quantization
from nbutils.checkpoint.plan import FLOATS, find_layers
from nbutils.checkpoint.skeleton import build, configs, parse_config
from nbutils.checkpoint.source import Source, open_source
from nbutils.checkpoint.stored import DTYPES, state_dict
from nbutils.checkpoint.weight import QuantizedLinear, QuantizedWeight
from nbutils.errors import ExecutionError, InputError, InputTypeError, last_line
from nbutils.pytorch.devices import torch_device
from nbutils.store.folders import read_json
from transformers.models.auto.auto_factory import _get_model_class


def _choose(source: Source, config: Any, model_class: Any) -> tuple[Any, Any]:
    """A concrete class and its config, which for a tower is a part of the whole model's."""
    if model_class is None:
        return type(build(config)), config
    is_auto = type(config) in getattr(model_class, "_model_mapping", ())
    if is_auto:
        model_class = _get_model_class(config, model_class._model_mapping)
    for _, part in configs(config):
        if type(part) is getattr(model_class, "config_class", None):
            return model_class, part
    if is_auto:
        return model_class, config
    raise InputError(
        f"{model_class.__name__} cannot load {source.name}, which is a {config.model_type} model; "
        "leave model_class out to get the class that it was saved from"
    )


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers prints a table of the keys that `_check_keys` speaks of in a line."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


def _check_keys(source: Source, model: Any, info: Mapping[str, Any]) -> None:
    """Only a head that the checkpoint was not saved with may be new."""
    kind = type(model).__name__
    for key, stored, needed in sorted(info["mismatched_keys"]):
        raise InputError(f"{key} is {list(stored)} in {source.name}, but {kind} needs {list(needed)}")
    missing = sorted(info["missing_keys"])
    body = set(model.base_model.modules())
    if model.base_model is model:
        body -= {child for child in model.children() if isinstance(child, torch.nn.Linear)}
    is_saved_class = kind in (source.config.get("architectures") or ())
    for key in missing:
        if is_saved_class or (model.get_submodule(key.rpartition(".")[0]) in body and "pooler." not in key):
            remedy = "convert the original again" if is_saved_class else "leave model_class out"
            raise InputError(
                f"{source.name} has no {key}, which {kind} needs ({len(missing)} in all); {remedy}"
            )
    if missing:
        warnings.warn(f"{source.name} has no {', '.join(missing)}, so these are random", stacklevel=4)


def _refuse_saving(*_arguments: Any, **_options: Any) -> NoReturn:
    raise ExecutionError("a model from load_quantized cannot be saved; copy the folder that it came from")


def _finish(model: Any, source: Source) -> None:
    for module in model.modules():
        if isinstance(weight := module._parameters.get("weight"), QuantizedWeight):
            weight.requires_grad_(False)
            if type(module) is torch.nn.Linear:
                module.__class__ = QuantizedLinear
        holds_integers = (isinstance(weight, QuantizedWeight) for weight in module.parameters())
        if isinstance(module, transformers.PreTrainedModel) and any(holds_integers):
            vars(module)["save_pretrained"] = _refuse_saving
    model.name_or_path = model.config.name_or_path = str(source.folder)
    if model.can_generate():
        settings = source.folder / "generation_config.json"
        model.generation_config = (
            transformers.GenerationConfig.from_dict(read_json(settings))
            if settings.exists()  # older models keep these settings in config.json
            else transformers.GenerationConfig.from_model_config(without_quantization(source.config))
        )


def load_quantized(
    source: str | Path,
    model_class: Any = None,
    *,
    device: str | torch.device = "auto",
    dtype: torch.dtype | str | None = None,
) -> Any:
    """A transformers model, from `convert_checkpoint`'s output, whose weights stay integers.

    `model_class` defaults to the class that the config names, and `dtype` to the checkpoint's own.
    """
    place, named = torch_device(device), str(dtype).removeprefix("torch.")
    if dtype is not None and named not in ("auto", *FLOATS.values()):
        raise InputError(f"dtype must be torch.float32, float16, bfloat16 or None, not {dtype!r}")
    is_class = isinstance(model_class, type) and not issubclass(model_class, transformers.PreTrainedConfig)
    if model_class is not None and not (
        is_class and {"config_class", "_model_mapping"} & {*dir(model_class)}
    ):
        given = model_class if isinstance(model_class, str | type) else type(model_class).__name__ + "(...)"
        raise InputTypeError(f"model_class must be a class such as transformers.AutoModel, not {given!r}")

    found = open_source(source, check=lambda name, config, _tensors: scheme_of(name, config))
    scheme, plain = scheme_of(found.name, found.config), without_quantization(found.config)
    state = state_dict(found, scheme)
    if not scheme and find_layers(plain, found.tensors).linear:  # with no such layer, converting only copies
        raise InputError(f"{found.name} is not quantized; convert it first, with nbutils.convert_checkpoint")
    config = parse_config(plain)
    own = config.dtype or next((DTYPES[t.dtype] for t in found.tensors if t.dtype in FLOATS), torch.float32)
    model_class, config = _choose(found, config, model_class)
    contents = {"config": config, "state_dict": state, "dtype": getattr(torch, named, own)}
    reporting = {"ignore_mismatched_sizes": True, "output_loading_info": True}
    try:
        with _quietly(), torch.inference_mode(False):
            model, info = model_class.from_pretrained(None, **contents, **reporting)
    except RuntimeError as error:  # such as experts that cannot be stacked
        raise ExecutionError(f"transformers cannot load {found.name}: {last_line(error)}") from error
    _check_keys(found, model, info)
    _finish(model, found)
    return model.to(place)
