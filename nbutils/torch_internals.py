"""Every private torch name that nbutils calls, so that a new torch release is checked in one file."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
import torch.utils._device
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _python_dispatch, _pytree

_C = torch._C

pytree = _pytree
TorchDispatchMode = _python_dispatch.TorchDispatchMode
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
disable_dynamo = torch._disable_dynamo
without_torch_function = _C.DisableTorchFunction
without_subclass_torch_function = _C.DisableTorchFunctionSubclass
no_torch_function = _C._disabled_torch_function_impl
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
preserve_version = torch.autograd._unsafe_preserve_version_counter
parse_to = _C._nn._parse_to
custom_backend_name = _C._get_privateuse1_backend_name
is_in_func_transform = _C._are_functorch_transforms_active
is_func_tensor = _C._functorch.is_functorch_wrapped_tensor
_is_jit_tracing = getattr(_C, "_is_tracing", bool)
DataLoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
has_amx = torch.cpu._is_amx_tile_supported
DEFAULT_DEVICE_FILE = torch.utils._device.__file__  # whose mode passes each call on
LIBRARY_FILE = _C.__file__


class EagerMode(TorchDispatchMode):  # type: ignore[misc, valid-type]
    """For code that runs with compiling turned off, where hiding each operation from Dynamo is only slow."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def schema(op: Any) -> Any:
    return op._schema


@cache
def _has_composite_kernel(op: Any) -> bool:
    """Asks the C++ dispatcher: the operator's own method counts Python kernels too, which crash here."""
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    return op.namespace == "aten" and has_kernel(op.name(), "CompositeImplicitAutograd")


def is_composite(op: Any, args: Any) -> bool:
    """Whether the device has no kernel for this operator, and runs it as other operators."""
    if not _has_composite_kernel(op):
        return False
    device = args[0].device.type if args and isinstance(args[0], torch.Tensor) else "cpu"
    return not _C._dispatch_has_kernel_for_dispatch_key(op.name(), _C._dispatch_key_for_device(device))


def run_composite(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@contextmanager
def untraced() -> Iterator[None]:
    """No mode and no tensor subclass sees the operations in this block."""
    with _C.DisableTorchFunction(), _python_dispatch._disable_current_modes(), torch.inference_mode(False):
        yield


@contextmanager
def dispatch_modes_enabled() -> Iterator[None]:
    """For code that torch calls with the dispatch modes turned off."""
    exclude = _C._SetExcludeDispatchKeyGuard
    with exclude(_C.DispatchKey.Python, False), exclude(_C.DispatchKey.PythonTLSSnapshot, False):
        yield


@contextmanager
def function_modes_in_backward() -> Iterator[None]:
    """Torch runs a backward pass outside the function modes, and with it hooks and checkpointed layers."""
    modes, thread = _get_current_function_mode_stack(), threading.get_ident()
    run_backward = torch.autograd._engine_run_backward

    def run_in_modes(*args: Any, **kwargs: Any) -> Any:
        missing = modes[len(_get_current_function_mode_stack()) :] if threading.get_ident() == thread else []
        with ExitStack() as stack:
            for mode in missing:
                _C._push_on_torch_function_stack(mode)
                stack.callback(_C._pop_torch_function_stack)
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = run_in_modes
    try:
        yield
    finally:
        torch.autograd._engine_run_backward = run_backward


def is_backward() -> bool:
    return _C._current_graph_task_id() != -1


def backward_node_name() -> str:
    node = _C._current_autograd_node()
    return node.name() if node else ""


def is_in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_plain_inference() -> bool:
    """No gradients of any kind, no transform and no tracing."""
    return not (torch.is_grad_enabled() or is_in_forward_ad() or is_in_func_transform() or _is_jit_tracing())


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether it stands for a tensor in a graph that is being compiled or exported."""
    return isinstance(tensor, FakeTensor | FunctionalTensor)


def is_compiled(module: torch.nn.Module) -> bool:
    return hasattr(module, "_orig_mod") or bool(module._compiled_call_impl)


def maybe_mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    import torch._dynamo  # which takes a second

    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def default_device() -> torch.device | None:
    return torch.utils._device.CURRENT_DEVICE


def storage_id(tensor: torch.Tensor) -> int | None:
    return _C._storage_id(tensor) if _C._has_storage(tensor) else None


def version(tensor: torch.Tensor) -> int:
    """Goes up with each change in place."""
    return tensor._version


def copy_view_flags(source: torch.Tensor, target: torch.Tensor) -> None:
    _C._set_conj(target, source.is_conj())
    _C._set_neg(target, source.is_neg())


def swap_tensors(one: torch.Tensor, other: torch.Tensor) -> None:
    """`torch.utils.swap_tensors` refuses a weight that a live loss refers to, or corrupts that loss."""
    torch.clear_autocast_cache()  # its weak references would block the swap
    _C._swap_tensor_impl(one, other)
    one.__class__, other.__class__ = other.__class__, one.__class__
    one.__dict__, other.__dict__ = other.__dict__, one.__dict__
