"""PaddlePaddle's `weight_quantize` on torch tensors, and its inverse."""

import torch
from nbutils.errors import InputError
from nbutils.kernels.int8 import dispatch, layouts
from nbutils.kernels.int8.packed import dequantize
from nbutils.kernels.int8.scheme import TILE, Scheme
from nbutils.kernels.tensors import check_tensor

_BITS = {"weight_only_int8": 8, "weight_only_int4": 4, "llm.int8": 8}
_ARCHS = (70, 75, 80, 86, 89, 90)


def _scheme(algo: str, arch: int, group_size: int = -1) -> Scheme:
    for name, value, allowed in (
        ("algo", algo, tuple(_BITS)),
        ("arch", arch, _ARCHS),
        ("group_size", group_size, (-1, 64, 128)),
    ):
        if value not in allowed:
            raise InputError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    if algo == "llm.int8":
        if group_size != -1:
            raise InputError(f"llm.int8 has one scale per channel: group_size must be -1, not {group_size}")
        return Scheme(float32_scale=True, may_clip=True)
    layout = "sm70" if arch == 70 else "sm80"
    return Scheme(_BITS[algo], None if group_size == -1 else group_size, layout, may_clip=True)


def _check_shape(inputs: int, outputs: int, scheme: Scheme) -> None:
    shape = f"[in, out] is [{inputs}, {outputs}]"
    if outputs % 16:
        raise InputError(f"{shape}, but out must be a multiple of 16; pad it, or use quantize")
    if scheme.layout == "sm80" and inputs % TILE:
        raise InputError(f"{shape}, but the sm80 layout needs in to be a multiple of {TILE}; pad it")


def weight_quantize(
    x: torch.Tensor,
    algo: str = "weight_only_int8",
    arch: int = 80,
    group_size: int = -1,
    *,
    backend: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The bytes that PaddlePaddle's CPU kernel returns for `x`, which is `[in, out]`.

    `packed` is int8 `[out, in]`, or `[out / 2, in]` for int4. `scale` is `[out]` or `[groups, out]`.
    """
    scheme = _scheme(algo, arch, group_size)
    x = dispatch.checked_matrix(x, "x", "[in, out]")
    _check_shape(x.shape[0], x.shape[1], scheme)
    packed, scale, _ = dispatch.run(x.T, scheme, backend, transposed=True)
    return packed, scale.T.contiguous() if scheme.group_size else scale[:, 0]


def weight_unpack(packed: torch.Tensor, algo: str = "weight_only_int8", arch: int = 80) -> torch.Tensor:
    """The signed integers that `weight_quantize` packed, as int8 `[in, out]`."""
    scheme = _scheme(algo, arch)
    check_tensor(packed, "packed", (torch.int8,))
    if packed.ndim != 2:
        raise InputError(f"packed must be a matrix, but its shape is {list(packed.shape)}")
    _check_shape(packed.shape[1], len(packed) * 8 // scheme.bits, scheme)
    return layouts.unpack(packed, scheme.bits, scheme.layout).T


def weight_dequantize(
    packed: torch.Tensor,
    scale: torch.Tensor,
    algo: str = "weight_only_int8",
    arch: int = 80,
    group_size: int = -1,
) -> torch.Tensor:
    """Converts the results of `weight_quantize` back to an `[in, out]` weight, in the scale's dtype."""
    scheme, values = _scheme(algo, arch, group_size), weight_unpack(packed, algo, arch).T
    outputs, groups = len(values), scheme.groups(values.shape[1])
    expected = [groups, outputs] if scheme.group_size else [outputs]
    if list(scale.shape) != expected:
        raise InputError(
            f"scale is {list(scale.shape)}, but {algo} with group_size={group_size} needs {expected} here"
        )
    return dequantize(values, scale.reshape(groups, outputs).T, scheme.group_size, scale.dtype).T
