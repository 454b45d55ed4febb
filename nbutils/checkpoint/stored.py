"""A converted checkpoint as a state dict that reads each tensor only when transformers asks for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from nbutils.checkpoint.plan import FLOATS
from nbutils.checkpoint.source import Source
from nbutils.checkpoint.tensor_files import Tensor, read_blocks
from nbutils.checkpoint.weight import QuantizedWeight
from nbutils.errors import InputError
from nbutils.kernels.int8.packed import Packed
from nbutils.kernels.int8.scheme import Scheme
from nbutils.kernels.vectors import aligned_bytes

_OTHERS = {"F64": "float64", "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8"}
DTYPES = {key: getattr(torch, name) for key, name in (FLOATS | _OTHERS | {"BOOL": "bool"}).items()}
_BLOCK = 2**18  # bytes: each of transformers' threads holds one, and its allocator keeps it


def _read(tensor: Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    stored = DTYPES[tensor.dtype]
    result, done = torch.empty(tensor.shape, dtype=dtype or stored), 0
    for block in read_blocks(tensor, stored.itemsize, _BLOCK):
        numbers = torch.from_numpy(block).view(stored)
        result.view(-1)[done : (done := done + len(numbers))] = numbers
    return result


def _read_codes(tensor: Tensor, bits: int, inputs: int) -> torch.Tensor:
    """Without the padding of each row. Packed bytes hold value + 128, which differs in the top bit."""
    rows, width, done = tensor.shape[0], -(-inputs * bits // 8), 0
    codes = aligned_bytes(rows * width).view(np.uint8).reshape(rows, width)
    flip = np.uint8(128 if (bits, tensor.dtype) == (8, "I32") else 0)
    for block in read_blocks(tensor, tensor.nbytes // rows, _BLOCK):
        lines = block.reshape(-1, tensor.nbytes // rows)[:, :width]
        np.bitwise_xor(lines, flip, out=codes[done : (done := done + len(lines))])
    return torch.from_numpy(codes.view(np.int8) if bits == 8 else codes)


@dataclass(frozen=True)
class LazyTensor:
    """Stands where transformers expects a safetensors slice, which it reads with `[...].to(...)`."""

    values: Tensor
    quantized: tuple[Tensor, Scheme, int] | None = None  # the scale, the scheme and the count of inputs

    def __getitem__(self, _all: Any) -> "LazyTensor":
        return self

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        if not self.quantized:
            return _read(self.values, dtype)
        scale, scheme, inputs = self.quantized
        packed = Packed(_read_codes(self.values, scheme.bits, inputs), _read(scale), scheme, inputs)
        return QuantizedWeight(packed, dtype or packed.scale.dtype)


def _take_layer(name: str, tensors: dict[str, Tensor], scheme: Scheme) -> LazyTensor | None:
    """None unless its tensors are all there and fit each other."""
    plain, packed, scale, shape = (
        tensors.pop(name + end, None) for end in ("", "_packed", "_scale", "_shape")
    )
    if packed and not plain and shape and (shape.dtype, shape.shape) in (("I64", (2,)), ("I32", (2,))):
        rows, inputs = _read(shape).tolist()
        values, expected = packed, ("I32", (rows, -(-inputs * scheme.bits // 32)))
    elif plain and not packed and len(plain.shape) == 2 and scheme.bits == 8:
        (rows, inputs), values, expected = plain.shape, plain, ("I8", plain.shape)
    else:
        return None
    if scale and scale.dtype in FLOATS and scale.shape == (rows, scheme.groups(inputs)) and values.nbytes:
        return (
            LazyTensor(values, (scale, scheme, inputs)) if (values.dtype, values.shape) == expected else None
        )
    return None


def state_dict(source: Source, scheme: Scheme | None) -> Mapping[str, LazyTensor]:
    """Under the names that the original had."""
    tensors, state = {tensor.name: tensor for tensor in source.tensors}, {}
    for tensor in source.tensors:
        module, _, part = tensor.name.rpartition(".")
        name = f"{module}.weight"
        if tensor.dtype not in DTYPES or part in ("weight_zero_point", "weight_g_idx", "input_scale"):
            raise InputError(
                f"{source.name} was quantized by another tool ({tensor.name}); convert the original"
            )
        is_quantized = part in ("weight_packed", "weight_scale") or (part, tensor.dtype) == ("weight", "I8")
        if is_quantized and name not in state:
            if not (scheme and (layer := _take_layer(name, tensors, scheme))):
                raise InputError(
                    f"{source.name} is damaged: the integers and the scale of {module} are incomplete, or "
                    "do not fit each other and config.json; convert the original again"
                )
            state[name] = layer
    return state | {name: LazyTensor(tensor) for name, tensor in tensors.items()}
