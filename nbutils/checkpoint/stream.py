"""Quantizes one safetensors shard, with one block of rows in memory at a time."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from nbutils.checkpoint.plan import Plan
from nbutils.errors import InputError
from nbutils.kernels.floats import CARRIERS
from nbutils.kernels.int8.numba_loops import quantize_rows, squared_sums
from nbutils.store.tensor_files import FLOATS, Tensor, Writer, as_floats, read_blocks

# The least magnitude that rounds to infinity.
_TOO_LARGE = {"F16": 65520.0, "BF16": 2.0**128 - 2.0**119, "F32": 2.0**128 - 2.0**103}


def _check_range(tensor: Tensor, first_row: int, weight: np.ndarray, scale: np.ndarray, top: int) -> None:
    if float(as_floats(scale, tensor.dtype).max()) * top < _TOO_LARGE[tensor.dtype]:
        return
    numbers = as_floats(weight, tensor.dtype)
    n, k = np.unravel_index(np.abs(numbers).argmax(), numbers.shape)  # NaN counts as the largest
    reason = "would load as infinity once rounded" if np.isfinite(numbers[n, k]) else "cannot be quantized"
    raise InputError(f"{tensor.name}[{first_row + n}, {k}] is {float(numbers[n, k]):g}, which {reason}")


def _packed(values: np.ndarray, bits: int) -> np.ndarray:
    """The bytes of compressed-tensors' little-endian words, with each row padded to a whole word."""
    codes = values.view(np.uint8) + np.uint8(2 ** (bits - 1))
    if padding := -codes.shape[1] % (32 // bits):
        codes = np.pad(codes, ((0, 0), (0, padding)))
    if bits == 8:
        return codes
    pairs = codes.view(np.uint16)
    return (pairs | pairs >> 4).astype(np.uint8)


def _quantize(tensor: Tensor, writer: Writer, plan: Plan) -> float:
    """Returns the relative error, in the L2 norm."""
    scheme, inputs = plan.scheme, tensor.shape[1]
    stored_values, stored_scale, *stored_shape = plan.outputs(tensor)
    sums, done = np.zeros(2), 0
    for block in read_blocks(tensor, unit=tensor.nbytes // tensor.shape[0]):
        weight = block.view(CARRIERS[FLOATS[tensor.dtype]]).reshape(-1, inputs)
        values = np.empty(weight.shape, np.int8)
        scale = np.empty((len(weight), scheme.groups(inputs)), weight.dtype)
        quantize_rows(weight, values, scale, scheme.width(inputs), scheme.bits, False)
        _check_range(tensor, done, weight, scale, scheme.top)
        sums += squared_sums(weight, values, scale, scheme.width(inputs))
        writer.append(stored_values.name, _packed(values, scheme.bits) if plan.model.packable else values)
        writer.append(stored_scale.name, scale)
        done += len(weight)
    for shape in stored_shape:
        writer.append(shape.name, np.array(tensor.shape, np.int64))
    return math.sqrt(sums[0] / sums[1]) if sums[1] else 0.0


def convert_shard(
    tensors: Sequence[Tensor], target: Path, plan: Plan, advance: Callable[[int], object]
) -> dict[str, float]:
    """Returns the errors by tensor name. `advance` gets each finished tensor's size."""
    errors = {}
    with target.open("wb") as writing:
        writer = Writer(writing, [output for tensor in tensors for output in plan.outputs(tensor)])
        for tensor in tensors:
            if tensor.name in plan.left_alone:
                for stored in plan.outputs(tensor):
                    for block in read_blocks(stored):
                        writer.append(stored.name, block)
            else:
                errors[tensor.name] = _quantize(tensor, writer, plan)
            advance(tensor.nbytes)
    return errors
