"""Lists and scales a model's weights, with tied ones counted once, and finds those that no sample uses."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
from nbutils.float16.pytorch.arithmetic import copy_of, is_inside
from nbutils.float16.pytorch.exponents import Exponent, Exponents


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def nearest_that_ran(name: str, ran: Collection[str]) -> str | None:
    """The closest module around `name` that was called, as a ModuleList never is."""
    while name:
        if (name := parent_of(name)) in ran:
            return name
    return None


class Weights:
    """The floating-point tensors of a `state_dict`, which include a BatchNorm's statistics."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model, self._modules = model, dict(model.named_modules(remove_duplicate=False))
        saved, by_storage = set(model.state_dict()), defaultdict(list)
        for name, tensor in self._named(model).items():
            if name in saved and tensor.is_floating_point() and tensor.layout == torch.strided:
                by_storage[tensor.untyped_storage()].append(name)
        self.names: list[list[str]] = list(by_storage.values())

    @staticmethod
    def _named(model: torch.nn.Module) -> dict[str, torch.Tensor]:
        parameters = model.named_parameters(remove_duplicate=False)
        return dict([*parameters, *model.named_buffers(remove_duplicate=False)])

    def within(self, copy: torch.nn.Module) -> list[list[torch.Tensor]]:
        named = self._named(copy)
        return [[named[name] for name in names] for names in self.names]

    def scaled(self, exponents: Sequence[int]) -> torch.nn.Module:
        result = copy_of(self.model)
        for same, exponent in zip(self.within(result), exponents, strict=True):
            for tensor in {id(tensor): tensor for tensor in same if exponent}.values():
                tensor.data = tensor.data * 2.0**-exponent
        return result

    def _is_idle(self, name: str, same: list[str], ran: Collection[str]) -> bool:
        """Whether a module that shares its weight did not run, and may use it in another way."""
        modules = {other: self._modules[parent_of(other)] for other in same}
        busy = [module for other, module in modules.items() if parent_of(other) in ran]
        # T5's `shared` only holds the embedding that its two stacks run.
        is_alias = type(modules[name]) in map(type, busy) and parent_of(parent_of(name)) in ran
        return bool(busy) and modules[name] not in busy and not is_alias

    def unreached(self, found: Exponents, ran: Collection[str], unused: Collection[str]) -> dict[str, int]:
        """Their indices, by name."""
        return {
            name: index
            for index, same in enumerate(self.names)
            for name in same
            if (index not in found.reached or self._is_idle(name, same, ran)) and not is_inside(name, unused)
        }


def fixed_around(unreached: dict[str, int], found: Exponents, ran: Collection[str]) -> set[Exponent]:
    """Code that did not run must get unscaled values, so its module's tensors keep their scale."""
    levels = {None, *(nearest_that_ran(name, ran) for name in unreached)}
    weights: set[Exponent] = {((index, 1.0),) for index in unreached.values()}
    return weights.union(*(found.seen_by[level] for level in levels))
