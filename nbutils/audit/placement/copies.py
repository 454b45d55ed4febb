"""Makes torch's implicit copies explicit, because a dispatch mode cannot see them."""

from collections.abc import Callable
from typing import Any

import torch
from nbutils.audit.placement.recorder import Recorder
from nbutils.audit.placement.stand_in import HOST, StandInTensor, assign_data, on_device
from nbutils.audit.undo_writes import SET_DATA
from nbutils.torch_internals import default_device, dispatch_modes_enabled, pytree
from torch.overrides import TorchFunctionMode

_TO_NUMBER = (torch.Tensor.__float__, torch.Tensor.__int__, torch.Tensor.__index__)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)


def _downloaded(data: Any) -> Any:
    """Torch reads the tensors inside a list one by one, and no mode sees that."""
    if isinstance(data, list | tuple) and any(map(on_device, pytree.tree_leaves(data))):
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, data)
    return data


def _host_index(index: list) -> Any:
    is_flat = index and all(isinstance(item, int) for item in index)
    return torch.tensor(index, device=HOST) if is_flat else _downloaded(index)


def _from_data(func: Callable, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    """`torch.tensor(data, device=d)` and similar calls, as a host tensor and then a copy."""
    is_method = func is torch.Tensor.new_tensor
    data = args[is_method] if len(args) > is_method else kwargs.get("data", kwargs.get("obj"))
    if isinstance(data, torch.Tensor):
        return func(*args, **kwargs)
    options = {name: value for name, value in kwargs.items() if name != "requires_grad"}
    tensor = func(*map(_downloaded, args), **options | {"device": HOST})
    device = kwargs.get("device")
    if device is None:
        device = args[0].device if is_method else default_device() or HOST
    return tensor.to(device).requires_grad_(bool(kwargs.get("requires_grad")))


class ExplicitCopies(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FROM_DATA:
            return _from_data(func, args, kwargs)
        if func == SET_DATA and any(isinstance(tensor, StandInTensor) for tensor in args):
            return assign_data(*args)
        if func is torch.Tensor.new and on_device(args[0]):
            made = func(torch.empty(0, dtype=args[0].dtype), *map(_downloaded, args[1:]))
            has_data = len(args) == 2 and not isinstance(args[1], int | torch.Size)
            return made.to(args[0].device) if has_data else args[0].new_empty(made.shape)
        if func in _TO_NUMBER:  # torch.Tensor([x]) reads x with the dispatch modes turned off
            with dispatch_modes_enabled():
                return func(*args, **kwargs)
        if func in (torch.Tensor.tolist, torch.Tensor.__repr__) and on_device(args[0]):
            return func(args[0].cpu(), *args[1:], **kwargs)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            parts = args[1] if type(args[1]) is tuple else (args[1],)
            if any(isinstance(part, list) for part in parts):
                lists = [_host_index(part) if isinstance(part, list) else part for part in parts]
                args = (args[0], tuple(lists) if parts is args[1] else lists[0], *args[2:])
        if func is torch.nn.functional.one_hot and kwargs.get("num_classes", (*args, -1)[1]) > 0:
            with self.recorder.paused():  # only the CPU's kernel reads the indices to check them
                return func(*args, **kwargs)
        return func(*args, **kwargs)
