"""The public `audit_placement` function: runs a call twice, and records the second run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from nbutils.audit.call import Call, Run, own_copy, same_random_state
from nbutils.audit.model_state import copied
from nbutils.audit.placement import stand_in
from nbutils.audit.placement.captured_tensors import CapturedTensors
from nbutils.audit.placement.copies import ExplicitCopies
from nbutils.audit.placement.device_alias import DeviceAlias
from nbutils.audit.placement.recorder import Recorder
from nbutils.audit.placement.report import PlacementReport
from nbutils.audit.undo_writes import UndoAssignments, UndoWrites
from nbutils.errors import InputError
from nbutils.pytorch.devices import ACCELERATORS, synchronize, torch_device
from nbutils.torch_internals import function_modes_in_backward, is_compiled


def _choose_device(call: Call, device: str | torch.device | None) -> torch.device:
    if device is not None:
        return torch_device(device)
    in_use = call.devices
    if len(in_use) > 1:
        raise InputError(f"the model is spread over {sorted(map(str, in_use))}: pass one of them as device")
    return in_use[0] if in_use else torch_device()


def _unseen(call: Call, recorder: Recorder, stepped: bool) -> Iterator[str]:
    yield from call.unseen()
    if recorder.saw_backward and not stepped:
        yield "an optimizer's step: none was taken"
    if call.optimizers and call.optimizers.saw_disabled_scaler:
        yield "the gradient scaler, which is turned off here. Turned on, it waits once in each step"
    if stand_in.StandInTensor.used_in_threads:
        yield "the work of other threads"
    if any(map(is_compiled, call.module.modules())):
        yield "what torch.compile makes of the model, which ran uncompiled"
    yield from recorder.unseen


def _record(call: Call, inputs: Any, device: torch.device, cpu_branches: bool = False) -> PlacementReport:
    on_stand_in = device.type == "cpu"

    def move(tensor: torch.Tensor) -> torch.Tensor:
        return stand_in.wrap(tensor.cpu()) if on_stand_in else tensor.to(device)

    warm_up, measured = own_copy(inputs, move), own_copy(inputs, move)
    recorder = Recorder(call.locator)
    undo_writes = stand_in.Kernels() if on_stand_in else UndoWrites()
    with ExitStack() as cleanup, ExitStack() as modes:
        stand_in.mark_audit_running(cleanup)
        call.prepare(device, move, undo_writes, cleanup)
        call.locator.watch_calls(cleanup)
        recorder.watch_waits(modes)
        # Each mode passes its operations on to those that were entered before it.
        modes.enter_context(undo_writes)
        modes.enter_context(recorder)
        modes.enter_context(ExplicitCopies(recorder))
        modes.enter_context(UndoAssignments(undo_writes, cleanup))
        if on_stand_in and call.run:
            modes.enter_context(CapturedTensors(recorder, cleanup))
        if on_stand_in and not cpu_branches:
            modes.enter_context(DeviceAlias(ACCELERATORS, recorder.note_unseen)).patch_torch(modes)
        modes.enter_context(function_modes_in_backward())
        with same_random_state(device):
            call(warm_up)
            synchronize(device)
        samplers = call.optimizers.restart_samplers() if call.optimizers else []
        samplers = [sampler for sampler in samplers if on_stand_in and torch.is_tensor(sampler.timesteps)]
        for sampler in samplers:
            sampler.timesteps = move(sampler.timesteps)
        recorder.restart()
        steps_before = call.optimizers and call.optimizers.steps
        output = call(measured)
        modes.close()
        synchronize(device)
        stepped = bool(call.optimizers and call.optimizers.steps != steps_before)
        unseen = list(_unseen(call, recorder, stepped))
        unseen += [
            f"whether the timesteps of {type(s).__name__} are on the device, as assumed" for s in samplers
        ]
        if on_stand_in or call.run:  # the output may include a weight, which is about to be restored
            output = copied(output, lambda tensor: stand_in.unwrap(tensor).detach().clone())
    called = "call of run" if call.run else "forward pass"
    if not call.run and call.model is not call.module:
        called = f"call of {getattr(call.model, '__name__', 'the method')}"
    name = "stand-in" if on_stand_in else str(device)
    return PlacementReport(name, recorder.events, recorder.operations, output, cpu_branches, called, unseen)


@torch.inference_mode(False)
@torch.no_grad()
def audit_placement(
    model: torch.nn.Module | Callable[..., Any],
    inputs: Any,
    device: str | torch.device | None = None,
    *,
    run: Run | None = None,
) -> PlacementReport:
    """Records each upload and each forced sync in one warmed-up `model(**inputs)`, without gradients.

    `model` may be a module's method, such as `generate`. `run(model, inputs)` replaces the call, and may
    do a complete training step, twice. The model, its optimizer and the inputs are left as they were.

    `device` defaults to the accelerator that the model is on, or else the best one present. The CPU has no
    host traffic, so it means the stand-in device.
    """
    call = Call(model, run)
    call.check(inputs)
    chosen = _choose_device(call, device)
    try:
        return _record(call, inputs, chosen)
    except (RuntimeError, ImportError) as error:
        if chosen.type != "cpu" or isinstance(error, stand_in.PlacementError):
            raise
    # The model's branch for accelerators may need what the stand-in lacks: a kernel, or a generator.
    return _record(call, inputs, chosen, cpu_branches=True)
