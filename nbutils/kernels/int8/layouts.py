"""Packs and unpacks the weight layouts that tensor cores need. Each is a reshape and a permute."""

import torch
from nbutils.kernels.int8.scheme import TILE


def _axes(outputs: int, inputs: int, bits: int, layout: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """How to split `[out, in]` into axes, and the order in which those are stored."""
    per_half = 16 // bits  # values in half a 32-bit register
    if layout == "sm70":
        return (outputs // (2 * per_half), per_half, 2, inputs), (3, 0, 2, 1)
    return (outputs // per_half, per_half, inputs // TILE, 8 // per_half, per_half, 8), (0, 2, 1, 3, 5, 4)


def arrange(values: torch.Tensor, bits: int, layout: str) -> torch.Tensor:
    """The elements of `[out, in]`, of any dtype, as one row in stored order."""
    shape, order = _axes(values.shape[0], values.shape[1], bits, layout)
    return values.reshape(shape).permute(order).flatten()


def pack(values: torch.Tensor, bits: int, layout: str) -> torch.Tensor:
    if layout == "plain":
        return values
    codes = arrange(values, bits, layout).view(torch.uint8) + 2 ** (bits - 1)
    if bits == 4:
        codes = codes[0::2] | codes[1::2] << 4
    return codes.view(torch.int8).reshape(len(values) * bits // 8, values.shape[1])


def unpack(packed: torch.Tensor, bits: int, layout: str) -> torch.Tensor:
    if layout == "plain":
        return packed.clone()
    outputs, inputs = len(packed) * 8 // bits, packed.shape[1]
    codes = packed.flatten().view(torch.uint8)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=1)
    shape, order = _axes(outputs, inputs, bits, layout)
    stored = (codes - 2 ** (bits - 1)).view(torch.int8).reshape([shape[axis] for axis in order])
    return stored.permute([order.index(axis) for axis in range(len(order))]).reshape(outputs, inputs)
