"""Runs a model twice, and records the second pass."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from nbutils.pytorch.devices import synchronize, torch_device
from nbutils.pytorch.placement import stand_in
from nbutils.pytorch.placement.borrow import Move, borrowed, copied
from nbutils.pytorch.placement.disguise import as_an_accelerator
from nbutils.pytorch.placement.recorder import ExplicitCopies, Recorder
from nbutils.pytorch.placement.report import PlacementReport
from torch.utils._pytree import tree_leaves


def _check(model: torch.nn.Module, inputs: Mapping[str, Any]) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
        raise TypeError(
            "inputs must map the names of forward's arguments to their values, such as "
            f"{{'pixel_values': tensor}}; got a {type(inputs).__name__}"
        )
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} has no shape yet: call the lazy model once before the audit")
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device, where it has no values: load the weights first")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ValueError("TorchScript has no Python lines to report: audit the module before scripting it")


def _choose_device(model: torch.nn.Module, device: str | torch.device | None) -> torch.device:
    if device is not None:
        return torch_device(device)
    in_use = {tensor.device for tensor in chain(model.parameters(), model.buffers()) if not tensor.is_cpu}
    if len(in_use) > 1:
        raise ValueError(f"the model is spread over {sorted(map(str, in_use))}: pass one of them as device")
    return in_use.pop() if in_use else torch_device()


def _own_copy(inputs: Mapping[str, Any], move: Move) -> dict[str, Any]:
    """Each pass gets its own inputs, because a model may write to them, as it does to a key-value cache."""
    tensors = [leaf for leaf in tree_leaves(dict(inputs)) if isinstance(leaf, torch.Tensor)]
    # A caller who has placed some inputs means the rest to stay on the host, as sequence lengths must.
    placed = any(not tensor.is_cpu for tensor in tensors)

    def own(tensor: torch.Tensor) -> torch.Tensor:
        clone = tensor.detach().clone()
        return clone if placed and tensor.is_cpu else move(clone)

    memo = {id(tensor): own(tensor) for tensor in tensors}
    return {name: copied(value, own, memo) for name, value in inputs.items()}


def _record(
    model: torch.nn.Module, inputs: Mapping[str, Any], device: torch.device, cpu_branches: bool = False
) -> PlacementReport:
    on_stand_in = device.type == "cpu"

    def move(tensor: torch.Tensor) -> torch.Tensor:
        return stand_in.wrap(tensor.cpu()) if on_stand_in else tensor.to(device)

    warm_up, measured = _own_copy(inputs, move), _own_copy(inputs, move)
    recorder = Recorder(model)
    fork_rng = partial(torch.random.fork_rng, [] if on_stand_in else [device], device_type=device.type)
    with ExitStack() as stack:  # each mode passes its operations on to those that were entered before it
        stack.enter_context(fork_rng())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(stand_in.running())
        stack.enter_context(borrowed(model, move))
        if on_stand_in:
            stack.enter_context(stand_in.Kernels())
            stack.enter_context(stand_in.DataAssignments())
        stack.enter_context(recorder)
        stack.enter_context(ExplicitCopies(recorder))
        if on_stand_in and not cpu_branches:
            stack.enter_context(as_an_accelerator())
        with fork_rng():
            recorder.watch(partial(model, **warm_up))
            synchronize(device)
        output = recorder.watch(partial(model, **measured))
        events, operations = list(recorder.events), recorder.operations
        synchronize(device)
    if on_stand_in:
        return PlacementReport("stand-in", events, operations, copied(output, stand_in.unwrap), cpu_branches)
    return PlacementReport(str(device), events, operations, output)


@torch.inference_mode(False)
@torch.no_grad()
def audit_placement(
    model: torch.nn.Module, inputs: Mapping[str, Any], device: str | torch.device | None = None
) -> PlacementReport:
    """Records each upload and each forced sync in one warmed-up `model(**inputs)`, without gradients.

    `device` defaults to the accelerator that the model is on, or else the best one present. The CPU has no
    host traffic, so it means the stand-in device. The model and the inputs are left as they were.
    """
    _check(model, inputs)
    chosen = _choose_device(model, device)
    try:
        return _record(model, inputs, chosen)
    except (RuntimeError, ImportError) as error:
        if chosen.type != "cpu" or isinstance(error, stand_in.PlacementError):
            raise
    # The model's branch for accelerators may need what the stand-in lacks: a kernel, or a generator.
    return _record(model, inputs, chosen, cpu_branches=True)
