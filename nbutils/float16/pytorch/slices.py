"""Gives its own exponent to each slice of a fused weight, such as one for query, key and value."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from nbutils.float16.pytorch.runner import Step


@dataclass(frozen=True)
class Layer:
    """A product's weight and bias: their indices, each with its axis of `width` output channels."""

    axes: tuple[tuple[int, int], ...]
    width: int


def _channels(view: torch.Tensor, width: int) -> tuple[int, ...] | None:
    """Those that a view of a product's result holds. None stands for all."""
    if view.numel() * view.element_size() == view.untyped_storage().nbytes():
        return None
    channels = np.array([view.storage_offset() % width])
    for size, stride in zip(view.shape, view.stride(), strict=True):
        if stride % width:
            channels = np.unique((channels[:, None] + stride * np.arange(min(size, width))) % width)
    return None if channels.size == width else tuple(channels.tolist())


class Slices:
    """Each slice that the model splits off gets a variable, which adds to the exponent of its whole layer."""

    def __init__(self, weights: Mapping[torch.UntypedStorage, tuple[int, torch.Tensor]], first: int) -> None:
        self._weights, self._first = weights, first
        self.variables: dict[tuple[Layer, tuple[int, ...]], int] = {}
        self._results: WeakKeyDictionary[torch.UntypedStorage, Layer] = WeakKeyDictionary()
        self._read_whole: set[Layer] = set()

    def layer_of(self, step: Step) -> Layer | None:
        """Notes the result, if the step is a product with a weight."""
        if step.operation not in ("mm", "addmm", "linear", "_grouped_mm", "grouped_mm_fallback"):
            return None
        _, weight, *bias = (
            step.operands[1:] + step.operands[:1] if step.operation == "addmm" else step.operands
        )
        width, axes = step.results[0].shape[-1], []
        for view in (weight, *filter(torch.is_floating_point, bias)):
            index, stored = self._weights.get(view.untyped_storage(), (None, view))
            layout = list(zip(stored.shape, stored.stride(), strict=True))
            channels = width, view.stride(0 if step.operation == "linear" else -1)
            if index is None or channels not in layout or not step.results[0].is_contiguous():
                return None
            axes.append((index, layout.index(channels)))
        self._results[step.results[0].untyped_storage()] = layer = Layer(tuple(axes), width)
        return layer

    def variable_of(self, view: torch.Tensor) -> int | None:
        layer = self._results.get(view.untyped_storage())
        if layer is None or (channels := _channels(view, layer.width)) is None:
            return None
        return self.variables.setdefault((layer, channels), self._first + len(self.variables))

    def read(self, view: torch.Tensor, *, writes: bool = False) -> None:
        if (layer := self._results.get(view.untyped_storage())) and (
            writes or self.variable_of(view) is None
        ):
            self._read_whole.add(layer)

    def constraints(self, uses: Mapping[int, set[object]]) -> set[tuple[tuple[int, float], ...]]:
        """Sums that must be zero. Slices that overlap are equal, and a layer with any other use has none."""
        sums: set[tuple[tuple[int, float], ...]] = set()
        owners: defaultdict[Layer, dict[int, int]] = defaultdict(dict)
        for (layer, channels), variable in self.variables.items():
            if layer in self._read_whole or any(uses[index] != {layer} for index, _ in layer.axes):
                sums.add(((variable, 1),))
            others = {owners[layer].setdefault(channel, variable) for channel in channels} - {variable}
            sums.update(((other, 1), (variable, -1)) for other in others)
        return sums
