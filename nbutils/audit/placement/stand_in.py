"""A simulated accelerator for machines that have none. Its tensors wrap CPU tensors.

Nothing is registered with torch, because a registered back end lasts for the process and takes over
`torch.accelerator`. Torch's kernels know the stand-in as `cpu:0`, which they tell apart from the host's
`cpu`.
"""

import copy
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from nbutils.audit.undo_writes import UndoWrites
from nbutils.errors import ExecutionError, InputTypeError
from nbutils.pytorch.tracing import tensors_in, written_by
from nbutils.torch_internals import (
    copy_view_flags,
    make_wrapper_subclass,
    no_torch_function,
    pytree,
    swap_tensors,
    untraced,
    without_torch_function,
)
from torch.overrides import handle_torch_function, has_torch_function

DEVICE = torch.device("cpu", 0)
HOST = torch.device("cpu")
_aten = torch.ops.aten

INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_TAKE_HOST_TENSORS = (*INDEXING, _aten.copy_, _aten._pack_padded_sequence, _aten._ctc_loss)


class PlacementError(ExecutionError):
    """The model does something that a real accelerator refuses. `tensor` is the one on the host."""

    def __init__(self, message: str, tensor: torch.Tensor | None = None) -> None:
        super().__init__(message)
        self.tensor = tensor


class StandInTensor(torch.Tensor):
    """After its audit, as when a global cache keeps it, it behaves like the CPU tensor that it wraps."""

    audits_running: ClassVar[list[int]] = []  # their threads
    used_in_threads = False
    values_on_host: torch.Tensor
    __torch_function__ = no_torch_function

    def __new__(cls, values: torch.Tensor) -> "StandInTensor":
        if values.is_inference() != torch.is_inference_mode_enabled():
            with torch.inference_mode(values.is_inference()):  # or autograd rejects a view of an older tensor
                return cls.__new__(cls, values)
        tensor = make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        if values.is_conj() or values.is_neg():
            copy_view_flags(values, tensor)
        tensor.values_on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if cls.audits_running:
            cls.used_in_threads |= threading.get_ident() not in cls.audits_running
            return run(op, args, kwargs or {})
        args, kwargs = pytree.tree_map_only(StandInTensor, unwrap, (args, kwargs or {}))
        return op(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.cpu())

    def __format__(self, spec: str) -> str:
        return format(self.cpu(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A checkpoint holds ordinary tensors. They share memory, so that tied weights stay tied."""
        self.cpu()  # for the recorder
        with untraced():
            plain = _like(self, self.values_on_host)
            plain.was_on_stand_in = True
            return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if has_torch_function((self,)):  # as torch's own does, so that a mode can take over
            return handle_torch_function(StandInTensor.__deepcopy__, (self,), self, memo)
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy({k: v for k, v in vars(self).items() if k != "values_on_host"}, memo))
        return twin

    def record_stream(self, stream: Any) -> None:
        """Prefetchers call this."""

    def data_ptr(self) -> int:
        """safetensors and transformers find tied weights by their address, and would drop all but one."""
        return self.values_on_host.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.values_on_host.untyped_storage()

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if self.audits_running and not force:
            raise InputTypeError("numpy cannot read a tensor on an accelerator: call .cpu() first")
        return self.detach().cpu().numpy()


def on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device != HOST


def on_host(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device == HOST


def wrap(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, on the stand-in. Sparse tensors have no such wrapper, and are not tracked."""
    return StandInTensor(tensor) if tensor.layout == torch.strided else tensor


def unwrap(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.values_on_host if isinstance(tensor, StandInTensor) else tensor


def _mapped(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    return type(value)([_mapped(change, item) for item in value]) if type(value) in (list, tuple) else value


def _check_operands(op: Any, from_host: list[torch.Tensor], args: Any, written: list[torch.Tensor]) -> None:
    if op.overloadpacket in INDEXING and not isinstance(args[0], StandInTensor):
        raise PlacementError(
            "a tensor on the host is indexed by a device tensor, which accelerators refuse", args[0]
        )
    if op.overloadpacket in _TAKE_HOST_TENSORS:
        return
    for tensor in from_host:
        is_number = not tensor.dim() and not any(tensor is target for target in written)
        if tensor.layout == torch.strided and tensor.numel() and not is_number:
            raise PlacementError(
                f"this mixes a device tensor with a host tensor of shape {tuple(tensor.shape)}, which "
                "accelerators refuse: create that tensor with device=, or register it as a buffer",
                tensor,
            )


def run(op: Any, args: Any, kwargs: dict[str, Any], undo_writes: UndoWrites | None = None) -> Any:
    if op is _aten.histc.default and not args[0].is_floating_point():  # only CUDA's kernel takes integers
        return run(op, (args[0].double(), *args[1:]), kwargs, undo_writes).to(args[0].dtype)
    tensors = tensors_in([*args, *kwargs.values()])
    from_host = [tensor for tensor in tensors if not isinstance(tensor, StandInTensor)]
    is_on_device = len(from_host) < len(tensors)
    written = written_by(op, args, kwargs)
    if is_on_device and from_host:
        _check_operands(op, from_host, args, written)
    if kwargs.get("device") is not None:
        is_on_device = kwargs["device"] == DEVICE
        kwargs = {**kwargs, "device": HOST} if is_on_device else kwargs
    plain_args, plain_kwargs = _mapped(unwrap, args), {k: _mapped(unwrap, v) for k, v in kwargs.items()}
    result = undo_writes.run(op, plain_args, plain_kwargs) if undo_writes else op(*plain_args, **plain_kwargs)

    def place(values: torch.Tensor) -> torch.Tensor:
        for tensor in written:
            if unwrap(tensor) is values:
                if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):  # as after unsqueeze_
                    with without_torch_function():
                        tensor.data = wrap(values)
                return tensor
        return wrap(values) if is_on_device else values

    if op.overloadpacket is _aten._pack_padded_sequence:  # its batch sizes belong on the host
        return place(result[0]), result[1]
    return _mapped(place, result)


class Kernels(UndoWrites):
    """Also handles operations whose inputs are all on the host, which the tensor class never sees.

    It undoes writes itself, because a separate mode would send each operation through the dispatcher again.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return run(op, args, kwargs or {}, self)


def _like(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(data.detach(), tensor.requires_grad)
    return data.detach().requires_grad_(tensor.requires_grad)


def _exchange(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """Keeps what an assignment to `data` keeps: the gradient, and attributes that libraries have set."""
    kept = {k: v for k, v in vars(tensor).items() if k not in ("values_on_host", "_is_param")}
    gradient = tensor.grad if tensor.is_leaf else None
    swap_tensors(tensor, new)
    vars(tensor).update(kept)
    if gradient is not None:
        assign_data(
            gradient, wrap(unwrap(gradient)) if isinstance(tensor, StandInTensor) else unwrap(gradient)
        )
        tensor.grad = gradient


def assign_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """`Module.to` moves a weight by assigning its `data`, which no kernel sees."""
    if torch.nn.parameter.is_lazy(tensor):  # it keeps its class, and moves when it gets its shape
        tensor.was_on_stand_in = isinstance(data, StandInTensor)
    elif isinstance(tensor, StandInTensor) and isinstance(data, StandInTensor):
        tensor.values_on_host = data.values_on_host
        tensor.data = data  # swapping would drop its gradient
    else:
        _exchange(tensor, _like(tensor, data))


def mark_audit_running(cleanup: ExitStack) -> None:
    StandInTensor.audits_running.append(threading.get_ident())
    StandInTensor.used_in_threads = False
    cleanup.callback(StandInTensor.audits_running.remove, threading.get_ident())
