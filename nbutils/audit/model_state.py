"""Moves a model's tensors in place, and registers callbacks that restore its whole state.

A plain deep copy would double the weights' memory, and would fail on modules that hold a lock or a
closure. So each module keeps its identity, and so does each weight, dict or list in it, because an
optimizer or a hook may refer to them. Only their contents are exchanged.
"""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from nbutils.torch_internals import preserve_version, swap_tensors, untraced
from torch.overrides import TorchFunctionMode

Move = Callable[[torch.Tensor], torch.Tensor]
CONTAINERS = (dict, OrderedDict, defaultdict, list)


class _CopyingTensorsWith(TorchFunctionMode):
    def __init__(self, move: Move) -> None:
        super().__init__()
        self.move = move

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.move(args[0]) if func.__name__ == "__deepcopy__" else func(*args, **kwargs or {})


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


def _restore_on_exit(tensor: torch.Tensor, cleanup: ExitStack) -> None:
    """For a tensor that does not move. It keeps its class, which may come from a quantizer or Habana."""
    if not tensor.is_inference():
        cleanup.enter_context(preserve_version(tensor))
        for name in ("grad", "requires_grad", "data"):
            cleanup.callback(setattr, tensor, name, getattr(tensor, name))
        tensor.grad = None if tensor.grad is None else tensor.grad.detach()  # Module.to would rewrite it


def move_tensor_temporarily(tensor: torch.Tensor, move: Move, cleanup: ExitStack) -> None:
    """Moves the tensor in place. `cleanup` moves it back, with its old gradient and version."""
    with untraced():
        data, gradient = tensor.data, tensor.grad if tensor.is_leaf else None
        if (moved := move(data)) is data:
            return _restore_on_exit(tensor, cleanup)
        with torch.inference_mode(moved.is_inference()):
            if isinstance(tensor, torch.nn.Parameter):
                moved = torch.nn.Parameter(moved, tensor.requires_grad)
            moved.requires_grad_(tensor.requires_grad)
        if gradient is not None and gradient.layout == torch.strided:
            moved.grad = move(gradient.data)
        vars(moved).update({name: value for name, value in vars(tensor).items() if name not in vars(moved)})
        swap_tensors(tensor, moved)
        cleanup.callback(swap_tensors, tensor, moved)
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if hooks := getattr(tensor, name):
                setattr(tensor, name, hooks)  # which attaches them to the new contents


def restore_contents(container: dict | list, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(contents)
    else:
        container.extend(contents)


def move_temporarily(model: torch.nn.Module, move: Move, cleanup: ExitStack) -> None:
    """Moves what `model.to()` would move. Tensors that are plain attributes stay where they are."""
    held = [
        (name, value, copy.copy(value))
        for module in model.modules()
        for name, value in [("", vars(module)), *vars(module).items()]
        if type(value) in CONTAINERS
    ]
    kept = [*model.modules(), *model.parameters(), *(container for _, container, _ in held)]
    memo = {id(value): value for value in kept}
    memo |= {id(buffer): move(buffer.detach().clone()) for buffer in model.buffers()}
    for name, container, contents in held:
        cleanup.callback(restore_contents, container, contents)
        if not name.endswith("_hooks"):  # a hook's owner may be large, such as a trainer
            for key, value in contents.items() if isinstance(contents, dict) else enumerate(contents):
                container[key] = copied(value, lambda tensor: tensor.detach().clone(), memo)
    for weight in model.parameters():
        move_tensor_temporarily(weight, move, cleanup)
