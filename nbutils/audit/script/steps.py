"""Finds the steps of a script, by its optimizers or else by the calls of its models.

A step starts with a model's call, and lasts until the next step starts. So logging after `optimizer.step()`
belongs to the step that it logs, and the first step is left out whole.
"""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from nbutils.audit.placement.stand_in import on_device
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


class Steps:
    """`number` is the running step, which is 0 for the first. `finished` is the last whose work is done."""

    def __init__(
        self, on_restart: Callable[[], None], on_finish: Callable[[], None], on_start: Callable[[], None]
    ) -> None:
        self.on_restart, self.on_finish, self.on_start = on_restart, on_finish, on_start
        self.number, self.finished, self.has_optimizer = 0, -1, False
        self.name = ""  # of the optimizer or the model that marks the steps
        self.weight: torch.Tensor | None = None  # one of its weights, on a device if any is
        self._lead: int | None = None
        self._counts: Counter[int] = Counter()
        self._stepped: set[int] = set()  # the other optimizers, in this step
        self._depth, self._thread = 0, threading.get_ident()

    @property
    def is_between(self) -> bool:
        return self.finished == self.number

    def _restart(self, key: int, owner: Any, weights: list[torch.Tensor]) -> None:
        self._lead, self.name = key, type(owner).__name__ + (".step" if self.has_optimizer else "")
        self.weight = next(filter(on_device, weights), weights[0] if weights else None)
        self.number, self.finished = 0, -1
        self.on_restart()

    def _finish(self) -> None:
        self.finished = self.number
        self._stepped.clear()
        self.on_finish()

    def _start(self) -> None:
        self.on_start()
        self.number += 1

    def before_call(self, model: torch.nn.Module) -> None:
        """Without an optimizer, the model that is called most often marks the steps, as a denoiser does."""
        if self.has_optimizer:
            if self.is_between and torch.is_grad_enabled():
                self._start()
            return
        self._counts[id(model)] += 1
        if id(model) != self._lead:
            weights = list(model.parameters())
            rank = any(map(on_device, weights)), self._counts[id(model)]
            if rank <= (on_device(self.weight), self._counts[self._lead or 0]):
                return
            self._restart(id(model), model, weights)
        if self._counts[id(model)] > 1:
            self._finish()
            self._start()

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if threading.get_ident() == self._thread:
            self._depth += 1  # an optimizer may wrap another
            if self._depth == 1 and self.is_between and _key(optimizer) == self._lead:  # it called no model
                self._start()

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        """Of several optimizers, as in a GAN, the last to step ends the step."""
        if threading.get_ident() != self._thread:
            return
        self._depth -= 1
        if self._depth:
            return
        key = _key(optimizer)
        self._counts[key] += 1
        may_lead = self.finished < 1 and (self._counts[key] == 1 or key in self._stepped)
        if not self.has_optimizer or (may_lead and any(map(on_device, _weights(optimizer)))):
            self.has_optimizer = True
            self._restart(key, optimizer, _weights(optimizer))
        if key == self._lead or key in self._stepped:
            self._lead = key
            self._finish()
        else:
            self._stepped.add(key)

    def watch_optimizers(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(register_optimizer_step_pre_hook(self._before_step))
        cleanup.enter_context(register_optimizer_step_post_hook(self._after_step))


def _weights(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _key(optimizer: Optimizer) -> int:
    """An optimizer that is made again for the same weights is the same."""
    return next((id(group["params"][0]) for group in optimizer.param_groups if group["params"]), 0)
