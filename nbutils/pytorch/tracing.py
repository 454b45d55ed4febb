"""Reads torch's operations. This runs for each of them, so it avoids pytrees, which are slow."""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

SIZED_BY_VALUES = {
    *("nonzero", "masked_select", "bincount", "_unique", "_unique2", "unique_dim", "unique_consecutive"),
    *("unique_dim_consecutive", "repeat_interleave"),
}


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += tensors_in(value)
    return tensors


def reads_its_size(op: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the result's size is known only from the values. Indexing has rules of its own."""
    return op.overloadpacket.__name__ in SIZED_BY_VALUES and kwargs.get("output_size") is None


def is_mask(index: Any) -> bool:
    return isinstance(index, torch.Tensor) and index.dtype in (torch.bool, torch.uint8)


def is_foreign(op: Any) -> bool:
    """A library's own kernel, whose inside no mode sees."""
    return op.namespace not in ("aten", "prim", "profiler")


@cache
def _is_composite(op: Any) -> bool:
    """Asks the C++ dispatcher: the operator's own method counts Python kernels too, which crash here."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return op.namespace == "aten" and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


class EagerMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """An audit has turned compiling off, and shielding each operation from it again is slow."""
        return False


class Tracer(EagerMode):
    """Runs each operation, and then shows it to `record`."""

    def record(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Inference mode hands over `item` and `to` whole, rather than the operations that they stand for.
        if _is_composite(op):
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        result = op(*args, **kwargs)
        self.record(op, args, kwargs, result)
        return result
