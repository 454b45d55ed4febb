"""Reads and writes safetensors files a block at a time, as the library handles only entire tensors."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, product
from pathlib import Path
from typing import BinaryIO

import numpy as np
from nbutils.errors import InputError

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
Span = tuple[Path, int, int]  # a file, a start and a count of bytes
_BLOCK = 2**21  # bytes: small enough to stay in the cache between the steps of a conversion


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    nbytes: int
    spans: tuple[Span, ...] = ()  # where it is read from
    columns: range | None = None  # if set, its rows are these columns of the matrix that `spans` holds

    def transposed(self) -> "Tensor":
        return replace(self, shape=self.shape[::-1], columns=range(self.shape[1]))

    def rows(self, ranges: Sequence[range]) -> "Tensor":
        """Those parts of the first dimension. A transposed matrix takes one range."""
        size, count = self.nbytes // self.shape[0], sum(map(len, ranges))
        result = replace(self, shape=(count, *self.shape[1:]), nbytes=count * size)
        if self.columns is not None:
            return replace(result, columns=self.columns[ranges[0].start : ranges[0].stop])
        offsets, spans = [0, *accumulate(span[2] for span in self.spans)], []
        for rows, (offset, (path, start, nbytes)) in product(ranges, zip(offsets, self.spans, strict=False)):
            first, stop = max(rows.start * size - offset, 0), min(rows.stop * size - offset, nbytes)
            spans += [(path, start + first, stop - first)] if first < stop else []
        return replace(result, spans=tuple(spans))


def concatenate(name: str, tensors: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
    dtypes, size = {tensor.dtype for tensor in tensors}, sum(math.prod(tensor.shape) for tensor in tensors)
    if len(dtypes) != 1 or size != math.prod(shape):
        raise InputError(f"the tensors that make up {name} differ in dtype, or do not fill {list(shape)}")
    spans = tuple(span for tensor in tensors for span in tensor.spans)
    return Tensor(name, tensors[0].dtype, shape, sum(tensor.nbytes for tensor in tensors), spans)


def read_header(path: Path) -> list[Tensor]:
    """The file's tensors in stored order. Refuses a file that is damaged."""
    import safetensors  # a plain module or a single OpenVINO file needs none

    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
        try:
            safetensors.safe_open(path, "numpy")  # it compares the header with the file's size
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} is truncated or damaged ({error}); fetch it again") from None
        file.seek(0)
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        span = path, 8 + length + start, stop - start
        tensors.append(Tensor(name, entry["dtype"], tuple(entry["shape"]), stop - start, (span,)))
    return sorted(tensors, key=lambda tensor: tensor.spans)


def read_blocks(tensor: Tensor, unit: int = 1, most: int = 0) -> Iterator[np.ndarray]:
    """The tensor's bytes, in multiples of `unit`. Each block overwrites the one before."""
    if (columns := tensor.columns) is not None:  # the only case that holds a whole matrix
        size, itemsize = sum(span[2] for span in tensor.spans), tensor.nbytes // math.prod(tensor.shape)
        stored = np.concatenate(
            [block.copy() for block in read_blocks(Tensor("", "", (), size, tensor.spans))]
        )
        matrix = stored.view(f"u{itemsize}").reshape(tensor.shape[1], -1)[:, columns.start : columns.stop]
        yield matrix.T.ravel().view(np.uint8)
        return
    buffer = np.empty(max(1, min(most or _BLOCK, tensor.nbytes) // unit) * unit, np.uint8)
    for path, spans in groupby(tensor.spans, key=lambda span: span[0]):
        with path.open("rb") as file:
            for _, start, nbytes in spans:
                file.seek(start)
                for done in range(0, nbytes, len(buffer)):
                    block = buffer[: nbytes - done]
                    if file.readinto(block.data) != len(block):
                        raise InputError(f"{path} was truncated while it was being read")
                    yield block


def as_floats(bits: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "BF16":  # which numpy lacks
        return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return bits.view(FLOATS[dtype])


def same_bytes(one: Tensor, other: Tensor) -> bool:
    alike = (one.dtype, one.shape) == (other.dtype, other.shape)
    return alike and all(map(np.array_equal, read_blocks(one), read_blocks(other)))


class Writer:
    """Writes the header at once, and then each tensor's blocks as they come."""

    def __init__(self, file: BinaryIO, tensors: Sequence[Tensor]) -> None:
        header: dict[str, Mapping[str, object]] = {"__metadata__": {"format": "pt"}}
        starts, end = {}, 0
        # The widest types go first, so that every tensor is aligned.
        for tensor in sorted(tensors, key=lambda t: -(t.nbytes // max(1, math.prod(t.shape)))):
            starts[tensor.name], end = end, end + tensor.nbytes
            offsets = [starts[tensor.name], end]
            header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        file.write(len(text).to_bytes(8, "little") + text)
        self._file, self._next = file, {name: 8 + len(text) + start for name, start in starts.items()}

    def append(self, name: str, block: np.ndarray) -> None:
        self._file.seek(self._next[name])
        self._file.write(block.data)
        self._next[name] += block.nbytes
