"""Runs the call that is audited, and afterwards restores the model, its optimizer and the random state."""

import copy
import random
import sys
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from nbutils.audit.locations import Locator
from nbutils.audit.model_state import Move, copied, move_temporarily
from nbutils.audit.optimizers import Optimizers
from nbutils.audit.patching import patch
from nbutils.audit.rebound_tensors import restore_rebound_tensors
from nbutils.audit.undo_writes import UndoWrites
from nbutils.errors import InputError, InputTypeError
from nbutils.models.arguments import call_with_keywords, check_has_weights, describe_arguments
from nbutils.torch_internals import pytree

Run = Callable[[Any, Any], Any]


def _module_of(model: Any) -> torch.nn.Module:
    module = model if isinstance(model, torch.nn.Module) else getattr(model, "__self__", None)
    if not isinstance(module, torch.nn.Module):
        raise InputTypeError(
            f"model must be a torch.nn.Module or a method of one, not a {type(model).__name__}; "
            "for any other call, pass the module and run=lambda model, inputs: ..."
        )
    check_has_weights(module)
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise InputError("TorchScript has no Python lines to report: audit the module before scripting it")
    return module


@contextmanager
def same_random_state(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):  # torch imports it where it is installed
            stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        devices = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        yield


def _let_trainers_step(cleanup: ExitStack) -> None:
    """transformers' `training_step` needs an attribute that only `train` sets."""
    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    name = "current_gradient_accumulation_steps"
    if trainer and not hasattr(trainer, name):
        patch(trainer, name, 1, cleanup)


class Call:
    """`run(model, inputs)`, or else `model(**inputs)` without gradients."""

    def __init__(self, model: Any, run: Run | None) -> None:
        if run is not None and not callable(run):
            raise InputTypeError(f"run must be a function of (model, inputs), not a {type(run).__name__}")
        self.model, self.run, self.module = model, run, _module_of(model)
        self.locator = Locator(self.module)
        self.optimizers: Optimizers | None = None

    @property
    def devices(self) -> list[torch.device]:
        """The accelerators that the model is on."""
        tensors = chain(self.module.parameters(), self.module.buffers())
        return list(dict.fromkeys(tensor.device for tensor in tensors if not tensor.is_cpu))

    def check(self, inputs: Any, name: str = "inputs") -> None:
        if not self.run and not (isinstance(inputs, Mapping) and all(isinstance(key, str) for key in inputs)):
            raise InputTypeError(
                f"{name} must map the names of forward's arguments to their values, such as "
                f"{{'pixel_values': tensor}}; got a {type(inputs).__name__}. "
                f"{describe_arguments(self.model)}. With run=, it can be anything"
            )

    def __call__(self, inputs: Any) -> Any:
        with torch.set_grad_enabled(self.run is not None):
            return self.locator.call(self.run or call_with_keywords, self.model, inputs)

    def unseen(self) -> Iterator[str]:
        if self.run and not self.locator.calls:
            yield "the model: run called none of its modules"

    def prepare(self, device: torch.device, move: Move, undo_writes: UndoWrites, cleanup: ExitStack) -> None:
        """Moves the model until `cleanup` closes. Make each call inside the mode `undo_writes`."""
        cleanup.enter_context(same_random_state(device))
        cleanup.enter_context(torch.compiler.set_stance("force_eager"))
        cleanup.enter_context(torch.autograd.set_multithreading_enabled(False))  # or backward has no frames
        cleanup.callback(undo_writes.undo)
        if self.run:
            restore_rebound_tensors(self.run, cleanup)
            self.optimizers = Optimizers(self.module, move, cleanup)
            _let_trainers_step(cleanup)
        move_temporarily(self.module, move, cleanup)


def own_copy(inputs: Any, move: Move) -> Any:
    """Each call gets its own inputs, because a model may write to them, as it does to a key-value cache."""
    values = dict(inputs) if isinstance(inputs, Mapping) else {"": inputs}
    tensors = [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    # A caller who has placed some inputs means the rest to stay on the host, as sequence lengths must.
    placed = any(not tensor.is_cpu for tensor in tensors)

    def own(tensor: torch.Tensor) -> torch.Tensor:
        clone = tensor.detach().clone()
        moved = clone if placed and tensor.is_cpu else move(clone)
        return moved.requires_grad_(tensor.requires_grad)

    memo = {id(tensor): own(tensor) for tensor in tensors}
    values = {name: copied(value, own, memo) for name, value in values.items()}
    if isinstance(inputs, UserDict):  # transformers' batches, whose methods `run` may use
        inputs = copy.copy(inputs)
        inputs.data = values
        return inputs
    return values if isinstance(inputs, Mapping) else values[""]
