"""Puts a caller's model on a device for a while, and gives it back as it was.

A plain deep copy would double the weights' memory, and would fail on modules that hold a lock or a
closure. So each module stays itself, and so does each dict or list that it holds, which a hook may
refer to. Only their contents are exchanged.
"""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Move = Callable[[torch.Tensor], torch.Tensor]


class _CopyingTensorsWith(TorchFunctionMode):
    def __init__(self, move: Move) -> None:
        super().__init__()
        self.move = move

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.move(args[0]) if func is torch.Tensor.__deepcopy__ else func(*args, **kwargs or {})


def copied(value: Any, move: Move, memo: dict[int, Any] | None = None) -> Any:
    """A deep copy whose tensors went through `move`. What cannot be copied is shared."""
    if value is None or isinstance(value, int | float | str):
        return value
    memo = {} if memo is None else memo
    known = len(memo)
    with suppress(Exception), _CopyingTensorsWith(move):
        return copy.deepcopy(value, memo)
    while len(memo) > known:  # the failed copy left half-built objects there
        memo.popitem()
    return value


class _UndoingWrites(TorchDispatchMode):
    """The borrowed weights share the caller's memory, so they are saved before anything writes to them."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        super().__init__()
        self.unwritten: dict[int, list[torch.Tensor]] = {}
        for weight in weights:
            self.unwritten.setdefault(weight.untyped_storage()._cdata, []).append(weight.data)
        self.saved: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for position, formal in enumerate(op._schema.arguments if op._schema.is_mutable else ()):
            if formal.alias_info and formal.alias_info.is_write:
                for target in tree_leaves(
                    args[position] if position < len(args) else kwargs.get(formal.name)
                ):
                    if isinstance(target, torch.Tensor) and target.layout == torch.strided:
                        weights = self.unwritten.pop(target.untyped_storage()._cdata, [])
                        self.saved += [(weight, weight.clone()) for weight in weights]
        return op(*args, **kwargs)

    def undo(self) -> None:
        with torch.inference_mode():
            for weight, values in self.saved:
                weight.copy_(values)


def _substitutes(model: torch.nn.Module, move: Move) -> dict[int, Any]:
    """What deepcopy should use in place of each module, weight and buffer."""
    memo: dict[int, Any] = {id(module): module for module in model.modules()}
    for weight in model.parameters():
        memo[id(weight)] = moved = torch.nn.Parameter(move(weight.data), weight.requires_grad)
        vars(moved).update({name: value for name, value in vars(weight).items() if name not in vars(moved)})
    for buffer in model.buffers():  # cloned, because batch norm writes to them without declaring it
        memo[id(buffer)] = move(buffer.detach().clone())
    return memo


def _refill(container: dict | list, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(contents)
    else:
        container.extend(contents)


@contextmanager
def borrowed(model: torch.nn.Module, move: Move) -> Iterator[None]:
    """Moves what `model.to()` would move. Tensors that are plain attributes stay where they are."""
    held = [
        (name, value)
        for module in model.modules()
        for name, value in [("", vars(module)), *vars(module).items()]
        if type(value) in (dict, OrderedDict, defaultdict, list)
    ]
    originals = [(name, container, copy.copy(container)) for name, container in held]
    memo = _substitutes(model, move) | {id(container): container for _, container in held}
    guard = _UndoingWrites([weight for weight in model.parameters() if weight.layout == torch.strided])
    try:
        for name, container, contents in originals:
            if not name.endswith("_hooks"):  # a hook's owner may be as large as a whole trainer
                for key, value in contents.items() if isinstance(contents, dict) else enumerate(contents):
                    container[key] = copied(value, lambda tensor: tensor.detach().clone(), memo)
        with guard:
            yield
    finally:
        guard.undo()
        for _, container, contents in originals:
            _refill(container, contents)
