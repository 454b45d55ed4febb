"""Says which operations are uploads or syncs, by the same rules on a real device and the stand-in."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from nbutils.audit.placement.hidden_reads import HIDDEN_READS, name_of, reads_inside
from nbutils.audit.placement.stand_in import INDEXING, on_device, on_host
from nbutils.pytorch.tracing import SIZED_BY_VALUES, is_mask, reads_its_size

_COUNT_BYTES = 8  # when a result's size depends on its values, the host waits for one int64
_READS = {
    "_local_scalar_dense": "item",
    "equal": "equal",
    "allclose": "allclose",
    "_linalg_check_errors": "linalg",
}


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _indexing_traffic(args: Any) -> Iterator[tuple[str, str, int]]:
    _, indices, *rest = args
    indices = [index for index in indices if index is not None]
    masks = [index for index in indices if on_device(index) and is_mask(index)]
    yield from (("upload", "index", _size(index)) for index in indices if on_host(index))
    value: Any = rest[0] if rest else None
    accumulate = any(rest[1:2])
    if on_host(value) and len(indices) == len(masks) == 1 and value.numel() == 1 and not accumulate:
        return  # with a scalar from the host, torch runs x[mask] = value as masked_fill_
    if on_host(value):
        yield "upload", "assignment", _size(value)
    yield from (("sync", "boolean indexing", _COUNT_BYTES) for _ in masks)


def traffic(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Iterator[tuple[str, str, int]]:
    """The kind, the name and the bytes of each event in one operation."""
    name = op.overloadpacket.__name__
    if name in ("_to_copy", "copy_"):
        source = args[name == "copy_"]
        if on_host(source) and on_device(result):
            yield "upload", "copy", _size(result if name == "_to_copy" else source)
        elif on_device(source) and on_host(result):
            yield "sync", "download", _size(source)
    elif reads_inside(op, args, kwargs):
        yield "sync", name_of(op), _COUNT_BYTES
    elif not args or not on_device(args[0]):
        return
    elif op.overloadpacket in INDEXING:
        yield from _indexing_traffic(args)
    elif name == "lift_fresh" and args[0].dim():  # a nested list, which torch has turned into an index
        yield "upload", "index", _size(result)
    elif name in _READS:
        yield "sync", _READS[name], 1 if isinstance(result, bool) else args[0].element_size()
    elif reads_its_size(op, kwargs):
        yield "sync", name.strip("_2"), _COUNT_BYTES


@cache
def may_be_traffic(op: Any) -> bool:
    names = {"_to_copy", "copy_", "lift_fresh", *_READS, *SIZED_BY_VALUES}
    return op.overloadpacket in INDEXING or op.overloadpacket.__name__ in names or name_of(op) in HIDDEN_READS
