"""The patched forward pass for all kinds of Swin layer. It never changes the layer's attributes."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from nbutils.pytorch.swin.masks import MaskCache, corner_mask, join_windows, shift_mask, split_windows
from torch.nn.functional import pad


@dataclass(frozen=True)
class Family:
    normalizes_first: bool  # version 2 normalizes each branch's result instead
    shrinks_window: bool  # for a feature map that one window covers


class PatchedLayer(torch.nn.Module):
    """Mixed into a layer's own class, which supplies the submodules, `window_size` and `shift_size`."""

    family: Family
    stock_class: type
    mask_cache: MaskCache

    def forward(
        self,
        hidden_states: torch.Tensor,
        input_dimensions: tuple[int, int],
        output_attentions: bool | None = False,
        always_partition: bool | None = False,
    ) -> tuple[torch.Tensor, ...]:
        x = hidden_states
        attend = input_dimensions, always_partition, {"output_attentions": output_attentions}
        if self.family.normalizes_first:
            attended, weights = self._attend(self.layernorm_before(x), *attend)
            x = x + self.drop_path(attended)
            x = x + self.output(self.intermediate(self.layernorm_after(x)))
        else:
            attended, weights = self._attend(x, *attend)
            x = x + self.drop_path(self.layernorm_before(attended))
            x = x + self.drop_path(self.layernorm_after(self.output(self.intermediate(x))))
        return (x, weights) if output_attentions else (x,)

    def _window_and_shift(self, height: Any, width: Any, always_partition: bool | None) -> tuple[Any, Any]:
        """The shift is None when there is none."""
        window, shift = self.window_size, self.shift_size or None
        if not self.family.shrinks_window or always_partition:
            return window, shift
        if torch.is_tensor(height):  # a trace: the choice must be in the graph, which may get other sizes
            side = torch.minimum(height, width)
            return side.clamp(max=window), shift and shift * (side > window).long()
        return (window, shift) if min(height, width) > window else (int(min(height, width)), None)

    def _attend(
        self,
        x: torch.Tensor,
        size: tuple[int, int],
        always_partition: bool | None,
        options: Mapping[str, Any],
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        (height, width), (batch, _, channels) = size, x.shape
        window, shift = self._window_and_shift(height, width, always_partition)
        x = x.reshape(batch, height, width, channels)
        below, right = (window - height % window) % window, (window - width % window) % window
        if torch.jit.is_tracing() or below or right:
            x = pad(x, (0, 0, 0, right, 0, below))
        _, rows, columns, _ = x.shape
        mask = None
        if shift is not None:
            x = x.roll((-shift, -shift), (1, 2))
            mask = self.mask_cache.get(shift_mask, x, rows, columns, window, shift, self.window_size)
        windows, weights = self._within_windows(split_windows(x, window), window, mask, options)
        x = join_windows(windows, rows, columns, window)
        if shift is not None:
            x = x.roll((shift, shift), (1, 2))
        return x[:, :height, :width].reshape(batch, height * width, channels), weights

    def _within_windows(
        self, windows: torch.Tensor, used: int, mask: torch.Tensor | None, options: Mapping[str, Any]
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        full, channels = self.window_size, windows.shape[-1]
        is_small = torch.is_tensor(used) or used < full
        if is_small:
            # The position bias is laid out for a full window. In its corner, every offset keeps its bias.
            windows = pad(windows, (0, 0, 0, full - used, 0, full - used))
            corner = self.mask_cache.get(corner_mask, windows, used, full)
            mask = corner if mask is None else mask + corner
        attended, weights = self._attention(windows.reshape(-1, full * full, channels), mask, options)
        if not is_small:
            return attended, weights
        if weights is not None:
            weights = weights.reshape(*weights.shape[:2], full, full, full, full)
            weights = weights[..., :used, :used, :used, :used].flatten(4).flatten(2, 3)
        return attended.reshape(-1, full, full, channels)[:, :used, :used], weights

    def _attention(self, tokens: torch.Tensor, mask: torch.Tensor | None, options: Mapping[str, Any]) -> Any:
        return (*self.attention(tokens, mask, **options), None)[:2]

    def _apply(self, *args: Any, **kwargs: Any) -> "PatchedLayer":
        self.mask_cache.clear()  # after .to(), the masks would hold memory on the old device
        return super()._apply(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank_layer, (self.stock_class, self.family), self.__getstate__()


class PatchedNewLayer(PatchedLayer):
    """For the layers that transformers has rewritten since 5.5: they have an `mlp`, and pass options on."""

    def forward(  # type: ignore[override]
        self, hidden_states: Any, input_dimensions: Any, always_partition: bool = False, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        x = hidden_states
        attended, weights = self._attend(self.layernorm_before(x), input_dimensions, always_partition, kwargs)
        x = x + self.drop_path(attended)
        return x + self.dropout(self.mlp(self.layernorm_after(x))), weights

    def _attention(self, tokens: torch.Tensor, mask: torch.Tensor | None, options: Mapping[str, Any]) -> Any:
        attended, weights = self.attention(tokens, mask, **options)
        return self.dropout(attended), weights


def is_rewritten(stock_class: Any) -> bool:
    return "output_attentions" not in inspect.signature(stock_class.forward).parameters


@cache
def patched_class(stock_class: type, family: Family) -> type:
    """It keeps the stock name, by which accelerate and FSDP find the layers that must not be split."""
    bases = PatchedNewLayer if is_rewritten(stock_class) else PatchedLayer, stock_class
    return type(stock_class.__name__, bases, {"family": family, "stock_class": stock_class})


def _blank_layer(stock_class: type, family: Family) -> Any:
    return object.__new__(patched_class(stock_class, family))
