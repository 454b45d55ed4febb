"""Undoes writes to tensors that existed before the audit, such as weights and optimizer state."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from nbutils.audit.model_state import move_tensor_temporarily
from nbutils.pytorch.tracing import tensors_in, written_by
from nbutils.torch_internals import EagerMode, schema, storage_id
from torch.overrides import TorchFunctionMode

SET_DATA = torch.Tensor.data.__set__


@cache
def allocates(op: Any) -> bool:
    """`lift_fresh` is how a tensor from Python's or numpy's data first appears."""
    return op is torch.ops.aten.lift_fresh.default or not any(r.alias_info for r in schema(op).returns)


class UndoWrites(EagerMode):
    """Saves a tensor just before the first write to it, so that a forward pass copies no weights."""

    def __init__(self) -> None:
        super().__init__()
        self.made: set[int | None] = {None}
        self.saved: dict[tuple, tuple[torch.Tensor, torch.Tensor]] = {}
        self.replaced: list[tuple[torch.Tensor, torch.Tensor]] = []  # `set_` gives a tensor other memory

    def is_old(self, tensor: torch.Tensor) -> bool:
        return storage_id(tensor) not in self.made

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(op, args, kwargs or {})

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.overloadpacket is torch.ops.aten.set_ and self.is_old(args[0]):
            self.replaced.append((args[0], args[0].data))
        for target in written_by(op, args, kwargs):
            if self.is_old(target):
                layout = target.storage_offset(), target.shape, target.stride(), target.dtype
                view = storage_id(target), layout
                if view not in self.saved:
                    self.saved[view] = target.data, target.clone()
        result = op(*args, **kwargs)
        if allocates(op):
            self.made.update(map(storage_id, tensors_in([result])))
        return result

    def undo(self) -> None:
        with torch.inference_mode():
            for target, values in reversed(self.saved.values()):  # views may overlap
                target.copy_(values)
        for target, data in reversed(self.replaced):
            target.data = data


class UndoAssignments(TorchFunctionMode):
    """`tensor.data = ...` is no operation, so a dispatch mode does not see it."""

    def __init__(self, undo_writes: UndoWrites, cleanup: ExitStack) -> None:
        super().__init__()
        self.undo_writes, self.cleanup = undo_writes, cleanup
        self.saved: set[int] = set()

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == SET_DATA and id(args[0]) not in self.saved and self.undo_writes.is_old(args[0]):
            self.saved.add(id(args[0]))
            # A tensor of another class cannot be assigned back, so the whole tensor is exchanged.
            changes_class = type(args[0].data) is not type(args[1].data)
            move = (lambda _: args[1].detach()) if changes_class else (lambda same: same)
            move_tensor_temporarily(args[0], move, self.cleanup)
        return func(*args, **kwargs or {})
