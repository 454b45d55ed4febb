"""Runs both audits on a script's steps, in one dispatch mode, and turns what they saw into findings."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from nbutils.audit.locations import Locator, Place, short_location
from nbutils.audit.placement.report import Event
from nbutils.audit.script.batches import Batches
from nbutils.audit.script.report import Finding
from nbutils.audit.script.simulation import StandInRecorder
from nbutils.audit.script.statements import statement_at
from nbutils.audit.script.steps import Steps
from nbutils.audit.script.tally import Tally, rate
from nbutils.audit.shapes.counter import ShapeCounter
from nbutils.audit.shapes.inputs import layout_of
from nbutils.models.arguments import argument_names
from nbutils.report import listed

_BUCKETS = 4
_KINDS = ("recompilation", "sync", "upload")  # the most costly first
_RARE = "Do it less often, or after the loop. If it has to stay, accept it with --baseline"


class ScriptRecorder(StandInRecorder):
    """`on_limit` is called when `limit` steps are complete."""

    def __init__(self, script: Path, limit: int, on_limit: Callable[[], None]) -> None:
        super().__init__(Locator())
        self.folder, self.limit, self.on_limit = script.parent, limit, on_limit
        self.tally, self.batches = Tally(), Batches(self.locator)
        self.steps = Steps(self._restart_steps, self.tally.commit, self._start_step)
        self.shapes = ShapeCounter(self.locator, counts_host=False)
        self._step_of_call: list[int] = []
        self._thread = threading.get_ident()

    def _restart_steps(self) -> None:
        self.tally.restart()
        self._step_of_call = [0] * len(self._step_of_call)

    def _start_step(self) -> None:
        if self.steps.number == self.limit:
            self.tally.commit()
            self.on_limit()

    @property
    def _is_past_limit(self) -> bool:
        return self.steps.number > self.limit

    def before_call(self, model: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.batches.note_inputs((args, kwargs))
        self.steps.before_call(model)
        if not self._is_past_limit:
            names = argument_names(model) if args else []
            inputs = {names[at] if at < len(names) else f"args[{at}]": value for at, value in enumerate(args)}
            self.shapes.begin(
                layout_of(inputs | kwargs), (id(model), model.training, torch.is_grad_enabled())
            )
            self.shapes.add_call(model, args, kwargs)
            self._step_of_call.append(self.steps.number)

    def record(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        super().record(op, args, kwargs, result)
        if threading.get_ident() == self._thread and not self._is_past_limit:
            self.shapes.record(op, args, kwargs, result)

    def add(self, event: Event, args: Any = (), result: Any = None) -> None:
        upload = self.batches.candidate(
            event, args, result, self.steps.is_between or not self.steps.has_optimizer
        )
        if (self.locator.calls or self.steps.has_optimizer) and not self._is_past_limit:
            self.tally.add(event, upload, self.steps.number)

    def _name(self, file: str) -> str:
        return (
            Path(file).relative_to(self.folder).as_posix()
            if Path(file).is_relative_to(self.folder)
            else Path(file).name
        )

    def _finding(self, place: Place, by_step: Counter[int], steps: int, **fields: str) -> Finding:
        is_inside = place.location != place.user_location
        per_step, text = rate(by_step, steps)
        if fields["kind"] != "recompilation" and len(by_step) * 2 <= steps:
            fields["cure"] = _RARE
        return Finding(
            location=f"{self._name(place.user_file)}:{place.user_line}",
            source=statement_at(place.user_file, place.user_line),
            library_location=short_location(place.file, place.line) if is_inside else "",
            library_source=statement_at(place.file, place.line) if is_inside else "",
            phase=place.phase,
            steps=len(by_step),
            per_step=round(per_step, 4),
            rate=text,
            accepted=False,
            **fields,
        )

    def _recompilations(self, steps: int) -> Iterator[Finding]:
        self.shapes.end()
        step_of = self._step_of_call
        counted = [call for call, step in enumerate(step_of) if 0 < step <= steps]
        # What prepares a batch runs before its call, so a new size shows there first, even a step earlier.
        preparing = {step_of[call] - early for call in self.shapes.with_new_inputs for early in (0, 1)} | {
            steps
        }
        for source, place in self.shapes.sources(
            _BUCKETS, range(counted[0], counted[-1] + 1) if counted else range(0)
        ):
            by_step = Counter(step_of[call] for call in source.batches)
            is_explained = (
                source.kind == "values" and place.phase == "other" and preparing.issuperset(by_step)
            )
            if not source.is_allowed and not is_explained:
                named = f"{source.cause}, in {source.name}" if source.kind == "input" else source.cause
                operation = (
                    source.kind
                    if source.place
                    else f"{'batch size' if source.is_first_axis else 'input'} {source.name}"
                )
                yield self._finding(
                    place,
                    by_step,
                    steps,
                    kind="recompilation",
                    operation=operation,
                    detail=named,
                    cure=source.cure,
                )

    def _lines(self, events: Iterable[Event]) -> str:
        return listed(
            sorted({f"line {event.user_line} of {self._name(event.user_file)}" for event in events})
        )

    def results(self, steps: int, after_loop: set[Event]) -> dict[str, Any]:
        batch = self.batches.among(self.tally.uploads, self.steps.has_optimizer)
        findings = list(self._recompilations(steps))
        for event, by_step in self.tally.totals(batch, of_batch=False):
            fields = {
                "kind": event.kind,
                "operation": event.operation,
                "detail": event.operation,
                "cure": event.cure,
            }
            findings.append(self._finding(event, by_step, steps, **fields))
        findings.sort(
            key=lambda one: (-one.steps, _KINDS.index(one.kind), bool(one.library_location), -one.per_step)
        )
        left_out = {
            "moving the batch": [event for event, _ in self.tally.totals(batch, of_batch=True)],
            "what happened only after the last step": after_loop,
        }
        return {
            "findings": list(map(vars, findings)),
            "not_counted": [
                f"{what}, on {self._lines(events)}" for what, events in left_out.items() if events
            ],
            "unseen": [*self.unseen, *self.shapes.unseen()],
        }
