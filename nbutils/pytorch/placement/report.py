"""What the audit found."""

import sys
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from nbutils.extras import naming_missing_extra
from nbutils.report import Report, Rows, byte_size


@dataclass(frozen=True)
class Event:
    """One copy to the device (`kind` is "upload"), or one wait for it ("sync")."""

    kind: str
    operation: str
    nbytes: int
    file: str
    line: int
    source: str
    module: str

    @property
    def location(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def short_location(self) -> str:
        """The file's name alone, or the number of a notebook's cell."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        cell = shell and shell.compile.format_code_name(self.file)
        return f"cell {cell[1]}, line {self.line}" if cell else f"{PurePath(self.file).name}:{self.line}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


@dataclass(frozen=True, repr=False, eq=False)
class PlacementReport(Report):
    """One forward pass. `events` are in the order in which they happened; `output` is what it returned."""

    device: str
    events: list[Event]
    operations: int
    output: Any
    cpu_branches: bool = False
    _json = ("device", "stand_in", "cpu_branches", "operations", "events")

    @property
    def stand_in(self) -> bool:
        return self.device == "stand-in"

    @property
    def uploads(self) -> list[Event]:
        return [event for event in self.events if event.kind == "upload"]

    @property
    def syncs(self) -> list[Event]:
        return [event for event in self.events if event.kind == "sync"]

    def by_line(self) -> list[list[Event]]:
        """The events of each kind and source line, the most frequent first."""
        groups: dict[tuple[str, str], list[Event]] = {}
        for event in self.events:
            groups.setdefault((event.kind, event.location), []).append(event)
        return sorted(groups.values(), key=lambda group: (-len(group), -sum(e.nbytes for e in group)))

    @property
    def finding(self) -> str:
        size = f" ({byte_size(sum(event.nbytes for event in self.uploads))})" if self.uploads else ""
        uploads, syncs = _counted(len(self.uploads), "upload"), _counted(len(self.syncs), "sync")
        return f"{uploads}{size} and {syncs} in one forward pass"

    @property
    def where(self) -> str:
        return "on the stand-in device, which computes on the CPU" if self.stand_in else f"on {self.device}"

    def _findings(self) -> list[str]:
        caveat = ". The model's code for accelerators cannot run there, so this audits its code for the CPU"
        operations = _counted(self.operations, "operation")
        return [f"{self.finding} of {operations}, {self.where}{caveat * self.cpu_branches}"]

    def _rows(self) -> Rows:
        rows: list[tuple[str, ...]] = [("event", "times", "bytes", "line", "module", "source")]
        for group in self.by_line():
            first, others = group[0], len({event.module for event in group}) - 1
            operations = ", ".join(dict.fromkeys(event.operation for event in group))
            size = byte_size(sum(event.nbytes for event in group))
            module = first.module + f" and {others} more" * bool(others)
            what = f"{first.kind} ({operations})"
            rows.append((what, str(len(group)), size, first.short_location, module, first.source))
        return rows

    def plot(self) -> None:
        """Draws the events and the bytes of each line."""
        with naming_missing_extra("Drawing an audit"):
            from nbutils.ui.plots import plot_traffic
        lines = [(g[0].short_location, g[0].kind, len(g), sum(e.nbytes for e in g)) for g in self.by_line()]
        plot_traffic(lines, f"{self.finding},\n{self.where}")
