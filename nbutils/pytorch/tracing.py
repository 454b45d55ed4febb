"""Records the operations that torch runs, for the float16 check and both audits."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import torch
from nbutils.torch_internals import EagerMode, is_composite, run_composite, schema

SIZED_BY_VALUES = {
    *("nonzero", "masked_select", "bincount", "_unique", "_unique2", "unique_dim", "unique_consecutive"),
    *("unique_dim_consecutive", "repeat_interleave"),
}


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """Of an operation's arguments or results. This runs for each operation, and pytrees are slow."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += tensors_in(value)
    return tensors


@cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    """Batch norm writes to its running statistics without declaring it."""
    return [
        (position, formal.name)
        for position, formal in enumerate(schema(op).arguments)
        if (formal.alias_info and formal.alias_info.is_write) or formal.name.startswith("running_")
    ]


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if not (written := _written_arguments(op)):  # as for most operations
        return []
    return tensors_in(args[at] if at < len(args) else kwargs.get(name) for at, name in written)


def is_cache(value: Any) -> bool:
    """Whether it is one of transformers' key-value caches."""
    return hasattr(value, "get_seq_length")


def nested_tensors(value: Any, depth: int = 6, *, caches: bool = True) -> Iterator[torch.Tensor]:
    """The dense tensors in any object, such as a key-value cache."""
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided:
            yield value
    elif depth and not isinstance(value, torch.nn.Module | type) and (caches or not is_cache(value)):
        inside = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", ())
        for item in inside.values() if isinstance(inside, Mapping) else inside:
            yield from nested_tensors(item, depth - 1, caches=caches)


def reads_its_size(op: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the result's size is known only from the values. Indexing has rules of its own."""
    return op.overloadpacket.__name__ in SIZED_BY_VALUES and kwargs.get("output_size") is None


def is_mask(index: Any) -> bool:
    return isinstance(index, torch.Tensor) and index.dtype in (torch.bool, torch.uint8)


def is_custom_op(op: Any) -> bool:
    """A library's own kernel. No mode sees the operations inside it."""
    return op.namespace not in ("aten", "prim", "profiler")


class Tracer(EagerMode):
    """Runs each of torch's basic operations with `compute`, and then passes it to `record`."""

    def compute(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def record(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        pass

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode `linear`, `item` and `to` arrive before torch has decomposed them.
        if is_composite(op, args):
            with self:
                return run_composite(op, args, kwargs)
        result = self.compute(op, args, kwargs)
        self.record(op, args, kwargs, result)
        return result
