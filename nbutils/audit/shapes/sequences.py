"""Finds the batches that compile again though they add no signature.

A graph holds the order of its operations, and the Python numbers that they were given.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from nbutils.audit.locations import Locator, Place

_MAX_NUMBERS = 4  # a larger tensor is data


@dataclass(frozen=True)
class Change:
    """`kind` is "number", "sequence" inside a model, or "branch" outside."""

    kind: str
    place: Place
    batch: int


@dataclass
class _Batch:
    inputs: Hashable = None
    sequence: list[tuple[Any, bool]] = field(default_factory=list)  # each operation, and whether in a model
    numbers: set[int] = field(default_factory=set)  # hashes of those outside a model


def _numbers(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _numbers(value)
        elif isinstance(value, int | float) and value == value:  # each NaN has a hash of its own
            yield value


class Sequences:
    """It keeps hashes and only the last sequence, so that a long run needs little memory."""

    def __init__(self, locator: Locator) -> None:
        self.locator = locator
        self.changes: list[Change] = []
        self.outside: dict[Place, None] = {}  # the lines outside a model at which a number changes
        self._known: set[int] = set()
        self._previous: dict[Hashable, _Batch] = {}  # by model
        self._settled: dict[Hashable, tuple[int, Change | None]] = {}
        self._numbers_in_model: set[int] = set()

    def begin(self, batch: int, model: Hashable, call: Place, may_repeat: bool) -> None:
        """Only a batch that `may_repeat` an earlier one is compared. `call` is the line of its call."""
        self._batch, self._model, self._call, self.may_repeat = batch, model, call, may_repeat
        self._before, self._now = self._previous.get(model, _Batch()), _Batch()
        self._number: Change | None = None
        self._argument: Change | None = None
        self._divergence: Change | None = None
        self._outside: Place | None = None

    def add_call(self, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """`torch.compile` treats a number among a module's arguments as a constant, whatever its use."""
        numbers = tuple(_numbers([*args, *kwargs.values()]))
        key = hash((id(module), numbers))
        if numbers and key not in self._numbers_in_model and self.may_repeat:
            self._argument = self._argument or Change("number", self.locator.here(), self._batch)
        self._numbers_in_model.add(key)

    def add(self, op: Any, signature: int, args: Any, kwargs: dict[str, Any]) -> None:
        position, in_model = len(self._now.sequence), self.locator.depth > 0
        self._now.sequence.append((op, in_model))
        before = self._before.sequence[position] if position < len(self._before.sequence) else (None, False)
        if self.may_repeat and not self._divergence and before[0] is not op:
            kind = "sequence" if in_model or before[1] else "branch"
            self._divergence = Change(kind, self.locator.here(), self._batch)
        if (
            op is torch.ops.aten.lift_fresh.default
            and type(args[0]) is torch.Tensor
            and args[0].is_cpu
            and args[0].numel() <= _MAX_NUMBERS
        ):
            args = [args[0].tolist()]  # of torch.tensor(number)
        key = hash((signature, *_numbers(args), *_numbers(kwargs.values())))
        is_new = not (
            key in self._numbers_in_model or key in self._before.numbers or key in self._now.numbers
        )
        (self._numbers_in_model if in_model else self._now.numbers).add(key)
        if is_new and self.may_repeat and not self._number and (in_model or not self._outside):
            place = self.locator.here()
            if place.phase == "forward":
                self._number = Change("number", place, self._batch)
            elif place.phase == "other":
                self._outside = place

    def end(self, inputs: Hashable) -> None:
        """`inputs` stands for the shapes of the batch's inputs."""
        self._now.inputs, self._previous[self._model] = inputs, self._now
        sequence = hash(tuple(self._now.sequence))
        is_new = sequence not in self._known
        self._known.add(sequence)
        if not self.may_repeat:
            return
        change = self._new_sequence() if is_new else None
        # The first call for a shape may fill a cache, so the second differs. That counts if a later one does.
        usual, pending = self._settled.setdefault(inputs, (sequence, change))
        if sequence != usual:
            self.changes += filter(None, (pending, change))
            self._settled[inputs] = usual, None
        if self._outside and self._before.inputs == inputs and not self._divergence:
            self.outside[self._outside] = None
        if (number := self._number or self._argument) and not change:
            self.changes.append(number)

    def _new_sequence(self) -> Change | None:
        if self._divergence:  # an optimizer and a backward pass differ in their first steps
            return self._divergence if self._divergence.place.phase in ("forward", "other") else None
        missing = self._before.sequence[len(self._now.sequence) :]
        return Change("sequence" if missing and missing[0][1] else "branch", self._call, self._batch)
