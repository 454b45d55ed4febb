"""Treats the `device` variables and the tensors that `run` captures as being on the stand-in device.

Without an accelerator, a script's `device` variable is the CPU, and its tensors are on the CPU. Outside the
model, the audit treats both as if they were on the accelerator, and reports each line where it did so.
"""

import dis
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from itertools import accumulate
from types import CodeType
from typing import Any

import torch
from nbutils.audit.locations import TORCH, frames
from nbutils.audit.model_state import move_tensor_temporarily
from nbutils.audit.placement.device_alias import caller_is_torch
from nbutils.audit.placement.host_tensors import origin_of
from nbutils.audit.placement.recorder import Recorder
from nbutils.audit.placement.stand_in import DEVICE, HOST, PlacementError, StandInTensor, wrap
from nbutils.pytorch.tracing import tensors_in
from nbutils.torch_internals import parse_to
from torch.overrides import TorchFunctionMode

_MODULE_TO = os.path.join(TORCH, "nn", "modules", "module.py")
_READS = {getattr(torch.Tensor, name) for name in ("item", "tolist", "__bool__", "__int__", "__float__")}
_GET_DEVICE = torch.Tensor.device.__get__


@cache
def _has_cpu_literal(code: CodeType, offset: int) -> bool:
    """Whether the arguments of the call at `offset` have the text "cpu". It may have no source file."""
    steps = [step for step in dis.get_instructions(code) if step.offset <= offset][::-1]
    depths = accumulate(dis.stack_effect(step.opcode, step.arg, jump=False) for step in steps)
    count = next((index for index, depth in enumerate(depths) if depth >= 0), 0)  # back to the first argument
    return any(step.opname == "LOAD_CONST" and step.argval == "cpu" for step in steps[: count + 1])


class CapturedTensors(TorchFunctionMode):
    def __init__(self, recorder: Recorder, cleanup: ExitStack) -> None:
        super().__init__()
        self.recorder, self.cleanup = recorder, cleanup

    def _resolve_device(self, value: Any) -> Any:
        if not isinstance(value, str | torch.device) or value is HOST or str(value) != "cpu":
            return value
        caller = next((frame for frame in frames() if frame.f_code.co_filename != _MODULE_TO), None)
        if not caller or caller.f_code.co_filename.startswith(TORCH):
            return value
        if _has_cpu_literal(caller.f_code, caller.f_lasti) or self._is_in_the_model():
            return value
        self.recorder.note_unseen("whether a variable that holds the CPU means the device, as assumed here")
        return DEVICE

    def _is_in_the_model(self) -> bool:
        return self.recorder.locator.here().phase == "forward"

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _GET_DEVICE:  # this exact object always means the host
            return HOST if (device := func(*args)) == HOST else device
        kwargs = kwargs or {}
        if (
            func in _READS
            and not isinstance(args[0], StandInTensor)
            and not origin_of(args[0])
            and not caller_is_torch()
        ):
            self.recorder.note_unseen("a sync, if this tensor from before the audit is on the device")
        if func is torch.Tensor.to:
            args = tuple(map(self._resolve_device, args))
        if "device" in kwargs and func is not parse_to:
            kwargs = kwargs | {"device": self._resolve_device(kwargs["device"])}
        try:
            return func(*args, **kwargs)
        except PlacementError:
            on_host = [t for t in tensors_in([*args, *kwargs.values()]) if not isinstance(t, StandInTensor)]
            older = {id(tensor): tensor for tensor in on_host if not origin_of(tensor)}
            if not older or self._is_in_the_model():
                raise
        for tensor in older.values():
            move_tensor_temporarily(tensor, wrap, self.cleanup)
        self.recorder.note_unseen("whether the tensors that run closes over are on the device, as assumed")
        return func(*args, **kwargs)
