"""Has transformers load a model as usual, from tensors that are read only when it asks for them."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from nbutils.checkpoint.format import without_quantization
from nbutils.checkpoint.keys import check_keys
from nbutils.checkpoint.lazy_tensors import LazyTensor
from nbutils.checkpoint.loading_rules import to_model_layout
from nbutils.checkpoint.skeleton import build, configs, parse_config
from nbutils.checkpoint.source import StoredLayer
from nbutils.errors import ExecutionError, InputError, last_line
from nbutils.models.folder import ModelFolder
from nbutils.models.pytorch_model import load_adapter
from nbutils.models.save import files_to_copy
from nbutils.models.transformers_internals import resolve_auto_class
from nbutils.store.folders import read_json


def _choose(source: ModelFolder, config: Any, model_class: Any) -> tuple[Any, Any]:
    """A concrete class and its config, which for a tower is a part of the whole model's."""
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


def _finish(model: Any, source: ModelFolder) -> None:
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


def load_model(
    folder: ModelFolder,
    stored: Mapping[str, Any],
    lazy: type[LazyTensor],
    model_class: Any,
    dtype: torch.dtype,
) -> Any:
    if folder.listing:  # downloads the other files, since the class may read any of them
        files_to_copy(folder, ())
    has_adapter = folder.has_adapter()
    skeleton = build(config := parse_config(without_quantization(folder.config)))
    state = {name: lazy(one) for name, one in to_model_layout(stored, skeleton).items()}
    model_class, config = _choose(folder, config, model_class) if model_class else (type(skeleton), config)
    with ExitStack() as undo:
        undo.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity_error()  # hides its table of keys; `check_keys` reports them
        model = _from_pretrained(model_class, folder, state, config=config, dtype=dtype)
        if has_adapter:
            load_adapter(model, folder)
    return model
