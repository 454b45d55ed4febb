"""The report of `audit_placement`, with the usual fix for each kind of upload and sync."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

from nbutils.audit.locations import DISTRIBUTIONS, Place
from nbutils.audit.placement.hidden_reads import HIDDEN_READS
from nbutils.extras import explain_missing_extra
from nbutils.report import AuditReport, Rows, byte_size, counted, without_empty_columns

_FIXED_SHAPE = "Keep the shape fixed: multiply by the mask, or use torch.where"
_FIXED_SIZE = "Use scatter_add_ into a tensor of a fixed size"

_ANYWHERE = {
    "copy": "Compute it on the device, or upload it once and keep it, as register_buffer does",
    "index": "Use a slice, or keep the index on the device",
    "assignment": "Assign a tensor that is on the device, or use fill_",
    "synchronize": "Remove it, or call it only where you measure time",
    **{name: cure for name, (_, cure) in HIDDEN_READS.items()},
    "linalg": "Use the function's _ex form, which does not check its result",
    "repeat_interleave": "Pass output_size=",
    **dict.fromkeys(("boolean indexing", "nonzero", "masked_select"), _FIXED_SHAPE),
    **dict.fromkeys(("bincount", "unique", "unique_dim"), _FIXED_SIZE),
    **dict.fromkeys(("unique_consecutive", "unique_dim_consecutive"), _FIXED_SIZE),
}
_DOWNLOADS = {
    "forward": "Return the tensor, and call .cpu() once, outside the model",
    "other": "Compute it on the device, and download it once, after the loop",
}
_READS = {
    "forward": "Replace the if by torch.where, or check the input before it goes to the device",
    "backward": "Keep what a hook or a checkpointed layer computes on the device",
    "optimizer": "Use one that reads nothing back, such as AdamW; with a GradScaler, pass fused=True",
    "other": "Keep tensor.detach() on the device, and read it after the loop, or every so many steps",
}
_IN_LIBRARY = "The library reads it back: look for an option or an input that avoids that, or call it less"
_SAMPLER = "Give the scheduler its timestep on the host, or use one that counts steps, such as Euler's"


@dataclass(frozen=True)
class Event(Place):
    """A copy to the device (`kind` is "upload"), or a wait for it ("sync"). `nbytes` covers all `count`."""

    kind: str
    operation: str
    nbytes: int
    count: int = 1

    @property
    def cure(self) -> str:
        if self.operation in _ANYWHERE:
            return _ANYWHERE[self.operation]
        if self.operation == "download":
            return _DOWNLOADS.get(self.phase, _DOWNLOADS["other"])
        if self.file.startswith(DISTRIBUTIONS):
            return "Torch checks the arguments: make the distribution with validate_args=False"
        if PurePath(self.file).match("diffusers/schedulers/*"):
            return _SAMPLER
        is_in_library = self.location != self.user_location and self.phase in ("forward", "other")
        return _IN_LIBRARY if is_in_library else _READS[self.phase]


def _merged(events: list[Event], key: Callable[[Event], Hashable]) -> list[Event]:
    """One event for all that share a key, the most frequent first."""
    groups: dict[Hashable, list[Event]] = {}
    for event in events:
        groups.setdefault(key(event), []).append(event)
    merged = []
    for group in groups.values():
        first, others = group[0], len({event.module for event in group}) - 1
        module = first.module + (f" and {others} more" if others else "")
        merged.append(replace(first, count=len(group), nbytes=sum(e.nbytes for e in group), module=module))
    return sorted(merged, key=lambda event: (-event.count, -event.nbytes))


@dataclass(frozen=True, repr=False, eq=False)
class PlacementReport(AuditReport):
    """One call. `events` are in the order in which they happened; `output` is what it returned."""

    device: str
    events: list[Event]
    operations: int
    output: Any
    cpu_branches: bool = False
    called: str = "forward pass"
    unseen: list[str] = field(default_factory=list)
    _json = ("ok", "device", "stand_in", "cpu_branches", "called", "operations", "events", "rows", "unseen")

    @property
    def ok(self) -> bool:
        return not self.events

    @property
    def stand_in(self) -> bool:
        return self.device == "stand-in"

    @property
    def uploads(self) -> list[Event]:
        return [event for event in self.events if event.kind == "upload"]

    @property
    def syncs(self) -> list[Event]:
        return [event for event in self.events if event.kind == "sync"]

    @property
    def rows(self) -> list[Event]:
        """The table's rows: each merges all repeats of one event, and has their `count`."""
        return _merged(self.events, lambda e: (e.kind, e.operation, e.phase, e.location, e.user_location))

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
        rows = [("event", "times", "bytes", "phase", "line", "reached from", "module", "usual fix")]
        for row in self.rows:
            event = f"{row.kind} ({row.operation})", str(row.count), byte_size(row.nbytes)
            rows.append((*event, row.phase, *row.described(), row.module, row.cure))
        return without_empty_columns(rows)

    def plot(self) -> None:
        """Draws the events and the bytes of each line."""
        with explain_missing_extra("Drawing an audit"):
            from nbutils.ui.plots import plot_traffic
        by_line = _merged(self.events, lambda event: (event.kind, event.location))
        lines = [(event.short_location, event.kind, event.count, event.nbytes) for event in by_line]
        plot_traffic(lines, f"{self.finding},\n{self.where}")
