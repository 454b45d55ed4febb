"""Follows a run from batch to batch, and lists the sources of its recompilations."""

from collections import Counter
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from nbutils.audit.locations import Locator, Place
from nbutils.audit.shapes.inputs import Layout, input_sources
from nbutils.audit.shapes.report import Source
from nbutils.audit.shapes.sequences import Sequences
from nbutils.audit.shapes.signatures import Signatures
from nbutils.pytorch.tracing import Tracer


@dataclass
class _Calls:
    """Of one model."""

    place: Place
    layouts: dict[int, Layout] = field(default_factory=dict)  # by batch
    distinct: dict[frozenset, Layout] = field(default_factory=dict)


class ShapeCounter(Tracer):
    def __init__(self, locator: Locator, counts_host: bool) -> None:
        super().__init__()
        self.locator = locator
        self.signatures, self.sequences = Signatures(locator, counts_host), Sequences(locator)
        self.models: dict[Hashable, _Calls] = {}
        self.with_new_inputs: set[int] = set()
        self._inputs: Hashable = None

    def begin(self, layout: Layout, model: Hashable = None) -> None:
        """Starts a batch, which lasts until the next. Inputs are compared with those of the same `model`."""
        self.end()
        batch, combination = len(self.signatures.new_per_batch), frozenset(layout.items())
        if is_first := model not in self.models:
            self.models[model] = _Calls(self.locator.here())
        calls = self.models[model]
        is_new = combination not in calls.distinct
        calls.layouts[batch] = calls.distinct.setdefault(combination, layout)
        first = next(iter(calls.layouts.values()))
        changed = [torch.Size(form[0]) for name, form in layout.items() if is_new and form != first.get(name)]
        self.signatures.begin(is_first, is_new, changed)
        self.sequences.begin(batch, model, calls.place, may_repeat=not is_new)
        self._inputs = model, combination
        if is_new:
            self.with_new_inputs.add(batch)

    def end(self) -> None:
        if self._inputs:
            self.sequences.end(self._inputs)
        self._inputs = None

    def record(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if self._inputs and (signature := self.signatures.add(op, args, kwargs, result)) is not None:
            self.sequences.may_repeat &= not self.signatures.new_per_batch[-1]
            self.sequences.add(op, signature, args, kwargs)

    def add_call(self, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self._inputs:
            self.sequences.add_call(module, args, kwargs)

    def _input_sources(self, calls: _Calls, buckets: int, counted: Container[int]) -> Iterator[Source]:
        batches, added = [batch for batch in calls.layouts if batch in counted], self.signatures.inputs.added
        new = self.with_new_inputs - {min(calls.layouts)}
        counts = Counter({at: added[batch] for at, batch in enumerate(batches) if batch in new})
        for source in input_sources([calls.layouts[batch] for batch in batches], counts, buckets):
            yield replace(source, batches=[batches[at] for at in source.batches])

    def sources(self, buckets: int, counted: Container[int]) -> Iterator[tuple[Source, Place]]:
        """Each with its line, which for an input is the model's call. Only `counted` batches are sources."""
        for calls in self.models.values():
            yield from ((source, calls.place) for source in self._input_sources(calls, buckets, counted))
        found = {
            key: (origin.kind, origin.place, Counter(origin.added))
            for key, origin in self.signatures.lines.items()
        }
        for change in self.sequences.changes:
            key: tuple[str, ...] = change.place.location, change.place.user_location
            if change.kind != "branch" or found.get(key, ("branch",))[0] != "branch":
                key = *key, change.kind
            found.setdefault(key, (change.kind, change.place, Counter()))[2][change.batch] += 0
        for kind, place, added in found.values():
            if place and (batches := sorted(batch for batch in added if batch in counted)):
                signatures = sum(added[batch] for batch in batches)
                yield Source(kind, place.location, signatures, batches, place), place

    def unseen(self) -> Iterator[str]:
        for origin in self.signatures.lines.values():
            if origin.place and not origin.added and origin.kind == "values":
                yield f"other shapes at {origin.place.short_location}, which other values would give"
