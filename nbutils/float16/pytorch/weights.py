"""Lists and scales a model's weights, with tied ones counted once, and finds those that no sample uses."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from nbutils.float16.pytorch.arithmetic import HALF_DTYPES, copy_of, is_inside
from nbutils.float16.pytorch.epsilons import config_epsilons, set_in_config
from nbutils.float16.pytorch.exponents import Exponent, Exponents
from nbutils.models.adapters import base_model


@dataclass(frozen=True)
class Scaling:
    """What a repair changed, by name. A weight w became (w + offset) / 2ᵉ - offset.

    A fused weight has an axis, and along it runs of [channels, e]. `config` holds the new epsilons.
    """

    exponents: dict[str, Any] = field(default_factory=dict)
    offsets: dict[str, float] = field(default_factory=dict)
    config: dict[str, float] = field(default_factory=dict)


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def nearest_that_ran(name: str, ran: Collection[str]) -> str | None:
    """The closest module around `name` that was called, as a ModuleList never is."""
    while name:
        if (name := parent_of(name)) in ran:
            return name
    return None


def _by_channel(found: Exponents, solution: Sequence[int]) -> dict[int, tuple[int, torch.Tensor]]:
    """For each weight whose slices differ, the axis and the exponents along it."""
    result: dict[int, tuple[int, torch.Tensor]] = {}
    for (layer, channels), variable in found.slices.variables.items():
        for index, axis in layer.axes if solution[variable] else ():
            _, exponents = result.setdefault(index, (axis, torch.full((layer.width,), solution[index])))
            exponents[list(channels)] = solution[index] + solution[variable]
    return result


class Weights:
    """The floating-point tensors of a `state_dict`, which include a BatchNorm's statistics."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model, self._modules = model, dict(model.named_modules(remove_duplicate=False))
        saved, by_storage = set(model.state_dict()), defaultdict(list)
        for name, tensor in self._named(model).items():
            if name in saved and tensor.is_floating_point() and tensor.layout == torch.strided:
                by_storage[tensor.untyped_storage()].append(name)
        self.names: list[list[str]] = list(by_storage.values())
        self.epsilons = dict(enumerate(config_epsilons(model), len(self.names)))  # by variable

    @staticmethod
    def _named(model: torch.nn.Module) -> dict[str, torch.Tensor]:
        parameters = model.named_parameters(remove_duplicate=False)
        return dict([*parameters, *model.named_buffers(remove_duplicate=False)])

    def within(self, copy: torch.nn.Module) -> list[list[torch.Tensor]]:
        named = self._named(copy)
        return [[named[name] for name in names] for names in self.names]

    def scaled(self, found: Exponents, solution: Sequence[int]) -> tuple[torch.nn.Module, Scaling]:
        result, scaling, sliced = copy_of(self.model), Scaling(), _by_channel(found, solution)
        for index, same in enumerate(self.within(result)):
            name, exponent, offset = self.names[index][0], solution[index], found.offsets.get(index, 0)
            factor: Any = 2.0**-exponent
            if index in sliced:
                axis, exponents = sliced[index]
                runs = [[len(list(run)), value] for value, run in groupby(exponents.tolist())]
                scaling.exponents[name] = {"axis": axis, "runs": runs}
                factor = (2.0**-exponents).view(-1, *[1] * (same[0].ndim - 1 - axis)).to(same[0].device)
            elif exponent:
                scaling.exponents[name] = exponent
            else:
                continue
            for tensor in {id(tensor): tensor for tensor in same}.values():
                if offset:  # near -1, 16 bits would hold too few of its digits
                    values = tensor.data.float() if tensor.dtype in HALF_DTYPES else tensor.data
                    tensor.data, scaling.offsets[name] = (values + offset) * factor - offset, offset
                else:
                    tensor.data = (tensor.data * factor).to(tensor.dtype)
        for variable, epsilon in self.epsilons.items():
            if solution[variable]:
                scaling.config[epsilon.key] = value = epsilon.value * 2.0 ** -solution[variable]
                set_in_config(base_model(result), epsilon.key, value)
                for module, attribute in epsilon.attributes.items():
                    setattr(result.get_submodule(module), attribute, value)
        return result, scaling

    def user_visible_modules(self) -> dict[str, str]:
        """The modules whose inputs or outputs users read or replace, and what those are called."""
        kinds = {}
        has_hidden_states = any(hasattr(module, "get_input_embeddings") for module in self._modules.values())
        for name, module in self._modules.items():
            numbered = [part.isdigit() for part in name.split(".")]
            is_layer = numbered[-1] and sum(numbered) == 1
            if isinstance(module, torch.nn.Embedding):
                kinds[name] = "embeddings"
            elif has_hidden_states and (is_layer or hasattr(module, "get_input_embeddings")):
                kinds[name] = "hidden states"
        return kinds

    def _is_idle(self, name: str, same: list[str], ran: Collection[str]) -> bool:
        """Whether a module that shares its weight did not run, and may use it in another way."""
        modules = {other: self._modules[parent_of(other)] for other in same}
        busy = [module for other, module in modules.items() if parent_of(other) in ran]
        # T5's `shared` only holds the embedding that its two stacks run.
        is_alias = type(modules[name]) in map(type, busy) and parent_of(parent_of(name)) in ran
        return bool(busy) and modules[name] not in busy and not is_alias

    def unreached(self, found: Exponents, ran: Collection[str], unused: Collection[str]) -> dict[str, int]:
        """Their variables, by name. An epsilon counts if one of its modules did not run."""
        unreached = {
            name: index
            for index, same in enumerate(self.names)
            for name in same
            if index not in found.uses or self._is_idle(name, same, ran)
        }
        for variable, epsilon in self.epsilons.items():
            unreached |= {f"{m}.{name}": variable for m, name in epsilon.attributes.items() if m not in ran}
        return {name: variable for name, variable in unreached.items() if not is_inside(name, unused)}


def fixed_around(unreached: dict[str, int], found: Exponents, ran: Collection[str]) -> set[Exponent]:
    """Code that did not run must get unscaled values, so its module's tensors keep their scale."""
    levels = {None, *(nearest_that_ran(name, ran) for name in unreached)}
    weights: set[Exponent] = {((index, 1.0),) for index in unreached.values()}
    return weights.union(*(found.seen_by[level] for level in levels))
