"""Reads a stored tensor into torch, a block at a time, and only when transformers asks for it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from nbutils.checkpoint.source import DTYPES, StoredLayer
from nbutils.checkpoint.weight import QuantizedWeight
from nbutils.kernels.int8.packed import Packed
from nbutils.kernels.vectors import aligned
from nbutils.store.tensor_files import Tensor, read_blocks

_BLOCK = 2**18  # bytes: each of transformers' threads holds one, and its allocator keeps it


def _read(tensor: Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    stored = getattr(torch, DTYPES[tensor.dtype])
    result, done = torch.empty(tensor.shape, dtype=dtype or stored), 0
    for block in read_blocks(tensor, stored.itemsize, _BLOCK):
        numbers = torch.from_numpy(block).view(stored)
        result.view(-1)[done : (done := done + len(numbers))] = numbers
    return result


def _read_codes(tensor: Tensor, bits: int, inputs: int) -> torch.Tensor:
    """Without the padding of each row. Packed bytes hold value + 128, which differs in the top bit."""
    rows, width, done = tensor.shape[0], -(-inputs * bits // 8), 0
    codes = aligned(rows * width, np.uint8).reshape(rows, width)
    flip = np.uint8(128 if (bits, tensor.dtype) == (8, "I32") else 0)
    for block in read_blocks(tensor, tensor.nbytes // rows, _BLOCK):
        lines = block.reshape(-1, tensor.nbytes // rows)[:, :width]
        np.bitwise_xor(lines, flip, out=codes[done : (done := done + len(lines))])
    return torch.from_numpy(codes.view(np.int8) if bits == 8 else codes)


@dataclass(frozen=True)
class LazyTensor:
    """Takes the place of a safetensors slice, which transformers reads with `[...].to(...)`."""

    stored: StoredLayer | Tensor

    def __getitem__(self, _all: Any) -> "LazyTensor":
        return self

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        if isinstance(layer := self.stored, Tensor):
            return _read(layer, dtype)
        codes = _read_codes(layer.values, layer.scheme.bits, layer.inputs)
        packed = Packed(codes, _read(layer.scale), layer.scheme, layer.inputs)
        return QuantizedWeight(packed, dtype or packed.scale.dtype, layer.sizes, layer.transposed)
