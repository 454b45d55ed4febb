"""Writes and reads the `quantization_config` in config.json, in compressed-tensors' format."""

import re
from collections.abc import Collection, Mapping
from functools import reduce
from typing import Any

from nbutils.checkpoint.layers import ConfigPath, LayerMap, Tower
from nbutils.errors import InputError
from nbutils.kernels.int8.scheme import Scheme
from nbutils.models.kinds import is_quantized_config

KEY = "quantization_config"
# transformers leaves a weight that it cannot find random, with only a warning. But it refuses a status that
# it does not know, and quotes it.
_NEEDS_OUR_LOADER = "needs nbutils.load_quantized"
_NEEDS_FULL_MODEL = "load the whole model, not this part"
# What 5.15 calls the layers of ViT, Swin and towers. It leaves a layer random unless a target has that name.
_LATER_NAMES = {
    r"attention\.(attention|self)\.([qkv])\w+$": r"attention.\2_proj",
    r"attention\.output\.dense$": "attention.o_proj",
    r"intermediate\.dense$": "mlp.fc1",
    r"output\.dense$": "mlp.fc2",
    r"encoder\.layer\.": "layers.",
    r"\.(vision_model|text_model|(?<=language_model\.)model)\.": ".",
}


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key != KEY}
    return {key: without_quantization(v) if isinstance(v, dict) else v for key, v in kept.items()}


def with_quantization(
    config: Mapping[str, Any], settings: Mapping[ConfigPath, Any], at: ConfigPath = ()
) -> dict[str, Any]:
    parts = {k: with_quantization(v, settings, (*at, k)) for k, v in config.items() if isinstance(v, dict)}
    return {**config, **parts, **({KEY: settings[at]} if at in settings else {})}


def _weights(scheme: Scheme) -> dict[str, Any]:
    return {
        "num_bits": scheme.bits,
        "type": "int",
        "symmetric": True,
        "strategy": "group" if scheme.group_size else "channel",
        "group_size": scheme.group_size,
        "dynamic": False,
    }


def scheme_of(name: str, config: Mapping[str, Any]) -> Scheme | None:
    """None for a model that is not quantized. Refuses what we could not have written."""
    if not is_quantized_config(config):
        return None
    try:
        settings = config[KEY]
        (group,) = settings["config_groups"].values()
        scheme = Scheme(group["weights"]["num_bits"], group["weights"]["group_size"])
        others = [settings.get(key) for key in ("kv_cache_scheme", "sparsity_config", "transform_config")]
        others += [group.get("input_activations"), group.get("output_activations")]
        is_ours = settings["format"] in ("pack-quantized", "int-quantized") and not any(others)
        if is_ours and _weights(scheme).items() <= group["weights"].items():
            return scheme
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise InputError(
        f"{name} was quantized by another tool, says its config.json; load it with transformers, or convert "
        "the original with nbutils.convert_checkpoint"
    )


def _selection(model: LayerMap, keys: Collection[str], tower: str) -> tuple[list[str], list[str]]:
    """Targets are names, not the class Linear, so that a new head is not taken for quantized.

    Each class puts the layers under a prefix of its own choice.
    """

    def pattern(module: str, prefix: str = r"\w+") -> str:
        return rf"re:({prefix}\.)?{re.escape(module)}$"

    def modules(keys: Collection[str], *more: str) -> set[str]:
        """Also by their stored names, which are the modules' in an older transformers, and by later ones."""
        stored = (model.renamed.get(key, key).removeprefix(f"{model.prefix}.") for key in keys)
        names = {*(model.linear[k] for k in keys), *(k.removesuffix(".weight") for k in stored), *more}
        names |= {reduce(lambda old, r: re.sub(r[0], r[1], old), _LATER_NAMES.items(), n) for n in names}
        return names | {name.removeprefix(f"{tower}.") for name in names}

    def exception(module: str) -> str:
        is_wide = any(re.match(pattern(module)[3:], name) for name in chosen)
        return pattern(module, re.escape(model.prefix)) if is_wide else pattern(module)

    chosen = modules(keys)
    targets = sorted({re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", pattern(module)) for module in chosen})
    others = modules(model.linear, *model.other_linear) - chosen
    caught = [name for name in sorted(others) if any(re.match(target[3:], name) for target in targets)]
    if len(chosen) > len(keys):  # as one, because each target that matches no layer gets a warning
        targets = ["re:" + "|".join(target[3:] for target in targets)]
    return targets, [*({"lm_head"} - chosen), *map(exception, caught)]


def _groups_that_fail_after_saving(group: Mapping[str, Any]) -> dict[str, Any]:
    """A tower's groups, which make loading fail after transformers has saved the model again.

    Up to 5.15 it saves floats, keeps each tower's description, and would then load random weights. Saving
    also sorts the keys, and only that puts the impossible group last. 5.15 uses the last group that matches
    a layer, and later releases the first.
    """
    impossible = {**group, "weights": group["weights"] | {"num_bits": 32}, "format": "pack-quantized"}
    return {"group_1": group, "only_after_save_pretrained": impossible, "group_0": group}


def describe(model: LayerMap, keys: set[str], scheme: Scheme) -> dict[ConfigPath, Any]:
    """A tower that is loaded alone reads only its own part of config.json, so each part is complete."""
    stored_as, settings = "pack-quantized" if model.packable else "int-quantized", {}
    # In 5.15 the top level also serves an Auto class's text model, and a lone CLIP tower that has no prefix.
    lone = Tower("vision_model" if min(keys).startswith("vision_model.") else "text_model")
    for place, tower in {(): Tower(model.towers.get(("text_config",), lone).module), **model.towers}.items():
        targets, ignore = _selection(model, keys, tower.module)
        status = _NEEDS_OUR_LOADER if keys & model.tables.keys() else "compressed"
        group = {"targets": targets, "weights": _weights(scheme), "format": stored_as}
        settings[place] = {
            "quant_method": "compressed-tensors",
            "format": stored_as,
            "quantization_status": _NEEDS_FULL_MODEL if tower.needs_original_names else status,
            # Otherwise weights are dequantized in the first forward(), which generate() can bypass.
            "run_compressed": False,
            "config_groups": _groups_that_fail_after_saving(group) if place else {"group_0": group},
            "ignore": ignore,
        }
    return settings
