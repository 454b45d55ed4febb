"""Builds Swin's attention masks on the device, and caches the recent ones."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from nbutils.pytorch import hpu
from torch.nn.functional import pad

MAX_MASKS = 32
MAX_BYTES = 256 * 2**20
_OTHER_REGION = -100.0  # what the published weights were trained with
_PADDING = -10_000.0  # low enough to leave no weight, and finite in float16


def split_windows(x: torch.Tensor, window: int) -> torch.Tensor:
    """`[batch, height, width, channels]` to `[windows, window, window, channels]`."""
    batch, height, width, channels = x.shape
    x = x.reshape(batch, height // window, window, width // window, window, channels)
    return x.transpose(2, 3).reshape(-1, window, window, channels)


def join_windows(windows: torch.Tensor, height: int, width: int, window: int) -> torch.Tensor:
    channels = windows.shape[-1]
    x = windows.reshape(-1, height // window, width // window, window, window, channels)
    return x.transpose(2, 3).reshape(-1, height, width, channels)


def shift_mask(
    like: torch.Tensor, height: int, width: int, used: int, shift: int, window: int
) -> torch.Tensor:
    """Masks attention between tokens that the cyclic shift brought together from opposite edges."""
    wrapped_rows = torch.arange(height, device=like.device) >= height - shift
    wrapped_columns = torch.arange(width, device=like.device) >= width - shift
    regions = 2 * wrapped_rows.to(like.dtype)[:, None] + wrapped_columns.to(like.dtype)
    regions = split_windows(regions[None, :, :, None], used)
    regions = pad(regions, (0, 0, 0, window - used, 0, window - used)).reshape(-1, window * window)
    apart = regions[:, None, :] != regions[:, :, None]
    return torch.zeros_like(apart, dtype=like.dtype).masked_fill(apart, _OTHER_REGION)


def corner_mask(like: torch.Tensor, used: int, window: int) -> torch.Tensor:
    """Masks all tokens of a window except its first `used` rows and columns."""
    outside = torch.arange(window, device=like.device) >= used
    absent = (outside[:, None] | outside).flatten().expand(1, window * window, -1)
    return torch.zeros_like(absent, dtype=like.dtype).masked_fill(absent, _PADDING)


def is_recording_a_graph(x: torch.Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or hpu.is_in_graph.get():
        return True
    capturing = getattr(getattr(torch, x.device.type, None), "is_current_stream_capturing", None)
    return bool(capturing and capturing())


class MaskCache:
    """Shared by a model's layers. The least recently used masks go first; the newest always stays."""

    def __init__(self) -> None:
        self.masks: OrderedDict[tuple, torch.Tensor] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:  # a copied or saved model starts with none
        return MaskCache, ()

    def get(self, build: Callable[..., torch.Tensor], like: torch.Tensor, *sizes: int) -> torch.Tensor:
        # A graph must hold its own mask: sizes may be symbols there, and it outlives the cache's entries.
        if is_recording_a_graph(like):
            return build(like, *sizes)
        key = (build, type(like), like.dtype, like.device, *sizes)
        with self._lock:
            if key not in self.masks:
                with torch.inference_mode(False):  # autograd may refuse a tensor made in inference mode
                    self.masks[key] = build(like, *sizes)
                while len(self.masks) > 1 and self._is_too_full():
                    self.masks.popitem(last=False)
            self.masks.move_to_end(key)
            return self.masks[key]

    def _is_too_full(self) -> bool:
        return len(self.masks) > MAX_MASKS or sum(mask.nbytes for mask in self.masks.values()) > MAX_BYTES

    def clear(self) -> None:
        with self._lock:
            self.masks.clear()
