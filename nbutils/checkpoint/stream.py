"""Quantizes one safetensors shard, with one block of rows in memory at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from nbutils.checkpoint.plan import Plan
from nbutils.checkpoint.source import StoredLayer, find_layer
from nbutils.errors import InputError
from nbutils.kernels.floats import CARRIERS
from nbutils.kernels.int8.numba_loops import quantize_rows, squared_sums
from nbutils.kernels.int8.scheme import Scheme
from nbutils.store.tensor_files import FLOATS, Tensor, Writer, as_floats, read_blocks, read_header

# The least magnitude that rounds to infinity.
_TOO_LARGE = {"F16": 65520.0, "BF16": 2.0**128 - 2.0**119, "F32": 2.0**128 - 2.0**103}
Rows = tuple[np.ndarray, np.ndarray, np.ndarray]  # some rows' weights, integers and scales
Calibrated = Mapping[str, tuple[StoredLayer, float]]  # with the relative error, by tensor name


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


def _weight_blocks(tensor: Tensor) -> Iterator[np.ndarray]:
    for block in read_blocks(tensor, unit=tensor.nbytes // tensor.shape[0]):
        yield block.view(CARRIERS[FLOATS[tensor.dtype]]).reshape(-1, tensor.shape[1])


def _rounded(tensor: Tensor, scheme: Scheme) -> Iterator[Rows]:
    inputs, done = tensor.shape[1], 0
    for weight in _weight_blocks(tensor):
        values = np.empty(weight.shape, np.int8)
        scale = np.empty((len(weight), scheme.groups(inputs)), weight.dtype)
        quantize_rows(weight, values, scale, scheme.width(inputs), scheme.bits, False)
        _check_range(tensor, done, weight, scale, scheme.top)
        done += len(weight)
        yield weight, values, scale


def _write_matrix(matrix: Tensor, blocks: Iterable[Rows], scheme: Scheme, writer: Writer, plan: Plan) -> Any:
    """Returns the squared sizes of the error and of the weights."""
    (stored_values, stored_scale, *stored_shape), sums = plan.parts(matrix, scheme), np.zeros(2)
    for weight, values, scale in blocks:
        sums += squared_sums(weight, values, scale, scheme.width(matrix.shape[1]))
        writer.append(stored_values.name, _packed(values, scheme.bits) if plan.model.packable else values)
        writer.append(stored_scale.name, scale)
    for shape in stored_shape:
        writer.append(shape.name, np.array(matrix.shape, np.int64))
    return sums


def _relative_error(sums: Any) -> float:
    return math.sqrt(sums[0] / sums[1]) if sums[1] else 0.0


def store_layer(
    tensor: Tensor, values: np.ndarray, scale: np.ndarray, folder: Path, plan: Plan
) -> tuple[StoredLayer, float]:
    """Writes a calibrated layer to a file of its own. `scale` holds the bytes of the tensor's dtype."""
    [matrix] = plan.model.matrices_of(tensor)

    def blocks(done: int = 0) -> Iterator[Rows]:
        for weight in _weight_blocks(matrix):
            rows = slice(done, done := done + len(weight))
            yield weight, values[rows], scale[rows].view(weight.dtype)

    target = folder / f"{list(plan.schemes).index(tensor.name)}.safetensors"
    with target.open("wb") as writing:
        sums = _write_matrix(matrix, blocks(), plan.scheme, Writer(writing, plan.outputs(tensor)), plan)
    layer = find_layer(matrix.name, {part.name: part for part in read_header(target)}, plan.scheme)
    assert layer is not None
    is_transposed = matrix.columns is not None
    layer = replace(layer, transposed=True) if is_transposed else replace(layer, sizes=tensor.shape)
    return layer, _relative_error(sums)


def convert_shard(
    tensors: Sequence[Tensor],
    target: Path,
    plan: Plan,
    calibrated: Calibrated,
    advance: Callable[[int], object],
) -> dict[str, float]:
    """Returns the errors by tensor name. `advance` gets each finished tensor's size."""
    errors = {}
    with target.open("wb") as writing:
        writer = Writer(writing, [output for tensor in tensors for output in plan.outputs(tensor)])
        for tensor in tensors:
            name, copied = tensor.name, []
            if name in plan.left_alone:
                copied = plan.outputs(tensor)
            elif name in calibrated and plan.schemes[name] == plan.scheme:
                layer, errors[name] = calibrated[name]
                copied = read_header(layer.values.spans[0][0])
            else:
                scheme, matrices = plan.schemes[name], plan.model.matrices_of(tensor)
                sums = sum(
                    _write_matrix(one, _rounded(one, scheme), scheme, writer, plan) for one in matrices
                )
                errors[name] = _relative_error(sums)
            for stored in copied:
                for block in read_blocks(stored):
                    writer.append(stored.name, block)
            advance(tensor.nbytes)
    return errors
