"""Records uploads and syncs, with the lines that cause them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from nbutils.audit.locations import Line, Locator, short_location
from nbutils.audit.patching import intercept
from nbutils.audit.placement.host_tensors import derived_origin, origin_of, set_origin
from nbutils.audit.placement.report import Event
from nbutils.audit.placement.rules import may_be_traffic, traffic
from nbutils.audit.placement.stand_in import HOST, PlacementError, on_host
from nbutils.audit.undo_writes import allocates
from nbutils.pytorch.devices import ACCELERATORS
from nbutils.pytorch.tracing import Tracer, is_custom_op, tensors_in
from nbutils.torch_internals import is_backward, without_torch_function

_MAX_LINES = 3  # reported for each item in `unseen`


def _quoted(line: Line) -> str:
    return f"{short_location(*line[:2])} ({line[2]})"


class Recorder(Tracer):
    def __init__(self, locator: Locator) -> None:
        super().__init__()
        self.locator, self.is_recording = locator, True
        self.lines_unseen: dict[str, list[str]] = {}
        self.restart()

    def restart(self) -> None:
        self.events: list[Event] = []
        self.operations, self.saw_backward = 0, False

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_recording, self.is_recording = self.is_recording, False
        try:
            yield
        finally:
            self.is_recording = was_recording

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():  # or in a backward pass, each shape that we read visits the modes
            return super().__torch_dispatch__(op, types, args, kwargs)

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def compute(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return self.run(op, args, kwargs)
        except PlacementError as error:
            error.args = (f"{_quoted(self.locator.user_line())}: {error}. {self._origin(error.tensor)}",)
            raise

    def _origin(self, tensor: torch.Tensor) -> str:
        if origin := origin_of(tensor):
            return f"The host tensor was made at {_quoted(origin.line)}"
        for module, path in self.locator.names.items():
            for name, value in vars(module).items():
                if any(held.is_set_to(tensor) for held in tensors_in([value]) if on_host(held)):
                    return f"The host tensor is {path}.{name}"
        return "The host tensor comes from a file, or from before the audit"

    def record(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self.operations += 1
        self.saw_backward |= is_backward()
        if allocates(op) and (made := list(filter(on_host, tensors_in([result])))):
            is_data = op is torch.ops.aten.lift_fresh.default
            operands = [] if is_data or op.overloadpacket.__name__.endswith("_like") else tensors_in(args)
            if origin := derived_origin(list(filter(on_host, operands)), is_data, self.locator):
                for tensor in made:
                    set_origin(tensor, origin)
        if not self.is_recording:
            return
        if is_custom_op(op) and tensors_in(args):
            self.note_unseen(f"the operations inside {op.name()}")
        elif getattr(result, "layout", torch.strided) != torch.strided and result.device == HOST:
            self.note_unseen("sparse tensors")
        elif may_be_traffic(op):
            for kind, operation, nbytes in traffic(op, args, kwargs, result):
                if nbytes:
                    self.add(self._event(kind, operation, nbytes), args, result)

    def _event(self, kind: str, operation: str, nbytes: int = 0) -> Event:
        return Event(**vars(self.locator.here()), kind=kind, operation=operation, nbytes=nbytes)

    def add(self, event: Event, args: Any = (), result: Any = None) -> None:
        self.events.append(event)

    def record_wait(self, wait: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.is_recording:
            self.add(self._event("sync", "synchronize"))
        with self.paused():  # one such function may call another
            return wait(*args, **kwargs)

    def watch_waits(self, cleanup: ExitStack) -> None:
        """An explicit `synchronize` is no operation, so no mode sees it."""
        for backend in (getattr(torch, name, None) for name in ("accelerator", *ACCELERATORS)):
            for owner in (backend, getattr(backend, "Event", None), getattr(backend, "Stream", None)):
                if hasattr(owner, "synchronize"):
                    intercept(owner, "synchronize", self.record_wait, cleanup)

    def note_unseen(self, what: str) -> None:
        """Notes something that the audit cannot see, or has to assume, at the current line."""
        lines = self.lines_unseen.setdefault(what, [])
        if len(lines) < _MAX_LINES and (line := self.locator.here().short_location) not in lines:
            lines.append(line)

    @property
    def unseen(self) -> list[str]:
        return [f"{what}, at {'; '.join(lines)}" for what, lines in self.lines_unseen.items()]
