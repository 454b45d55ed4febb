"""Counts the signatures that each batch adds, and traces each to the cause of its new shapes."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from nbutils.audit.locations import Locator, Place
from nbutils.audit.placement.stand_in import on_device
from nbutils.pytorch.tracing import is_custom_op, is_mask, reads_its_size, tensors_in
from nbutils.torch_internals import pytree

_aten = torch.ops.aten


@dataclass(eq=False)
class Origin:
    """Where new shapes start. `kind` is "input", "values", "growth" or "branch"."""

    kind: str
    place: Place | None = None
    added: Counter[int] = field(default_factory=Counter)  # signatures, by batch


def _is_sized_by_values(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if op.overloadpacket is _aten.index:
        return any(map(is_mask, args[1]))
    return reads_its_size(op, kwargs)


def _sizes(shapes: list[torch.Size]) -> set[int]:
    return {size for shape in shapes for size in shape}


class Signatures:
    """A signature is an operation, with the shapes and dtypes of its operands and results."""

    def __init__(self, locator: Locator, counts_host: bool) -> None:
        self.locator, self.counts_host = locator, counts_host
        self.new_per_batch: list[int] = []
        self.inputs = Origin("input")
        self.lines: dict[tuple[str, ...], Origin] = {}
        self.foreign: set[str] = set()
        self._known: set[int] = set()  # hashes, so that a long run keeps little
        self._first_batch_of_shape: dict[torch.Size, int] = {}
        self._first_batch_of_line: dict[tuple, int] = {}
        self._first_read: dict[Any, int] = {}
        self._joined: dict[tuple, int] = {}

    def begin(self, is_first: bool, has_new_inputs: bool, changed: list[torch.Size]) -> None:
        """Starts a batch. Signatures of a model's first have no origin, unless one is detected in it."""
        self.batch, self.is_first = len(self.new_per_batch), is_first
        self.new_per_batch.append(0)
        self._default = self._latest = self.inputs if has_new_inputs and not is_first else None
        self._by_shape: dict[torch.Size, Origin] = dict.fromkeys(changed, self.inputs)
        self._by_size: dict[int, Origin] = {}
        self._read: dict[int, Place] = {}

    def add(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int | None:
        """Returns the operation's signature, or None if it does not count."""
        operands, results = tensors_in([*args, *kwargs.values()]), tensors_in([result])
        tensors = operands + results
        if op is _aten._local_scalar_dense.default and type(result) is int:
            line = self.locator.line()
            if self._first_read.setdefault(line, result) != result:  # a constant changes no shape
                self._read[result] = self.locator.here()
        counts = [self.counts_host or on_device(tensor) for tensor in tensors]
        if not any(counts) or (op is _aten._to_copy.default and not all(counts)):  # a transfer
            return None
        signature = hash((op, *[(tensor.shape, tensor.dtype) for tensor in tensors]))
        if signature not in self._known:
            self._known.add(signature)
            self._count(
                op, args, kwargs, [tensor.shape for tensor in operands], [tensor.shape for tensor in results]
            )
        return signature

    def _count(self, op: Any, args: Any, kwargs: Any, given: list, made: list) -> None:
        if is_custom_op(op):
            self.foreign.add(op.name())
        self.new_per_batch[-1] += 1
        for shape in given + made:
            self._first_batch_of_shape.setdefault(shape, self.batch)
        if origin := self._trace(op, args, kwargs, given, made):
            origin.added[self.batch] += 1
            self._latest = origin
            for shape in made:
                self._by_shape.setdefault(shape, origin)
            if origin.kind in ("values", "growth"):
                self._by_size |= dict.fromkeys(_sizes(made) - _sizes(given) - {1}, origin)

    def _trace(self, op: Any, args: Any, kwargs: Any, given: list, made: list) -> Origin | None:
        line = (op, self.locator.line())
        ran_before = self._first_batch_of_line.setdefault(line, self.batch) < self.batch
        if _is_sized_by_values(op, args, kwargs):
            origin = self._origin("values", self.locator.here())
            return None if self.is_first else origin
        if op.overloadpacket is _aten.cat and self._grows(place := self.locator.here(), given[0], made[0]):
            return self._origin("growth", place)
        numbers = {leaf for leaf in pytree.tree_leaves(args) if type(leaf) is int} if self._read else set()
        if read := numbers & self._read.keys() & _sizes(made) - _sizes(given):  # as in x[: length.item()]
            return self._origin("values", self._read[min(read)])
        # A shape that no earlier batch had is better evidence than one that a weight may also have.
        changed = sorted(given, key=lambda shape: -self._first_batch_of_shape[shape])
        inherited = [self._by_shape[shape] for shape in changed if shape in self._by_shape]
        inherited += [self._by_size[size] for size in _sizes(given + made) if size in self._by_size]
        if inherited or self._default or self.is_first:
            return next(iter(inherited), self._default)
        # One line of these runs many operations, as when a second backward pass adds to the gradients.
        is_reshaped = ran_before and self.locator.here().phase not in ("backward", "optimizer")
        if not is_reshaped and self._latest and self._latest.kind == "branch":
            return self._latest
        return self._origin("values" if is_reshaped else "branch", self.locator.here())

    def _grows(self, place: Place, before: torch.Size, after: torch.Size) -> bool:
        """Whether a line extends what it joined in an earlier call. A dense block does so within one."""
        calls = self.locator.calls
        clock = calls[place.module] if place.phase == "forward" else calls.total()
        self._joined.setdefault((place.location, place.module, after), clock)
        return before != after and self._joined.get((place.location, place.module, before), clock) < clock

    def _origin(self, kind: str, place: Place) -> Origin:
        origin = self.lines.setdefault((place.location, place.user_location), Origin(kind, place))
        if origin.kind == "branch" or kind == "growth":  # later batches give a more specific cause
            origin.kind = kind
        return origin
