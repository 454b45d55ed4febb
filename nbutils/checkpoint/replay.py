"""Runs a model up to one layer again and again, and skips the blocks that an earlier run finished.

The model's own code runs each time, so masks, positions and cross-attention need no special handling.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from nbutils.models.pytorch_inputs import Sample
from nbutils.torch_internals import pytree
from torch.nn import Module

_ADDITIONS = (torch.add, torch.Tensor.add, torch.Tensor.add_)
_MAX_CACHED_WIDTH = 1024  # in a wider model, caching the attention saves less time and costs more memory


class _Stop(BaseException):
    """Not an Exception, which a model's code might catch. Its argument is the residual, if there is one."""


class _Output(torch.Tensor):
    """Takes the place of a layer's output, and ends the run at its first use."""

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), _kwargs: Any = None) -> Any:
        if function is F.dropout:
            return args[0]
        raise _Stop(*(x for x in args if function in _ADDITIONS and type(x) is torch.Tensor))


@dataclass
class Progress:
    """How far one sample has come through one version of the model."""

    sample: Sample
    finished: set[Module] = field(default_factory=set)
    outputs: dict[Module, tuple[Module, Any]] = field(default_factory=dict)  # the latest, by chain of blocks
    parts: dict[Module, Any] = field(default_factory=dict)  # outputs within the unfinished block


def _blocks(module: Module) -> Iterator[Module]:
    """The members of the outermost module lists."""
    for child in module.children():
        is_member = isinstance(module, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList)
        yield from [child] if is_member else _blocks(child)


def _first_tensor(values: Any) -> Any:
    return next((x for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor)), None)


class Replay:
    """`stages` holds the `layers` that run, in their order. Neighbours with one input share a stage."""

    def __init__(self, model: Any, layers: Collection[Module], sample: Sample) -> None:
        self.model, self.stages = model, list[list[Module]]()
        self._chains: dict[Module, Module] = {}  # each block's chain, by its first member
        waiting, calls, last = set(layers), Counter[Module](), dict[str, Any]()

        def before_layer(layer: Module, args: Any) -> None:
            if args and layer in waiting:
                waiting.remove(layer)
                if args[0] is not last.get("input"):
                    self.stages.append([])
                self.stages[-1].append(layer)
                last["input"] = args[0]

        def after_block(block: Module, args: Any, kwargs: Any, output: Any) -> None:
            follows = last.get("output") is not None and _first_tensor((args, kwargs)) is last["output"]
            self._chains[block] = last["chain"] if follows else block
            last.update(output=_first_tensor(output), chain=self._chains[block])

        blocks = set(_blocks(model))
        parts = {part for block in blocks for part in block.children() if waiting & {*part.children()}}
        with ExitStack() as hooks:
            for module in blocks | parts:
                hooks.enter_context(module.register_forward_hook(lambda done, *_: calls.update([done])))
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(before_layer))
            for block in blocks:
                hooks.enter_context(block.register_forward_hook(after_block, with_kwargs=True))
            sample(model, model.dtype)
        for module in (module for module in calls if calls[module] == 1):
            run = self._run_block if module in blocks else self._run_part
            vars(module)["forward"] = partial(run, module, module.forward)

    def _run_part(self, part: Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
        """Caches the output of a block's child, such as its attention, for the block's later stages."""
        if part not in (kept := self._progress.parts):
            output = forward(*args, **kwargs)
            first = _first_tensor(output)
            if self._inputs or first is None or first.shape[-1] > _MAX_CACHED_WIDTH:
                return output
            kept[part] = output
        return pytree.tree_map_only(torch.Tensor, torch.clone, kept[part])

    def _run_block(self, block: Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
        progress, chain = self._progress, self._chains[block]
        if block not in progress.finished:
            output = forward(*args, **kwargs)
            if self._inputs:  # it holds the layer that is being calibrated
                raise _Stop
            progress.finished.add(block)
            progress.parts.clear()
            progress.outputs[chain] = block, output
        latest, output = progress.outputs[chain]
        # Only the latest output reaches code that runs, which may change it in place.
        return pytree.tree_map_only(torch.Tensor, torch.clone, output) if block is latest else output

    def run_to(self, stage: Sequence[Module], progress: Progress) -> list[torch.Tensor]:
        """The stage's input, if the sample reaches it, and the residual that a lone layer's output joins."""
        self._progress, self._inputs = progress, list[torch.Tensor]()

        def stop(x: torch.Tensor) -> torch.Tensor:
            self._inputs.append(x)
            if stage[1:] or self._inputs[1:]:
                raise _Stop
            return x.new_empty(0).as_subclass(_Output)

        vars(stage[0])["forward"] = stop
        try:
            progress.sample(self.model, self.model.dtype)
            return self._inputs
        except _Stop as stopped:
            return [self._inputs[0], *stopped.args]
        finally:
            del stage[0].forward
            self._inputs = []  # so that the caller can free them
