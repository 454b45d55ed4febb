"""Decodes a picture in tiles that overlap. All have one size, so the decoder is compiled once."""

import itertools
import math
from collections.abc import Callable

import torch

_OVERLAP = 1 / 8  # at least


def _starts(length: int, tile: int) -> list[int]:
    count = 1 + math.ceil((length - tile) / (tile * (1 - _OVERLAP)))
    return torch.linspace(0, length - tile, count).round().int().tolist()


def _fading(length: int) -> torch.Tensor:
    rising = torch.arange(1, length + 1) / (length * _OVERLAP)
    return torch.minimum(rising, rising.flip(0)).clamp(max=1)


def decode_in_tiles(
    decode: Callable[[torch.Tensor], torch.Tensor], latents: torch.Tensor, tile: tuple[int, int], scale: int
) -> torch.Tensor:
    """`tile` is a height and a width in pixels, and `scale` the pixels along one latent's side."""
    (height, width), (tall, wide) = latents.shape[2:], (side // scale for side in tile)
    if (tall, wide) == (height, width):
        return decode(latents)
    total, weights = (torch.zeros(1, channels, height * scale, width * scale) for channels in (3, 1))
    weight = torch.outer(*map(_fading, tile))
    for y, x in itertools.product(_starts(height, tall), _starts(width, wide)):
        place = (..., slice(y * scale, (y + tall) * scale), slice(x * scale, (x + wide) * scale))
        total[place] += weight * decode(latents[..., y : y + tall, x : x + wide].contiguous())
        weights[place] += weight
    return total / weights
