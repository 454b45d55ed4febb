"""Makes the stand-in look like an accelerator to Python code.

The kernels know it as `cpu:0`. The model is shown another type, so that it takes the branches meant for an
accelerator, and each name of an accelerator that is absent is translated back.
"""

import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from nbutils.audit.locations import TORCH, caller_file
from nbutils.audit.patching import intercept, patch
from nbutils.audit.placement.stand_in import DEVICE, HOST, StandInTensor
from nbutils.torch_internals import custom_backend_name, parse_to
from torch.overrides import TorchFunctionMode

_KIND = custom_backend_name()
_GETTERS = {
    getattr(torch.Tensor, name).__get__: name for name in ("device", "is_cpu", "is_cuda", "is_xpu", "is_mps")
}
_MOVES = {torch.Tensor.cuda: "cuda", torch.Tensor.xpu: "xpu"}


def caller_is_torch() -> bool:
    return caller_file().startswith(TORCH)


class DeviceAlias(TorchFunctionMode):
    """`absent` lists the device types that mean the stand-in.

    With `note_unseen`, its type is `privateuseone`. Without, it is the first type that the code moves to.
    """

    def __init__(self, absent: Collection[str], note_unseen: Callable[[str], None] | None = None) -> None:
        super().__init__()
        self.absent, self.note_unseen = {_KIND, *absent}, note_unseen
        self.kind = _KIND

    @property
    def is_used(self) -> bool:
        return self.kind != _KIND

    def kernel_device(self, value: Any) -> Any:
        if not isinstance(value, torch.device | str):
            return value
        if (text := str(value)) == "cpu:0":  # torch's clipping and optimizers get the name from the kernels
            return value if caller_is_torch() else HOST
        if (kind := text.partition(":")[0]) not in self.absent:
            return value
        if not self.is_used and not self.note_unseen:
            self.kind = kind
        return DEVICE

    def _describe(self, attribute: str) -> Any:
        kind = self.kind if self.is_used and not caller_is_torch() else _KIND
        if attribute == "device":
            # A checkpoint compares the devices that it read inside an operation and outside one.
            is_checkpoint = sys._getframe(2).f_code.co_name == "_default_meta_extractor"
            return DEVICE if is_checkpoint else torch.device(kind, 0)
        if attribute == "is_cuda" and self.note_unseen and not caller_is_torch():
            self.note_unseen("code that runs only on CUDA")
        return attribute == f"is_{kind}"

    def _legacy_type(self, tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        """`y.type(x.type())` moves y to the device of x, and `y.type(torch.cuda.FloatTensor)` to CUDA."""
        if dtype is None and isinstance(tensor, StandInTensor):
            return tensor.type().replace("torch.", f"torch.{self.kind}.")
        name = f"{dtype.__module__}.{dtype.__name__}" if isinstance(dtype, type) else str(dtype)
        kind, _, name = name.removeprefix("torch.").rpartition(".")
        if kind in self.absent:
            return tensor.to(self.kernel_device(kind), getattr(torch, name).dtype)
        return tensor.type(dtype, *args, **kwargs)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.device, parse_to):  # their results go back to the model's code
            return func(*args, **kwargs)
        if func in _GETTERS and isinstance(args[0], StandInTensor):
            return self._describe(_GETTERS[func])
        if func is torch.Tensor.type:
            return self._legacy_type(*args, **kwargs)
        if _MOVES.get(func) in self.absent:
            return args[0].to(self.kernel_device(_MOVES[func]))
        if "cuda" in self.absent:  # the default accelerator
            if func is torch.Tensor.pin_memory:
                return args[0].clone()
            if func is torch.Tensor.to and len(args) > 1 and type(args[1]) is int:
                args = args[0], "cuda", *args[2:]
            if kwargs:
                kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
                kwargs |= {"device": "cuda"} if type(kwargs.get("device")) is int else {}
        translated = {name: self.kernel_device(value) for name, value in kwargs.items()}
        return func(*map(self.kernel_device, args), **translated)

    def _autocast(
        self, init: Callable, context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if device_type in self.absent:
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype(device_type)
        init(context, device_type, dtype, *args, **kwargs)

    def _is_autocast_enabled(self, original: Callable, device_type: str = "cuda") -> bool:
        return original("cpu" if device_type in self.absent else device_type)

    def _autocast_dtype(self, original: Callable, device_type: str) -> torch.dtype:
        return original(
            "cpu" if device_type in self.absent and torch.is_autocast_enabled("cpu") else device_type
        )

    def patch_torch(self, cleanup: ExitStack) -> None:
        if not hasattr(torch, _KIND):  # a checkpoint looks up its tensors' back end, and so does manual_seed
            backend = SimpleNamespace(
                is_available=lambda: False, _is_in_bad_fork=lambda: False, manual_seed_all=lambda seed: None
            )
            patch(torch, _KIND, backend, cleanup)
        intercept(torch.autocast, "__init__", self._autocast, cleanup)
        intercept(torch, "is_autocast_enabled", self._is_autocast_enabled, cleanup)
        intercept(torch, "get_autocast_dtype", self._autocast_dtype, cleanup)
