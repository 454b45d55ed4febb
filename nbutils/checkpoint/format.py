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
# 5.5 leaves quantized experts random. It refuses a sparsity format that it does not know, and quotes it.
# Later releases ignore this key, and so do vLLM and SGLang while it has no targets.
_NOT_FOR_5_5 = {"format": "needs transformers 5.15 or nbutils.load_quantized"}
# What 5.15 calls the layers of ViT, Swin and towers. It leaves a layer random unless a target has that name.
_LATER_NAMES = {
    r"attention\.(attention|self)\.([qkv])\w+$": r"attention.\2_proj",
    r"attention\.output\.dense$": "attention.o_proj",
    r"intermediate\.dense$": "mlp.fc1",
    r"output\.dense$": "mlp.fc2",
    r"encoder\.layer\.": "layers.",
    r"\.(vision_model|text_model|(?<=language_model\.)model)\.": ".",
}


def loads_without_nbutils(settings: Mapping[str, Any]) -> bool:
    return settings["quantization_status"] != _NEEDS_OUR_LOADER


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
        others = [other for other in others if other != _NOT_FOR_5_5]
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


def fused_name(module: str) -> str:
    """vLLM and SGLang run these neighbours as one layer, and may ask for it by this name."""
    name = re.sub(r"\.([qkv]_proj|qkv|query|key|value)$", ".qkv_proj", module)
    return re.sub(r"\.(gate|up)_proj$", ".gate_up_proj", name)


def _names(model: LayerMap, keys: Collection[str], tower: str, more: Collection[str] = ()) -> set[str]:
    """Every name under which a loader may look for these layers. A star stands for all experts.

    The stored names are the modules' in an older transformers, and in vLLM and SGLang.
    """
    stored = [model.matrices[k][0].name if k in model.matrices else model.renamed.get(k, k) for k in keys]
    names = {*(name.removeprefix(f"{model.prefix}.").removesuffix(".weight") for name in stored), *more}
    if any(model.linear[key].endswith("*") for key in keys):
        names = {re.sub(r"experts\.0\.\w+$", "experts.*", name) for name in names}
    names |= {model.linear[key] for key in keys}
    names |= {reduce(lambda old, r: re.sub(r[0], r[1], old), _LATER_NAMES.items(), n) for n in names}
    names |= {name.replace("language_model.layers.", "language_model.model.layers.") for name in names}
    names |= set(map(fused_name, names))
    return names | {name.removeprefix(f"{tower}.") for name in names}


def _target(names: Collection[str], others: Collection[str], prefix: str) -> str:
    """Matches `names`, in any block, and none of `others`. Each class has a prefix of its own choice.

    It names the layers, not the class Linear, so that a new head is not taken for quantized. It is one
    pattern, because each target that matches no layer gets a warning.
    """

    def pattern(module: str, prefix: str = r"\w+") -> str:
        return rf"({prefix}\.)?{re.escape(module)}$".replace(r"\*", r"\d+\.\w+")

    def matches(regex: str, module: str) -> bool:
        return bool(re.match(regex, module.replace("*", "0.gate_proj")))

    def exception(module: str) -> str:
        is_wide = any(matches(pattern(module), name) for name in names if name.endswith(module))
        return pattern(module, re.escape(prefix)) if is_wide else pattern(module)

    wanted = "|".join(sorted({re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", pattern(name)) for name in names}))
    unwanted = "|".join(exception(name) for name in sorted(others) if matches(wanted, name))
    return f"re:(?!{unwanted})({wanted})" if unwanted else f"re:{wanted}"


def _needs_our_loader(
    model: LayerMap, keys: Mapping[str, Scheme], groups: Sequence[Mapping[str, Any]]
) -> bool:
    """transformers decodes all experts by the first group that mentions any."""
    first = next((group["weights"] for group in groups if "experts" in group["targets"][0]), None)
    is_misread = any(_weights(keys[key]) != first for key in keys if model.linear[key].endswith("*"))
    return is_misread or bool(keys.keys() & {*model.tables, *model.need_our_loader})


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
        chosen, groups = _names(model, keys, tower.module), []
        every = _names(model, model.linear, tower.module, model.other_linear)
        # Asked to dequantize while loading, 5.27 decodes every layer by the first group. With int4 first,
        # the int8 layers would be wrong with no error.
        for scheme in sorted(set(keys.values()), key=lambda scheme: -scheme.bits):
            names = _names(model, [key for key in keys if keys[key] == scheme], tower.module)
            targets = [_target(names, every - names, model.prefix)]
            groups.append({"targets": targets, "weights": _weights(scheme), "format": stored_as})
        # SGLang refuses a layer that is neither a target nor ignored.
        floats = every - chosen - {"lm_head"}
        ignore = [*({"lm_head"} - chosen), *([_target(floats, chosen, model.prefix)] if floats else [])]
        status = _NEEDS_OUR_LOADER if _needs_our_loader(model, keys, groups) else "compressed"
        settings[place] = {
            "quant_method": "compressed-tensors",
            "format": stored_as,
            "quantization_status": _NEEDS_FULL_MODEL if tower.needs_original_names else status,
            "run_compressed": len(groups) > 1,  # then the weights are dequantized in the first forward()
            "config_groups": _groups_that_fail_after_saving(groups) if place else _numbered(groups),
            "ignore": ignore,
            **({"sparsity_config": _NOT_FOR_5_5} if any(name.endswith("*") for name in chosen) else {}),
        }
    return settings
