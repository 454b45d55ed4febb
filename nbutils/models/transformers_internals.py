"""Every private transformers name that nbutils uses, so that a new release is checked in one file."""

from typing import Any

import transformers
from transformers import conversion_mapping, core_model_loading
from transformers.models.auto.auto_factory import _get_model_class
from transformers.quantizers import base

conversion_rules = conversion_mapping.get_model_conversion_mapping
WeightConverter = core_model_loading.WeightConverter
WeightRenaming = core_model_loading.WeightRenaming
rename_source_key = core_model_loading.rename_source_key
MODULES_PATCHED_FOR_QUANTIZATION = base.MODULES_TO_PATCH_FOR_QUANTIZATION
# The releases before this method ignore the caller's dtype for any key that they have to rename.
NEEDS_OWN_NAMES = not hasattr(base.HfQuantizer, "get_new_dtype")
# The releases that have this one dequantize by rules, and treat every key that a rule matches as quantized.
DEQUANTIZES_BY_RULES = hasattr(base.HfQuantizer, "get_load_operations")


def is_model_class(value: Any) -> bool:
    """A concrete class, or an Auto class."""
    is_class = isinstance(value, type) and not issubclass(value, transformers.PreTrainedConfig)
    return is_class and bool({"config_class", "_model_mapping"} & {*dir(value)})


def resolve_auto_class(model_class: Any, config: Any) -> Any:
    """None unless `model_class` is an Auto class that has a model for this config."""
    mapping = getattr(model_class, "_model_mapping", ())
    return _get_model_class(config, mapping) if type(config) in mapping else None


def kept_in_float32(model: Any) -> list[str]:
    return sorted(getattr(model, "_keep_in_fp32_modules", None) or ())


def initialize_again(model: Any) -> None:
    for module in model.modules():
        module._is_hf_initialized = False
    model.initialize_weights()


def forget_adapter(model: Any) -> None:
    """Or `save_pretrained` would write only the adapter, or name the weights as the adapter's file does."""
    model._hf_peft_config_loaded, model._weight_conversions = False, None


def switch_to_sdpa(model: Any) -> bool:
    """Whether the model had eager attention, and now has sdpa."""
    if model.config._attn_implementation != "eager" or not model._supports_sdpa:
        return False
    model.set_attn_implementation("sdpa")
    return model.config._attn_implementation == "sdpa"


def compile_everywhere() -> Any:
    """By default, `generate` does not compile on a CPU."""
    settings = transformers.CompileConfig()
    settings._compile_all_devices = True
    return settings


def generates_with_static_cache(model: Any) -> bool:
    return getattr(model, "_can_compile_fullgraph", False) and model.can_generate()
