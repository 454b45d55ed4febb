"""Makes the stand-in look like an accelerator to Python code.

The kernels know it as `cpu:0`. The model is shown `privateuseone`, so that it takes the branches meant for
an accelerator, and each use of that name, or of `cuda`, is translated back.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from nbutils.audit.locations import TORCH, frames
from nbutils.audit.placement.recorder import Recorder
from nbutils.audit.placement.stand_in import DEVICE, HOST, StandInTensor
from nbutils.torch_internals import custom_backend_name, parse_to
from torch.overrides import TorchFunctionMode

_KIND = custom_backend_name()
_SHOWN = torch.device(_KIND, 0)
_ALIASES = dict.fromkeys((_KIND, str(_SHOWN), "cuda", "cuda:0"), DEVICE) | {"cpu:0": HOST}


def _caller_is_torch() -> bool:
    return next((frame.f_code.co_filename for frame in frames()), TORCH).startswith(TORCH)


def _to_kernel_device(value: Any) -> Any:
    if not isinstance(value, torch.device | str):
        return value
    if value == DEVICE and _caller_is_torch():  # its clipping and optimizers get the name from the kernels
        return value
    return _ALIASES.get(str(value), value)


def _legacy_type(tensor: torch.Tensor, name: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`y.type(x.type())` moves y to the device of x."""
    if name is None and not kwargs and isinstance(tensor, StandInTensor):
        return tensor.type().replace("torch.", f"torch.{_KIND}.")
    if isinstance(name, str) and f".{_KIND}." in name:
        return tensor.to(DEVICE, torch.empty(0).type(name.replace(f".{_KIND}.", ".")).dtype)
    return tensor.type(*([name] if name is not None else []), *args, **kwargs)


class _DeviceAlias(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.device, parse_to):  # their results go back to the model's code
            return func(*args, **kwargs)
        if func == torch.Tensor.device.__get__ and isinstance(args[0], StandInTensor):
            # A checkpoint compares the devices that it read inside an operation and outside one.
            return DEVICE if sys._getframe(1).f_code.co_name == "_default_meta_extractor" else _SHOWN
        if func == torch.Tensor.is_cpu.__get__ and isinstance(args[0], StandInTensor):
            return False
        if func == torch.Tensor.is_cuda.__get__ and not _caller_is_torch():
            self.recorder.note_unseen("code that runs only on CUDA")
        if func is torch.Tensor.type:
            return _legacy_type(*args, **kwargs)
        if func is torch.Tensor.pin_memory:
            return args[0].clone()
        if func is torch.Tensor.cuda or (func is torch.Tensor.to and [*map(type, args[1:])] == [int]):
            return args[0].to(DEVICE)
        casting = torch.is_autocast_enabled(_KIND)
        with torch.autocast("cpu", torch.get_autocast_dtype(_KIND)) if casting else nullcontext():
            return func(
                *map(_to_kernel_device, args),
                **{name: _to_kernel_device(value) for name, value in kwargs.items()},
            )


def show_as_accelerator(recorder: Recorder, cleanup: ExitStack) -> None:
    if not hasattr(torch, _KIND):  # torch.autocast(x.device.type) asks the device's module for its dtypes
        module = SimpleNamespace(get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16])
        setattr(torch, _KIND, module)
        cleanup.callback(delattr, torch, _KIND)
    cleanup.enter_context(_DeviceAlias(recorder))
