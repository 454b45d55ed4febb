"""Decides which operations are uploads or syncs. The same rules watch a real device and the stand-in."""

import linecache
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any

import torch
import torch.utils._device
from nbutils.pytorch.placement.report import Event
from nbutils.pytorch.placement.stand_in import HOST, INDEXING
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten
_COUNT_BYTES = 8  # when a result's size depends on its values, the host waits for one int64
_OURS = os.path.dirname(__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep

_SIZED_BY_VALUES = {
    *("nonzero", "masked_select", "bincount", "_unique", "_unique2", "unique_dim", "unique_consecutive"),
    *("unique_dim_consecutive", "repeat_interleave"),
}
_READS = {
    "_local_scalar_dense": "item",
    "equal": "equal",
    "allclose": "allclose",
    "_linalg_check_errors": "linalg",
}
_TO_NUMBER = (torch.Tensor.__float__, torch.Tensor.__int__, torch.Tensor.__index__)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)


def _on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device != HOST


def _on_host(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device == HOST


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _indexing_traffic(args: Any) -> Iterator[tuple[str, str, int]]:
    _, indices, *rest = args
    indices = [index for index in indices if index is not None]
    masks = [index for index in indices if _on_device(index) and index.dtype in (torch.bool, torch.uint8)]
    yield from (("upload", "index", _size(index)) for index in indices if _on_host(index))
    value: Any = rest[0] if rest else None
    accumulate = any(rest[1:2])
    if _on_host(value) and len(indices) == len(masks) == 1 and value.numel() == 1 and not accumulate:
        return  # with a scalar from the host, torch runs x[mask] = value as masked_fill_
    if _on_host(value):
        yield "upload", "assignment", _size(value)
    yield from (("sync", "boolean indexing", _COUNT_BYTES) for _ in masks)


def _traffic(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Iterator[tuple[str, str, int]]:
    """The kind, the name and the bytes of each event in one operation."""
    name = op.overloadpacket.__name__
    if name in ("_to_copy", "copy_"):
        source = args[name == "copy_"]
        if _on_host(source) and _on_device(result):
            yield "upload", "copy", _size(result if name == "_to_copy" else source)
        elif _on_device(source) and _on_host(result):
            yield "sync", "download", _size(source)
    elif not args or not _on_device(args[0]):
        return
    elif op.overloadpacket in INDEXING:
        yield from _indexing_traffic(args)
    elif name == "lift_fresh" and args[0].dim():  # a nested list, which torch has turned into an index
        yield "upload", "index", _size(result)
    elif name in _READS:
        yield "sync", _READS[name], 1 if isinstance(result, bool) else args[0].element_size()
    elif name in _SIZED_BY_VALUES and kwargs.get("output_size") is None:
        yield "sync", name.strip("_2"), _COUNT_BYTES


@cache
def _is_composite(op: Any) -> bool:
    """Asks the C++ dispatcher: the operator's own method counts Python kernels too, which crash here."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return op.namespace == "aten" and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


def _callers() -> Iterator[FrameType]:
    """The frames of the model's code, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not Recorder.watch.__code__:
        if not frame.f_code.co_filename.startswith(_OURS):
            yield frame
        frame = frame.f_back


class Recorder(TorchDispatchMode):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.names = {id(module): name or type(module).__name__ for name, module in model.named_modules()}
        self.events: list[Event] = []
        self.operations = 0
        self.muted = False

    def watch(self, forward: Callable[[], Any]) -> Any:
        self.events, self.operations = [], 0
        return forward()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Inference mode hands over `item` and `to` whole, rather than the operations that they stand for.
        if _is_composite(op):
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        result = op(*args, **kwargs)
        self.operations += 1
        for kind, operation, nbytes in () if self.muted else _traffic(op, args, kwargs, result):
            if nbytes:
                self._record(kind, operation, nbytes)
        return result

    def _record(self, kind: str, operation: str, nbytes: int) -> None:
        frames = list(_callers())
        owners = [frame for frame in frames if id(frame.f_locals.get("self")) in self.names]
        outside_torch = [frame for frame in frames if not frame.f_code.co_filename.startswith(_TORCH)]
        frame = (outside_torch or owners)[0]
        file, line = frame.f_code.co_filename, frame.f_lineno
        module = self.names[id(owners[0].f_locals["self"])]
        source = linecache.getline(file, line, frame.f_globals).strip()
        self.events.append(Event(kind, operation, nbytes, file, line, source, module))

    @contextmanager
    def muting(self) -> Iterator[None]:
        self.muted = True
        try:
            yield
        finally:
            self.muted = False


def _downloaded(data: Any) -> Any:
    """Torch reads the tensors inside a list one by one, out of any mode's sight."""
    if isinstance(data, list | tuple) and any(map(_on_device, tree_leaves(data))):
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, data)
    return data


def _host_index(index: list) -> Any:
    is_flat = index and all(isinstance(item, int) for item in index)
    return torch.tensor(index, device=HOST) if is_flat else _downloaded(index)


def _from_data(func: Callable, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    """`torch.tensor(data, device=d)` and its relatives, as a tensor on the host and then a copy."""
    is_method = func is torch.Tensor.new_tensor
    data = args[is_method] if len(args) > is_method else kwargs.get("data", kwargs.get("obj"))
    if isinstance(data, torch.Tensor):
        return func(*args, **kwargs)
    options = {name: value for name, value in kwargs.items() if name != "requires_grad"}
    tensor = func(*map(_downloaded, args), **options | {"device": HOST})
    device = kwargs.get("device")
    if device is None:
        device = args[0].device if is_method else torch.utils._device.CURRENT_DEVICE or HOST
    return tensor.to(device).requires_grad_(bool(kwargs.get("requires_grad")))


class ExplicitCopies(TorchFunctionMode):
    """Spells out the copies that torch makes where a dispatch mode cannot see them."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FROM_DATA:
            return _from_data(func, args, kwargs)
        if func is torch.Tensor.new and _on_device(args[0]):
            made = func(torch.empty(0, dtype=args[0].dtype), *map(_downloaded, args[1:]))
            has_data = len(args) == 2 and not isinstance(args[1], int | torch.Size)
            return made.to(args[0].device) if has_data else args[0].new_empty(made.shape)
        if func in _TO_NUMBER:  # torch.Tensor([x]) reads x with the dispatch modes turned off
            keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
            with exclude(keys.Python, False), exclude(keys.PythonTLSSnapshot, False):
                return func(*args, **kwargs)
        if func in (torch.Tensor.tolist, torch.Tensor.__repr__) and _on_device(args[0]):
            return func(args[0].cpu(), *args[1:], **kwargs)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            parts = args[1] if type(args[1]) is tuple else (args[1],)
            if any(isinstance(part, list) for part in parts):
                lists = [_host_index(part) if isinstance(part, list) else part for part in parts]
                args = (args[0], tuple(lists) if parts is args[1] else lists[0], *args[2:])
        if func is torch.nn.functional.one_hot and kwargs.get("num_classes", (*args, -1)[1]) > 0:
            with self.recorder.muting():  # only the CPU's kernel reads the indices to check them
                return func(*args, **kwargs)
        return func(*args, **kwargs)
