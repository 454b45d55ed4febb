"""Runs both audits on a script's steps, in one dispatch mode."""

import threading
from collections.abc import Callable
from itertools import chain, count
from typing import Any

import torch
from nbutils.audit.locations import Locator
from nbutils.audit.placement.report import Event
from nbutils.audit.script.batches import Batches
from nbutils.audit.script.simulation import StandInRecorder
from nbutils.audit.script.steps import Steps
from nbutils.audit.script.tally import Tally
from nbutils.audit.shapes.counter import ShapeCounter
from nbutils.audit.shapes.inputs import layout_of
from nbutils.models.arguments import argument_names


class ScriptRecorder(StandInRecorder):
    """`on_limit` is called at the start of each step past `limit`."""

    def __init__(self, limit: int, on_limit: Callable[[], None]) -> None:
        super().__init__(Locator())
        self.limit, self.on_limit = limit, on_limit
        self.tally, self.batches = Tally(), Batches(self.locator)
        self.steps = Steps(self._restart_steps, self.tally.commit, self._start_step)
        self.shapes = ShapeCounter(self.locator, counts_host=False)
        self.step_of_call: list[int] = []
        self.error: RuntimeError | None = None  # of an operation, since a model was last called
        self._thread = threading.get_ident()

    def _restart_steps(self) -> None:
        self.tally.restart()
        self.step_of_call = [0] * len(self.step_of_call)

    def _start_step(self) -> None:
        if self.steps.number >= self.limit:
            self.tally.commit()
            self.on_limit()

    @property
    def _is_past_limit(self) -> bool:
        return self.steps.number > self.limit

    def before_call(self, model: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.error = None
        self.batches.note_inputs((args, kwargs))
        self.steps.before_call(model)
        if not self._is_past_limit:
            names = chain(argument_names(model) if args else (), (f"args[{at}]" for at in count()))
            layout = layout_of(dict(zip(names, args, strict=False)) | kwargs)
            self.shapes.begin(layout, (id(model), model.training, torch.is_grad_enabled()))
            self.shapes.add_call(model, args, kwargs)
            self.step_of_call.append(self.steps.number)

    def compute(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return super().compute(op, args, kwargs)
        except RuntimeError as error:
            self.error = error if self.locator.calls else None
            raise

    def record(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        super().record(op, args, kwargs, result)
        if threading.get_ident() == self._thread and not self._is_past_limit:
            self.shapes.record(op, args, kwargs, result)

    def add(self, event: Event, args: Any = (), result: Any = None) -> None:
        is_between_steps = self.steps.is_between or not self.steps.has_optimizer
        upload = self.batches.candidate(event, args, result, is_between_steps)
        if (self.locator.calls or self.steps.has_optimizer) and not self._is_past_limit:
            self.tally.add(event, upload, self.steps.number)
