"""Splits a stack of experts into the matrices that are stored, one for each expert, and finds them again.

A model holds a layer's experts as two tensors. vLLM, SGLang and transformers read quantized experts as
`experts.N.gate_proj`, `up_proj` and `down_proj`, or as Mixtral's `w1`, `w3` and `w2`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from nbutils.store.tensor_files import Tensor

_EXPERT = re.compile(r"(.*\bexperts)\.(\d+)\.(\w+)\.weight")
_GATE, _UP = ("gate_proj", "w1"), ("up_proj", "w3")
# Granite's files, and its modules in transformers 5.5, have the first names.
OLD_NAMES = {".input_linear.weight": ".experts.gate_up_proj", ".output_linear.weight": ".experts.down_proj"}


def stacks(names: Iterable[str]) -> dict[str, list[str]]:
    """The matrices of each stack in their order, by the stack's name."""
    hits = {hit.group(1, 2, 3): hit[0] for hit in map(_EXPERT.fullmatch, names) if hit}
    found = defaultdict(list)
    for module, number, part in sorted(hits, key=lambda hit: (int(hit[1]), hit[2] in _UP)):
        has_gate = part in _GATE + _UP and any((module, number, gate) in hits for gate in _GATE)
        stack = "gate_up_proj" if has_gate else "down_proj" if part == "w2" else part
        found[f"{module}.{stack}"].append(hits[module, number, part])
    return dict(found)


def split(stack: Tensor, *, transposed: bool, has_halves: bool) -> list[Tensor]:
    """`transposed` is for [experts, in, out]. With `has_halves`, the gate's outputs come first."""
    name = stack.name
    for old, new in OLD_NAMES.items():
        name = name.replace(old, new)
    module, _, part = name.rpartition(".")
    parts, matrices = ("gate_proj", "up_proj") if has_halves and part == "gate_up_proj" else (part,), []
    for number in range(stack.shape[0]):
        expert = replace(stack.rows([range(number, number + 1)]), shape=stack.shape[1:])
        expert = expert.transposed() if transposed else expert
        size = expert.shape[0] // len(parts)
        for index, part in enumerate(parts):
            matrix = expert.rows([range(index * size, (index + 1) * size)])
            matrices.append(replace(matrix, name=f"{module}.{number}.{part}.weight"))
    return matrices
