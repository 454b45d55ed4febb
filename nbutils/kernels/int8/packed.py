"""Stores a quantized weight in the format that the linear kernels read."""

import torch
from nbutils.errors import InputError
from nbutils.kernels.int8.scheme import Scheme
from nbutils.kernels.tensors import FLOATS, check_tensor


def dequantize(
    values: torch.Tensor, scale: torch.Tensor, group_size: int | None, dtype: torch.dtype
) -> torch.Tensor:
    steps = scale.to(torch.promote_types(dtype, torch.float32))
    if steps.shape[1] != 1:
        steps = steps.repeat_interleave(group_size, dim=1)[:, : values.shape[1]]
    largest = torch.finfo(dtype).max  # a scale that rounded up can push the largest weight above this
    return (values * steps).clamp_(-largest, largest).to(dtype)


class Packed:
    """For int8, `codes` is the values. For int4 it is uint8: value + 8, two to a byte, the first one low."""

    def __init__(self, codes: torch.Tensor, scale: torch.Tensor, scheme: Scheme, inputs: int) -> None:
        """Checks the sizes, because the kernels take raw pointers and cannot check them."""
        check_tensor(codes, "the weight's values", (torch.int8 if scheme.bits == 8 else torch.uint8,))
        check_tensor(scale, "the weight's scale", FLOATS)
        shapes = (rows := codes.shape[0], -(-inputs * scheme.bits // 8)), (rows, scheme.groups(inputs))
        if (codes.shape, scale.shape) != shapes or codes.device != scale.device:
            raise InputError(
                f"a weight of {inputs} inputs needs values {list(shapes[0])} and a scale "
                f"{list(shapes[1])} on one device, not {list(codes.shape)} on {codes.device} and "
                f"{list(scale.shape)} on {scale.device}"
            )
        self.codes, self.scale = codes.contiguous(), scale.contiguous()
        self.outputs, self.inputs = rows, inputs
        self.scheme = scheme
        self.width = scheme.width(inputs)  # of a group

    @classmethod
    def of(cls, values: torch.Tensor, scale: torch.Tensor, scheme: Scheme) -> "Packed":
        """Packs `values`, which has one value in each byte."""
        codes = values
        if scheme.bits == 4:
            codes = values[:, 0::2].view(torch.uint8) + 8
            codes[:, : values.shape[1] // 2] |= values[:, 1::2].view(torch.uint8) + 8 << 4
        return cls(codes, scale.detach(), scheme, values.shape[1])

    def channels(self, some: slice | torch.Tensor) -> "Packed":
        return Packed(self.codes[some], self.scale[some], self.scheme, self.inputs)

    def floats(self, channels: slice | torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The weights of a range or a list of output channels."""
        values = self.codes[channels]
        if self.scheme.bits == 4:
            values = torch.stack([values & 15, values >> 4], dim=2).flatten(1)[:, : self.inputs]
            values = values.to(torch.int8) - 8
        return dequantize(values, self.scale[channels], self.scheme.group_size, dtype)
