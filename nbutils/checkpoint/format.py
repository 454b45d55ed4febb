"""Writes and reads the `quantization_config` in config.json, in compressed-tensors' format."""

import re
from collections.abc import Collection, Mapping, Sequence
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
    # An encoder-decoder must be dequantized while loading: generate() calls its encoder before forward().
    override = {"run_compressed": False} if config.get("is_encoder_decoder") else {}
    return {**config, **parts, **({KEY: settings[at] | override} if at in settings else {})}


def _weights(scheme: Scheme) -> dict[str, Any]:
    return {
        "num_bits": scheme.bits,
        "type": "int",
        "symmetric": True,
        "strategy": "group" if scheme.group_size else "channel",
        "group_size": scheme.group_size,
        "dynamic": False,
    }


def schemes_of(name: str, config: Mapping[str, Any]) -> list[Scheme]:
    """At most one for each number of bits. Refuses what we could not have written."""
    if not is_quantized_config(config):
        return []
    try:
        settings = config[KEY]
        groups = settings["config_groups"].values()
        schemes = [Scheme(group["weights"]["num_bits"], group["weights"]["group_size"]) for group in groups]
        others = [settings.get(key) for key in ("kv_cache_scheme", "sparsity_config", "transform_config")]
        others += [group.get(f"{side}_activations") for group in groups for side in ("input", "output")]
        is_ours = settings["format"] in ("pack-quantized", "int-quantized") and not any(others)
        is_ours &= 0 < len(schemes) == len({scheme.bits for scheme in schemes})
        pairs = zip(schemes, groups, strict=True)
        if is_ours and all(_weights(scheme).items() <= group["weights"].items() for scheme, group in pairs):
            return schemes
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise InputError(
        f"{name} was quantized by another tool, says its config.json; load it with transformers, or convert "
        "the original with nbutils.convert_checkpoint"
    )


def _selection(model: LayerMap, keys: Collection[str], tower: str) -> tuple[list[str], list[str]]:
    """Targets are names, not the class Linear, so that a new head is not taken for quantized.

    Each class puts the layers under a prefix of its own choice. Also returns the other layers that match.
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


def _disjoint(targets: Sequence[str], exceptions: Sequence[str]) -> list[str]:
    """`ignore` applies to every group, so a target must itself exclude the layers of the other group."""
    wanted, unwanted = ("|".join(one.removeprefix("re:") for one in part) for part in (targets, exceptions))
    return [f"re:(?!{unwanted})({wanted})" if unwanted else f"re:{wanted}"]


def _numbered(groups: Sequence[Mapping[str, Any]], start: int = 0) -> dict[str, Any]:
    return {f"group_{number}": group for number, group in enumerate(groups, start)}


def _groups_that_fail_after_saving(groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A tower's groups, which make loading fail after transformers has saved the model again.

    Up to 5.15 it saves floats, keeps each tower's description, and would then load random weights. Saving
    also sorts the keys, and only that puts the impossible group last. 5.15 uses the last group that matches
    a layer, and later releases the first.
    """
    targets = [target for group in groups for target in group["targets"]]
    weights = groups[0]["weights"] | {"num_bits": 32}
    impossible = {"targets": targets, "weights": weights, "format": "pack-quantized"}
    return _numbered(groups, len(groups)) | {"only_after_save_pretrained": impossible} | _numbered(groups)


def describe(model: LayerMap, keys: Mapping[str, Scheme]) -> dict[ConfigPath, Any]:
    """A tower that is loaded alone reads only its own part of config.json, so each part is complete."""
    stored_as, settings = "pack-quantized" if model.packable else "int-quantized", {}
    # In 5.15 the top level also serves an Auto class's text model, and a lone CLIP tower that has no prefix.
    lone = Tower("vision_model" if min(keys).startswith("vision_model.") else "text_model")
    for place, tower in {(): Tower(model.towers.get(("text_config",), lone).module), **model.towers}.items():
        (targets, ignore), groups = _selection(model, keys, tower.module), []
        # Asked to dequantize while loading, 5.27 decodes every layer by the first group. With int4 first,
        # the int8 layers would be wrong with no error.
        for scheme in sorted(set(keys.values()), key=lambda scheme: -scheme.bits):
            if len(members := [key for key in keys if keys[key] == scheme]) < len(keys):
                targets = _disjoint(*_selection(model, members, tower.module))
            groups.append({"targets": targets, "weights": _weights(scheme), "format": stored_as})
        status = _NEEDS_OUR_LOADER if keys.keys() & model.tables.keys() else "compressed"
        settings[place] = {
            "quant_method": "compressed-tensors",
            "format": stored_as,
            "quantization_status": _NEEDS_FULL_MODEL if tower.needs_original_names else status,
            "run_compressed": len(groups) > 1,  # then the weights are dequantized in the first forward()
            "config_groups": _groups_that_fail_after_saving(groups) if place else _numbered(groups),
            "ignore": ignore,
        }
    return settings
