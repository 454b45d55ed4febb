"""The report of `audit_placement`."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from nbutils.audit.locations import Place
from nbutils.audit.placement.advice import advice_for
from nbutils.extras import explain_missing_extra
from nbutils.report import Report, Rows, byte_size, counted, without_empty_columns


@dataclass(frozen=True)
class Event(Place):
    """A copy to the device (`kind` is "upload"), or a wait for it ("sync"). `nbytes` covers all `count`."""

    kind: str
    operation: str
    nbytes: int
    count: int = 1

    @property
    def cure(self) -> str:
        return advice_for(self.operation, self.phase, is_own_line=self.location == self.user_location)


def _merged(group: list[Event]) -> Event:
    first, others = group[0], len({event.module for event in group}) - 1
    module = first.module + (f" and {others} more" if others else "")
    return replace(first, count=len(group), nbytes=sum(event.nbytes for event in group), module=module)


@dataclass(frozen=True, repr=False, eq=False)
class PlacementReport(Report):
    """One call. `events` are in the order in which they happened; `output` is what it returned."""

    device: str
    events: list[Event]
    operations: int
    output: Any
    cpu_branches: bool = False
    called: str = "forward pass"
    unseen: list[str] = field(default_factory=list)
    _json = ("device", "stand_in", "cpu_branches", "called", "operations", "events", "rows", "unseen")

    @property
    def stand_in(self) -> bool:
        return self.device == "stand-in"

    @property
    def uploads(self) -> list[Event]:
        return [event for event in self.events if event.kind == "upload"]

    @property
    def syncs(self) -> list[Event]:
        return [event for event in self.events if event.kind == "sync"]

    def _grouped(self, key: Callable[[Event], Hashable]) -> list[list[Event]]:
        groups: dict[Hashable, list[Event]] = {}
        for event in self.events:
            groups.setdefault(key(event), []).append(event)
        return sorted(groups.values(), key=lambda group: (-len(group), -sum(e.nbytes for e in group)))

    def by_line(self) -> list[list[Event]]:
        """The events of each kind and source line, the most frequent first."""
        return self._grouped(lambda event: (event.kind, event.location))

    @property
    def rows(self) -> list[Event]:
        """The table's rows: each merges all repeats of one event, and has their `count`."""
        groups = self._grouped(lambda e: (e.kind, e.operation, e.phase, e.location, e.user_location))
        return list(map(_merged, groups))

    @property
    def finding(self) -> str:
        size = f" ({byte_size(sum(event.nbytes for event in self.uploads))})" if self.uploads else ""
        uploads, syncs = counted(len(self.uploads), "upload"), counted(len(self.syncs), "sync")
        return f"{uploads}{size} and {syncs} in one {self.called}"

    @property
    def where(self) -> str:
        return "on the stand-in device, which computes on the CPU" if self.stand_in else f"on {self.device}"

    def _findings(self) -> list[str]:
        caveat = ". The model's code for accelerators cannot run there, so this audits its code for the CPU"
        operations = counted(self.operations, "operation")
        size = f" of {operations}" if self.called == "forward pass" else f", with {operations}"
        unseen = [f"Not seen: {what}" for what in self.unseen]
        return [f"{self.finding}{size}, {self.where}{caveat if self.cpu_branches else ''}", *unseen]

    def _rows(self) -> Rows:
        heading = ("event", "times", "bytes", "phase", "line", "reached from", "module", "usual fix")
        rows = [
            (
                *(f"{row.kind} ({row.operation})", str(row.count), byte_size(row.nbytes), row.phase),
                *row.described(),
                *(row.module, row.cure),
            )
            for row in self.rows
        ]
        return without_empty_columns([heading, *rows])

    def plot(self) -> None:
        """Draws the events and the bytes of each line."""
        with explain_missing_extra("Drawing an audit"):
            from nbutils.ui.plots import plot_traffic
        lines = [(g[0].short_location, g[0].kind, len(g), sum(e.nbytes for e in g)) for g in self.by_line()]
        plot_traffic(lines, f"{self.finding},\n{self.where}")
