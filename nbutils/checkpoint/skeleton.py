"""Asks transformers where each tensor would go, through a skeleton of the model that holds no weights."""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from nbutils.checkpoint.outline import EMBEDDING, HEAD, UNUSED, VECTOR, Outline
from nbutils.checkpoint.tensor_files import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

_PARTS = ("packed", "scale", "shape")
_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")


def _skeleton(config: Mapping[str, Any]) -> Any:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"config.json has the model_type {kind!r}, which transformers {transformers.__version__} "
            "lacks; a model's own code is never run, so there is no telling which tensors are linear layers"
        )
    try:
        with tempfile.TemporaryDirectory() as folder:  # from_pretrained alone decodes every special value
            Path(folder, "config.json").write_text(json.dumps(config), encoding="utf-8")
            parsed = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        named: Any = getattr(transformers, (parsed.architectures or ["unnamed"])[0], None)
        with torch.device("meta"):
            if getattr(named, "config_class", None) is type(parsed):
                return named(parsed)
            return transformers.AutoModel.from_config(parsed, trust_remote_code=False)
    except Exception as error:  # each architecture rejects a config in its own way
        raise ValueError(f"transformers cannot make a {kind} model of this config.json: {error}") from error


def _renamer(model: Any) -> Callable[[str], str | None]:
    """Follows from_pretrained. The result is None for a tensor that it reshapes, merges or splits."""
    rules, state, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    state |= {f"{key}_{part}": value for key, value in state.items() for part in _PARTS}

    def rename(key: str) -> str | None:
        renamed, converted = rename_source_key(key, renamings, converters, prefix, state)
        if renamed not in state and key in state:
            renamed, converted = rename_source_key(key, [], [], prefix, state)
        return None if converted else renamed

    return rename


def _why_not(module: Any, name: str, is_head: bool, is_shared: bool) -> str | None:
    if isinstance(module, torch.nn.Embedding):
        return EMBEDDING
    if isinstance(module, Conv1D):
        return "Conv1D: stored transposed, and compressed-tensors would load it as garbage"
    if not isinstance(module, torch.nn.Linear) or not name.endswith(".weight"):
        return "not a linear layer, which is all that compressed-tensors restores"
    if is_head:
        return HEAD
    if is_shared:
        return "tied: another layer shares this weight"
    return "router or gate: a small error can change its choice" if _ROUTER.search(name) else None


def _loads_without_weights(model: Any, modules: Sequence[Any]) -> bool:
    """Packing removes `weight`, which some architectures' initialisers read even while loading."""
    for module in modules:
        del module.weight
    for module in model.modules():
        module._is_hf_initialized = False
    try:
        with torch.device("meta"):
            model.initialize_weights()
    except AttributeError:
        return False
    return True


def ask_transformers(config: Mapping[str, Any], tensors: Sequence[Tensor]) -> Outline:
    model = _skeleton(config)
    classes = {type(module).__name__ for module in model.modules()}
    if swapped := classes.intersection(MODULES_TO_PATCH_FOR_QUANTIZATION):
        raise ValueError(
            f"in a quantized {config['model_type']} model, transformers replaces {min(swapped)} with layers "
            "that this checkpoint has no weights for, so it cannot be converted"
        )
    rename, state, prefix = _renamer(model), model.state_dict(keep_vars=True), model.base_model_prefix
    modules, body = dict(model.named_modules(remove_duplicate=False)), set(model.base_model.modules())
    heads = {module for module in modules.values() if module not in body} | {model.get_output_embeddings()}
    uses, tied = Counter(map(id, state.values())), {*sum(model.all_tied_weights_keys.items(), ())}

    names = {tensor.name: rename(tensor.name) for tensor in tensors}
    claims = Counter(names.values())
    # In a quantized model, transformers ignores the caller's dtype for any key that it has to rename.
    renamed = {
        key: name
        for key, name in names.items()
        if name and name in state and name not in names and claims[name] == 1 and rename(name) == name
    }

    linear, left_alone = {}, {}
    for tensor in tensors:
        name, stored, reason = names[tensor.name], renamed.get(tensor.name, tensor.name), None
        if len(tensor.shape) < 2:
            reason = VECTOR
        elif name is None:
            reason = "transformers merges, splits or reshapes it while loading, as it does with experts"
        elif name not in state or state[name].shape != tensor.shape:
            reason = UNUSED
        else:
            owner = name.rpartition(".")[0]
            module = modules[owner]
            reason = _why_not(module, name, module in heads, name in tied or uses[id(state[name])] > 1)
            if not reason and any(rename(f"{stored}_{part}") != f"{name}_{part}" for part in _PARTS):
                reason = "transformers renames it by a rule that would miss its scale"
            if not reason:
                linear[tensor.name] = owner
        if reason:
            left_alone[tensor.name] = reason

    chosen = set(linear.values())
    others = [name for name, m in modules.items() if isinstance(m, torch.nn.Linear) and name not in chosen]
    return Outline(
        prefix,
        {key: name.removeprefix(f"{prefix}.") for key, name in linear.items()},
        left_alone,
        [name.removeprefix(f"{prefix}.") for name in others],
        _loads_without_weights(model, [modules[name] for name in chosen]),
        renamed,
    )
