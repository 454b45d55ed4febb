"""`load_quantized`: transformers loads the model as usual, from weights that stay integers."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from nbutils.checkpoint.format import schemes_of, without_quantization
from nbutils.checkpoint.keys import check_keys
from nbutils.checkpoint.lazy_tensors import LazyTensor
from nbutils.checkpoint.plan import find_layers
from nbutils.checkpoint.skeleton import build, configs, parse_config
from nbutils.checkpoint.source import Checkpoint, StoredLayer, read_checkpoint, read_stored_tensors
from nbutils.checkpoint.weight import QuantizedLinear, QuantizedWeight
from nbutils.errors import ExecutionError, InputError, InputTypeError, last_line
from nbutils.models.folder import ModelFolder, open_model
from nbutils.models.kinds import TRANSFORMERS, Kind
from nbutils.models.pytorch_model import load_adapter
from nbutils.models.save import files_to_copy
from nbutils.models.transformers_internals import is_model_class, resolve_auto_class
from nbutils.pytorch.devices import torch_device
from nbutils.store.folders import read_json
from nbutils.store.tensor_files import FLOATS


def _choose(source: ModelFolder, config: Any, model_class: Any) -> tuple[Any, Any]:
    """A concrete class and its config, which for a tower is a part of the whole model's."""
    if model_class is None:
        return type(build(config)), config
    from_auto = resolve_auto_class(model_class, config)
    model_class = from_auto or model_class
    for _, part in configs(config):
        if type(part) is getattr(model_class, "config_class", None):
            return model_class, part
    if from_auto:
        return model_class, config
    raise InputError(
        f"{model_class.__name__} cannot load {source.name}, which is a {config.model_type} model; "
        "leave model_class out to get the class that it was saved from"
    )


def _refuse_saving(*_arguments: Any, **_options: Any) -> NoReturn:
    raise ExecutionError("a model from load_quantized cannot be saved; copy the folder that it came from")


def _finish(model: Any, source: ModelFolder) -> None:
    for module in model.modules():
        if isinstance(weight := getattr(module, "weight", None), QuantizedWeight):
            weight.requires_grad_(False)
            if type(module) is torch.nn.Linear:
                module.__class__ = QuantizedLinear
        holds_integers = (isinstance(weight, QuantizedWeight) for weight in module.parameters())
        if isinstance(module, transformers.PreTrainedModel) and any(holds_integers):
            vars(module)["save_pretrained"] = _refuse_saving
    model.name_or_path = model.config.name_or_path = str(source.path)
    if model.can_generate():
        settings = source.path / "generation_config.json"
        model.generation_config = (
            transformers.GenerationConfig.from_dict(read_json(settings))
            if settings.exists()  # older models keep these settings in config.json
            else transformers.GenerationConfig.from_model_config(without_quantization(source.config))
        )


def _from_pretrained(model_class: Any, folder: ModelFolder, state: Mapping[str, Any], **options: Any) -> Any:
    """Some classes extend `from_pretrained` to read other files, and so need the folder. The base class
    refuses a folder together with a state dict, so a class between the two takes the folder away again.
    """

    class FromStateDict(transformers.PreTrainedModel):
        @classmethod
        def from_pretrained(cls, *_arguments: Any, **_options: Any) -> Any:
            reporting = {"ignore_mismatched_sizes": True, "output_loading_info": True}
            load = transformers.PreTrainedModel.from_pretrained.__func__
            try:
                model, info = load(model_class, None, state_dict=dict(state), **options, **reporting)
            except RuntimeError as error:  # such as experts that cannot be stacked
                raise ExecutionError(f"transformers cannot load {folder.name}: {last_line(error)}") from error
            quantized = [key for key, lazy in state.items() if isinstance(lazy.stored, StoredLayer)]
            check_keys(folder, model, info, quantized)
            _finish(model, folder)
            return model

    combined: Any = type(model_class.__name__, (model_class, FromStateDict), {})
    return combined.from_pretrained(str(folder.path))


def load_lazy_tensors(
    folder: ModelFolder, state: Mapping[str, LazyTensor], model_class: Any, config: Any, dtype: torch.dtype
) -> Any:
    if folder.listing:  # downloads the other files, since the class may read any of them
        files_to_copy(folder, ())
    has_adapter = folder.has_adapter()
    model_class, config = _choose(folder, config, model_class)
    with ExitStack() as undo, torch.inference_mode(False):
        undo.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity_error()  # hides its table of keys; `check_keys` reports them
        model = _from_pretrained(model_class, folder, state, config=config, dtype=dtype)
        if has_adapter:
            load_adapter(model, folder)
    return model


def open_quantized(source: str | Path, tool: str) -> Checkpoint:
    folder = open_model(source, tool, (Kind.QUANTIZED, *TRANSFORMERS))
    is_quantized, checkpoint = schemes_of(folder.name, folder.config), read_checkpoint(folder)
    if not is_quantized:
        read_stored_tensors(checkpoint)  # refuses integers that config.json does not describe
        if find_layers(folder.config, checkpoint.tensors).linear:  # without any, converting only copies
            raise InputError(
                f"{folder.name} is not quantized; convert it first, with nbutils.convert_checkpoint"
            )
    return checkpoint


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
    if model_class is not None and not is_model_class(model_class):
        given = model_class if isinstance(model_class, str | type) else type(model_class).__name__ + "(...)"
        raise InputTypeError(f"model_class must be a class such as transformers.AutoModel, not {given!r}")

    checkpoint = open_quantized(source, "load_quantized")
    state = {name: LazyTensor(stored) for name, stored in read_stored_tensors(checkpoint).items()}
    config = parse_config(without_quantization(checkpoint.folder.config))
    stored_dtype = next((FLOATS[t.dtype] for t in checkpoint.tensors if t.dtype in FLOATS), "float32")
    model_dtype = getattr(torch, named, config.dtype or getattr(torch, stored_dtype))
    return load_lazy_tensors(checkpoint.folder, state, model_class, config, model_dtype).to(place)
