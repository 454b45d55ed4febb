"""Predicts how from_pretrained renames, merges and splits the keys of a quantized checkpoint."""

import math
from collections.abc import Sequence
from typing import Any

import transformers
from nbutils.checkpoint.layers import natural_order
from nbutils.errors import InputError
from nbutils.models import transformers_internals as internals
from nbutils.store.tensor_files import Tensor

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
        known = key.replace("block_sparse_moe", "mlp").replace(".gamma", ".weight").replace(".beta", ".bias")
        return internals.NEEDS_OWN_NAMES and (name == known or transformers.__version__.startswith("5.5."))

    def finds(self, key: str) -> bool:
        return self._route(key)[0] in self._state

    def stack(self, tensors: Sequence[Tensor]) -> dict[str, list[Tensor]]:
        """Experts as the model holds them, so that no rule matches them. The key is a group's first."""
        groups: dict[str, dict[str, list[Tensor]]] = {}
        for tensor in sorted(tensors, key=lambda tensor: natural_order(tensor.name)):
            name, pattern = self._route(tensor.name)
            if pattern and name in self._state and self.rename(name) == name:
                groups.setdefault(name, {}).setdefault(pattern, []).append(tensor)
        stored: dict[str, list[Tensor]] = {}
        for name, group in groups.items():
            rule = next(rule for rule in self._converters if group.keys() <= {*rule.source_patterns})
            if [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations] in _STACKING:
                rows = zip(*(group.get(pattern, []) for pattern in rule.source_patterns), strict=False)
                members = [tensor for row in rows for tensor in row]
                stored |= _concatenated(members, name, tuple(self._state[name].shape))
        return stored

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


def _concatenated(members: Sequence[Tensor], name: str, shape: tuple[int, ...]) -> dict[str, list[Tensor]]:
    dtypes, size = {tensor.dtype for tensor in members}, sum(math.prod(tensor.shape) for tensor in members)
    if len(dtypes) != 1 or size != math.prod(shape):
        raise InputError(f"the tensors that make up {name} differ in dtype, or do not fill {list(shape)}")
    spans = tuple(span for tensor in members for span in tensor.spans)
    result = Tensor(name, members[0].dtype, shape, sum(tensor.nbytes for tensor in members), spans)
    return {tensor.name: [] for tensor in members} | {members[0].name: [result]}
