"""Undoes writes to tensors that existed before the audit, such as weights and optimizer state."""

from functools import cache
from typing import Any

import torch
from nbutils.pytorch.tracing import tensors_in, written_by
from nbutils.torch_internals import EagerMode, schema, storage_id


@cache
def _allocates(op: Any) -> bool:
    """`lift_fresh` is how a tensor from Python's or numpy's data first appears."""
    return op is torch.ops.aten.lift_fresh.default or not any(r.alias_info for r in schema(op).returns)


class UndoWrites(EagerMode):
    """Saves a tensor just before the first write to it, so that a forward pass copies no weights."""

    def __init__(self) -> None:
        super().__init__()
        self.made: set[int | None] = {None}
        self.saved: dict[tuple, tuple[torch.Tensor, torch.Tensor]] = {}

    def is_old(self, tensor: torch.Tensor) -> bool:
        return storage_id(tensor) not in self.made

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(op, args, kwargs or {})

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for target in written_by(op, args, kwargs):
            if self.is_old(target):
                layout = target.storage_offset(), target.shape, target.stride(), target.dtype
                view = storage_id(target), layout
                if view not in self.saved:
                    self.saved[view] = target.data, target.clone()
        result = op(*args, **kwargs)
        if _allocates(op):
            self.made.update(map(storage_id, tensors_in([result])))
        return result

    def undo(self) -> None:
        with torch.inference_mode():
            for target, values in reversed(self.saved.values()):  # views may overlap
                target.copy_(values)
