"""A device for machines that have none: its tensors wrap CPU tensors, so its values are the CPU's.

Nothing is registered with torch, because a registered back end lasts for the process and takes over
`torch.accelerator`. Torch's kernels know the stand-in as `cpu:0`, which they tell apart from the host's
`cpu`. The model's code is shown `privateuseone`, so that it takes the branches meant for an accelerator.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

DEVICE = torch.device("cpu", 0)
_HOST = torch.device("cpu")
_aten = torch.ops.aten

INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_TAKE_HOST_TENSORS = (*INDEXING, _aten.copy_, _aten._pack_padded_sequence, _aten._ctc_loss)


class PlacementError(RuntimeError):
    """The model does something that a real accelerator refuses."""


class StandInTensor(torch.Tensor):
    values_on_host: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values: torch.Tensor) -> "StandInTensor":
        with torch.inference_mode(values.is_inference()):  # or autograd rejects a view of an older tensor
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
            )
        tensor.values_on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(op, args, kwargs or {})

    def __repr__(self) -> str:
        return repr(self.cpu())

    def __format__(self, spec: str) -> str:
        return format(self.cpu(), spec)

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError("numpy cannot read a tensor on an accelerator: call .cpu() first")
        return self.detach().cpu().numpy()


def wrap(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, on the stand-in. Sparse tensors have no such wrapper, and pass unwatched."""
    return StandInTensor(tensor) if tensor.layout == torch.strided else tensor


def unwrap(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.values_on_host if isinstance(tensor, StandInTensor) else tensor


def _refuse_host_operands(op: Any, tensors: list[torch.Tensor], args: Any) -> None:
    if op.overloadpacket in INDEXING and not isinstance(args[0], StandInTensor):
        raise PlacementError(
            "a tensor on the host is indexed by one on the device, which accelerators refuse"
        )
    if op.overloadpacket in _TAKE_HOST_TENSORS:
        return
    for tensor in tensors:
        on_host = not isinstance(tensor, StandInTensor) and tensor.layout == torch.strided
        if on_host and tensor.dim() and tensor.numel():
            raise PlacementError(
                f"{op.overloadpacket.__name__} mixes a device tensor with a host tensor of shape "
                f"{tuple(tensor.shape)}, which accelerators refuse: create that tensor with device=, "
                "or register it as a buffer"
            )


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    on_device = any(isinstance(tensor, StandInTensor) for tensor in tensors)
    if on_device:
        _refuse_host_operands(op, tensors, args)
    if kwargs.get("device") is not None:
        on_device = kwargs["device"] == DEVICE
        kwargs = {**kwargs, "device": _HOST} if on_device else kwargs
    plain_args, plain_kwargs = tree_map_only(StandInTensor, unwrap, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    written = {id(unwrap(tensor)): tensor for tensor in tensors} if op._schema.is_mutable else {}

    def place(values: torch.Tensor) -> torch.Tensor:
        tensor = written.get(id(values))
        if tensor is None:
            return wrap(values) if on_device else values
        if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):  # as after unsqueeze_
            tensor.data = wrap(values)
        return tensor

    if op.overloadpacket is _aten._pack_padded_sequence:  # its batch sizes belong on the host
        return place(result[0]), result[1]
    return tree_map_only(torch.Tensor, place, result)


class _Kernels(TorchDispatchMode):
    """Reaches what the tensor class cannot: operations whose inputs are all on the host."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(op, args, kwargs or {})


class Naming(TorchFunctionMode):
    """Translates between the name that the model sees and the one that the kernels use."""

    def __init__(self) -> None:
        super().__init__()
        self.shown = torch.device(torch._C._get_privateuse1_backend_name(), 0)

    def _inward(self, value: Any) -> Any:
        if isinstance(value, torch.device | str):
            return {self.shown.type: DEVICE, str(self.shown): DEVICE, "cpu:0": _HOST}.get(str(value), value)
        return value

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], StandInTensor):
            if func == torch.Tensor.device.__get__:
                return self.shown
            if func == torch.Tensor.is_cpu.__get__:
                return False
            if func == torch.Tensor.data.__set__:
                args[0].values_on_host = unwrap(args[1])
        if func in (torch.device, torch._C._nn._parse_to):  # their answers go back to the model's code
            return func(*args, **kwargs or {})
        args = tuple(map(self._inward, args))
        return func(*args, **{name: tree_map(self._inward, value) for name, value in (kwargs or {}).items()})


@contextmanager
def kernels() -> Iterator[None]:
    name = torch._C._get_privateuse1_backend_name()
    borrowed = not hasattr(torch, name)
    if borrowed:  # torch.autocast(x.device.type) asks the device's module for its dtypes
        setattr(torch, name, SimpleNamespace(get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16]))
    try:
        with _Kernels():
            yield
    finally:
        if borrowed:
            delattr(torch, name)
