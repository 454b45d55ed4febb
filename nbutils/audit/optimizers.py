"""Saves and restores the optimizers, schedulers, gradient scalers and averages that `run` may step."""

import copy
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from nbutils.audit.locations import frames, owner_of
from nbutils.audit.model_state import CONTAINERS, Move, restore_contents
from nbutils.audit.patching import intercept
from nbutils.torch_internals import untraced
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

_DIFFUSERS = {
    "diffusers.training_utils": "EMAModel",
    "diffusers.schedulers.scheduling_utils": "SchedulerMixin",
}


def _with_subclasses(*kinds: type) -> set[type]:
    return set(kinds).union(*(_with_subclasses(*kind.__subclasses__()) for kind in kinds))


def _containers(value: Any, seen: set[int]) -> Iterator[dict | list]:
    if type(value) in CONTAINERS and id(value) not in seen:
        seen.add(id(value))
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from _containers(item, seen)


def _weights(owner: Any) -> list[torch.Tensor]:
    return [weight for group in vars(owner).get("param_groups", ()) for weight in group["params"]]


class _Snapshot:
    """Saves only Python containers and gradients. `UndoWrites` restores the values of tensors."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.contents = [(container, copy.copy(container)) for container in _containers(vars(owner), set())]
        self.gradients = [(weight, weight.grad) for weight in _weights(owner)]

    def restore(self, moved_ids: set[int]) -> None:
        for container, contents in self.contents:
            restore_contents(container, contents)
        for weight, gradient in self.gradients:
            if id(weight) not in moved_ids:
                weight.grad = gradient


class Optimizers:
    """Create it before the model is moved. `run` may use any optimizer, so all are found through `gc`."""

    def __init__(self, model: torch.nn.Module, move: Move, cleanup: ExitStack) -> None:
        others = [
            getattr(sys.modules[file], name) for file, name in _DIFFUSERS.items() if file in sys.modules
        ]
        diffusers_kinds = _with_subclasses(*others)
        kinds = _with_subclasses(Optimizer, LRScheduler, torch.amp.GradScaler) | diffusers_kinds
        self.snapshots = {id(o): _Snapshot(o) for o in gc.get_objects() if type(o) in kinds}
        self.moved_ids, self.move, self.thread = set(map(id, model.parameters())), move, threading.get_ident()
        self.stepped: set[int] = set()
        self.steps, self.saw_disabled_scaler = 0, False
        cleanup.callback(self._restore)
        for scaler in (s.owner for s in self.snapshots.values() if isinstance(s.owner, torch.amp.GradScaler)):
            vars(scaler).update({k: move(v.data) for k, v in vars(scaler).items() if torch.is_tensor(v)})
        cleanup.enter_context(register_optimizer_step_pre_hook(self._before_step))
        for kind in {type(snapshot.owner) for snapshot in self.snapshots.values()} & diffusers_kinds:
            if hasattr(kind, "step"):
                intercept(kind, "step", self._note_step, cleanup)

    def _note_step(self, step: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == self.thread:
            self.stepped.add(id(owner))
        return step(owner, *args, **kwargs)

    def restart_samplers(self) -> list[Any]:
        """Returns the diffusers schedulers that were set up before `run`. Most can run only once."""
        samplers = []
        for snapshot in self.snapshots.values():
            if id(snapshot.owner) in self.stepped and hasattr(snapshot.owner, "set_timesteps"):
                timesteps = snapshot.owner.timesteps
                snapshot.restore(self.moved_ids)
                samplers += [snapshot.owner] if snapshot.owner.timesteps is timesteps else []
        return samplers

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if threading.get_ident() != self.thread:
            return
        self.steps += 1
        if id(optimizer) in self.stepped:
            return
        self.stepped.add(id(optimizer))
        scalers = [owner for owner in map(owner_of, frames()) if isinstance(owner, torch.amp.GradScaler)]
        self.saw_disabled_scaler |= not all(scaler.is_enabled() for scaler in scalers)
        with untraced():
            if id(optimizer) not in self.snapshots:  # made during the audit, and perhaps kept after it
                self.snapshots[id(optimizer)] = _Snapshot(optimizer)
                self.snapshots[id(optimizer)].gradients.clear()
            self._move_state(optimizer)

    def _move_state(self, optimizer: Optimizer) -> None:
        """By the rule of `load_state_dict`: the step count stays on the host unless a kernel needs it."""
        for group in optimizer.param_groups:
            counts_on_device = group.get("fused") or group.get("capturable")
            for weight in group["params"]:
                state = optimizer.state.get(weight, {})
                for name, value in state.items():
                    is_elsewhere = isinstance(value, torch.Tensor) and value.device != weight.device
                    if is_elsewhere and (name != "step" or counts_on_device):
                        state[name] = self.move(value.data)

    def _restore(self) -> None:
        """Skips the optimizers of other models, which another thread may be training."""
        for snapshot in self.snapshots.values():
            optimizer = snapshot.owner
            while "optimizer" in vars(optimizer):  # a scheduler, or accelerate's wrapper
                optimizer = optimizer.optimizer
            is_ours = id(optimizer) in self.stepped or self.moved_ids & set(map(id, _weights(optimizer)))
            if is_ours or isinstance(optimizer, torch.amp.GradScaler):
                snapshot.restore(self.moved_ids)
