"""Saves a model that has a peft adapter as one folder, with the adapter beside the base's weights."""

from pathlib import Path
from typing import Any

from nbutils.errors import InputError
from nbutils.models.arguments import is_diffusers_model
from nbutils.models.files import ADAPTER_CONFIG
from nbutils.store.folders import read_json, write_json


def base_model(model: Any) -> Any:
    """The model inside a `PeftModel`, or else the model itself. It still has its adapter's layers."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def check_adapter(model: Any) -> None:
    if adapters := list(getattr(model, "peft_config", None) or ()):
        if is_diffusers_model(model):
            raise InputError(
                "a diffusers model's LoRA cannot be saved; call fuse_lora() and unload_lora() first"
            )
        if adapters != ["default"]:
            raise InputError(f"only one adapter, named 'default', can be saved; this model has {adapters}")


def write_adapter(model: Any, folder: Path, target: Path) -> None:
    """`folder` will be renamed to `target`. The adapter names it as its base, since it fits no other."""
    model.save_pretrained(folder)
    (folder / "README.md").unlink(missing_ok=True)  # peft's empty model card would hide the source's
    config = read_json(folder / ADAPTER_CONFIG) | {"base_model_name_or_path": str(target), "revision": None}
    write_json(folder / ADAPTER_CONFIG, config)


def remove_adapter(model: Any) -> Any:
    """Returns the base model with its own layers back. It changes `model`."""
    from nbutils.models.transformers_internals import forget_adapter
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper, ModulesToSaveWrapper

    base = base_model(model)
    for name, module in reversed(list(base.named_modules())):
        if isinstance(module, BaseTunerLayer):
            base.set_submodule(name, module.get_base_layer())
        elif isinstance(module, ModulesToSaveWrapper):  # transformers takes these from the base's file
            base.set_submodule(name, module.modules_to_save["default"])
        elif isinstance(module, AuxiliaryTrainingWrapper):
            base.set_submodule(name, module.original_module)
    forget_adapter(base)
    return base
