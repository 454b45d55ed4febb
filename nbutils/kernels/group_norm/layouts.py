"""Converts between memory layouts: planar, channels last, and blocks of 16 channels."""

import torch
from nbutils.errors import InputError, InputTypeError
from nbutils.kernels.tensors import check_tensor

BLOCK = 16


def memory_format(x: torch.Tensor) -> torch.memory_format:
    """As in torch, only four and five dimensions can be channels_last."""
    if x.ndim not in (4, 5) or x.is_contiguous() or x.stride(1) != 1 or x.shape[1] == 1:
        return torch.contiguous_format
    return torch.channels_last if x.ndim == 4 else torch.channels_last_3d


def to_blocked(x: torch.Tensor) -> torch.Tensor:
    """`[N, C, ...]` to OpenVINO's b_fs_yx_fsv16: `[N, ceil(C / 16), ..., 16]`, padded with zeros."""
    check_tensor(x)
    if x.ndim < 2:
        raise InputError(f"x must be [batch, channels, ...], but its shape is {list(x.shape)}")
    padded = torch.nn.functional.pad(x, (0, 0) * (x.ndim - 2) + (0, -x.shape[1] % BLOCK))
    return padded.unflatten(1, (padded.shape[1] // BLOCK, BLOCK)).movedim(2, -1).contiguous()


def planar_shape(blocked: torch.Tensor, channels: int) -> tuple[int, ...]:
    check_tensor(blocked)
    if isinstance(channels, bool) or not isinstance(channels, int):
        raise InputTypeError(f"channels must be an integer, not {channels!r}")
    blocks = -(-channels // BLOCK)
    if channels < 0 or blocked.ndim < 3 or (blocked.shape[1], blocked.shape[-1]) != (blocks, BLOCK):
        raise InputError(
            f"{channels} channels in blocks have shape [batch, {blocks}, ..., {BLOCK}], "
            f"not {list(blocked.shape)}"
        )
    return (blocked.shape[0], channels, *blocked.shape[2:-1])


def from_blocked(blocked: torch.Tensor, channels: int) -> torch.Tensor:
    """Undoes `to_blocked`. `channels` is the number of channels without the padding."""
    planar_shape(blocked, channels)
    return blocked.movedim(-1, 2).flatten(1, 2)[:, :channels].contiguous()
