"""Predicts how from_pretrained renames, merges and splits the keys of a quantized checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import transformers
from nbutils.checkpoint import experts
from nbutils.checkpoint.layers import natural_order
from nbutils.checkpoint.source import StoredLayer
from nbutils.errors import InputError
from nbutils.models import transformers_internals as internals
from nbutils.store.tensor_files import Tensor, concatenate
from transformers.pytorch_utils import Conv1D

PARTS = ("packed", "scale", "shape")
# The rules that only concatenate tensors.
_STACKING = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)], [("Concatenate", 0)])


class LoadingRules:
    def __init__(self, model: Any) -> None:
        self._model, self._state, rules = model, model.state_dict(), internals.conversion_rules(model)
        self._renamings = [rule for rule in rules if isinstance(rule, internals.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, internals.WeightConverter)]
        self._state |= {f"{key}_{part}": value for key, value in self._state.items() for part in PARTS}

    def _route(self, key: str) -> tuple[str, str | None]:
        """The model's name for it, and the pattern of the rule that reshapes it, if one does."""
        prefix = self._model.base_model_prefix
        route = internals.rename_source_key(key, self._renamings, self._converters, prefix, self._state)
        is_unknown = route[0] not in self._state and key in self._state
        return internals.rename_source_key(key, [], [], prefix, self._state) if is_unknown else route

    def rename(self, key: str) -> str | None:
        name, pattern = self._route(key)
        return None if pattern else name

    def may_store_as(self, key: str, name: str) -> bool:
        """Only under a name that transformers 5.5 knows too, as it would leave other weights random."""
        if "block_sparse_moe" in key:  # vLLM and SGLang know only this name
            return False
        known = key.replace(".gamma", ".weight").replace(".beta", ".bias")
        return internals.NEEDS_OWN_NAMES and (name == known or transformers.__version__.startswith("5.5."))

    def destination(self, key: str) -> str:
        return self._route(key)[0]

    def finds(self, key: str) -> bool:
        return self.destination(key) in self._state

    def stack(self, tensors: Sequence[Tensor]) -> dict[str, tuple[Tensor, list[Tensor]]]:
        """Experts as the model holds them, so that no rule matches them. Each comes with its parts."""
        groups: dict[str, dict[str, list[Tensor]]] = {}
        for tensor in sorted(tensors, key=lambda tensor: natural_order(tensor.name)):
            name, pattern = self._route(tensor.name)
            if pattern and name in self._state and self.rename(name) == name:
                groups.setdefault(name, {}).setdefault(pattern, []).append(tensor)
        stacks = {}
        for name, group in groups.items():
            rule = next(rule for rule in self._converters if group.keys() <= {*rule.source_patterns})
            if [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations] in _STACKING:
                rows = zip(*(group.get(pattern, []) for pattern in rule.source_patterns), strict=False)
                members = [tensor for row in rows for tensor in row]
                stacks[name] = concatenate(name, members, tuple(self._state[name].shape)), members
        return stacks

    def stack_key(self, name: str) -> str | None:
        """The key under which the model takes the stack that `experts.stacks` calls `name`."""
        keys = name, *(name.replace(new, old) for old, new in experts.OLD_NAMES.items())
        return next((key for key in keys if self.finds(key) and self.is_transposed(key) is not None), None)

    def is_transposed(self, key: str) -> bool | None:
        """Whether a Conv1D or a stack of experts has its inputs before its outputs. None for others."""
        name = self.destination(key)
        module = self._model.get_submodule(name.rpartition(".")[0]) if name in self._state else None
        if isinstance(module, Conv1D):
            return True
        if module is None or self._state[name].ndim != 3:
            return None
        return (
            False if type(module).__name__.endswith("ParallelExperts") else vars(module).get("is_transposed")
        )

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._state[self.destination(key)].shape)

    def obstacle(self, unstacked: Sequence[Tensor]) -> str | None:
        """Why this release could not load the model once it is quantized."""
        for kind in {type(module).__name__ for module in self._model.modules()}:
            patch = internals.MODULES_PATCHED_FOR_QUANTIZATION.get(kind)
            if patch and "compressed-tensors" in patch["quantization_methods"]:
                return f"replaces {kind} with layers that this checkpoint has no weights for"
        keys = [self._route(tensor.name)[1] or "" for tensor in unstacked]
        if lost := [key for key in keys if "experts" in key and key.endswith(".weight")]:
            return f"needs a tensor for each expert ({lost[0]}), which 5.15 and later fail to load"
        keys += [rule.source_patterns[0] for rule in self._converters if rule.target_patterns[1:]]
        keys += [name for name, _ in self._model.named_buffers() if name in self._state]
        lost = [key for key in keys if key.endswith(".weight")]
        if lost and internals.DEQUANTIZES_BY_RULES:
            return f"fails to load {lost[0]}; try transformers 5.15"
        return None


def _stacked(
    name: str, layers: Sequence[StoredLayer], shape: tuple[int, ...], transposed: bool
) -> StoredLayer:
    first, rows = layers[0], sum(layer.sizes[0] for layer in layers)
    sizes = (shape[0], shape[2], shape[1]) if transposed else shape
    is_alike = all((layer.sizes, layer.scheme) == (first.sizes, first.scheme) for layer in layers)
    if not is_alike or (rows, first.inputs) != (sizes[0] * sizes[1], sizes[2]):
        raise InputError(f"the experts of {name} do not fill {list(shape)}; convert the original again")
    values = concatenate(name, [layer.values for layer in layers], (rows, first.values.shape[1]))
    scale = concatenate(name, [layer.scale for layer in layers], (rows, first.scale.shape[1]))
    return replace(first, values=values, scale=scale, sizes=sizes)


def to_model_layout(stored: Mapping[str, StoredLayer | Tensor], model: Any) -> dict[str, Any]:
    """Stacks the experts, which transformers would do in memory and as floats, and transposes Conv1D."""
    rules, result = LoadingRules(model), dict[str, Any](stored)
    for name, (whole, parts) in rules.stack([t for t in stored.values() if isinstance(t, Tensor)]).items():
        for part in parts:
            del result[part.name]
        result[name] = whole
    for name, keys in experts.stacks(key for key in stored if isinstance(stored[key], StoredLayer)).items():
        if key := rules.stack_key(name):
            layers = [*map(result.pop, keys)]
            result[key] = _stacked(name, layers, rules.shape(key), bool(rules.is_transposed(key)))
    transposed = [
        key for key, one in result.items() if isinstance(one, StoredLayer) and rules.is_transposed(key)
    ]
    return result | {key: replace(result[key], transposed=True) for key in transposed}
