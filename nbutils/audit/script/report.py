"""The report of `audit_script`."""

from dataclasses import dataclass
from textwrap import shorten

from nbutils.report import AuditReport, Rows, counted, without_empty_columns

_MAX_SOURCE = 100  # characters
_PHASES = {
    "forward": " in the forward pass",
    "backward": " in the backward pass",
    "optimizer": " in the optimizer",
    "other": "",
}


@dataclass(frozen=True)
class Finding:
    """A "sync", an "upload" or a "recompilation", at the user's line and any library's line under it."""

    kind: str
    operation: str
    location: str
    source: str
    library_location: str
    library_source: str
    phase: str
    steps: int  # in which it happened
    per_step: float
    rate: str
    detail: str
    cure: str
    accepted: bool = False

    @property
    def what(self) -> str:
        return f"{self.kind} ({self.detail}){_PHASES[self.phase]}"

    def lines(self) -> list[str]:
        inside = f"    at {self.library_location}  {shorten(self.library_source, _MAX_SOURCE)}"
        return [
            f"{self.location}  {shorten(self.source, _MAX_SOURCE)}",
            f"    {self.rate}: {self.what}",
            *([inside] if self.library_location else []),
            f"    Fix: {self.cure}",
        ]


@dataclass(frozen=True, repr=False, eq=False)
class ScriptReport(AuditReport):
    """`findings` are ranked by the steps that have them. `stands_for` is the simulated device type."""

    script: str
    device: str
    stands_for: str | None
    steps: int
    step: str
    stopped: bool
    findings: list[Finding]
    not_counted: list[str]
    unseen: list[str]
    baseline: str = ""  # a sentence about it
    shows_accepted: bool = False
    _json = (
        *("ok", "script", "device", "stands_for", "steps", "step", "stopped"),
        *("findings", "not_counted", "unseen", "baseline"),
    )

    @property
    def ok(self) -> bool:
        return all(finding.accepted for finding in self.findings)

    @property
    def _shown(self) -> list[Finding]:
        return [finding for finding in self.findings if self.shows_accepted or not finding.accepted]

    def _findings(self) -> list[str]:
        noun = "new finding" if self.baseline and not self.shows_accepted else "finding"
        stand_in = f'the stand-in for "{self.stands_for}", which computes on the CPU'
        where = f"of {self.script}, on {stand_in if self.stands_for else self.device}"
        ending = "was then stopped" if self.stopped else "ran to its end"
        return [
            f"{counted(len(self._shown), noun)} in {counted(self.steps, 'step')} {where}",
            f"Each {self.step} call is a step; set-up and the first step are left out. The script {ending}",
            *([self.baseline] if self.baseline else []),
            *(f"Not counted: {what}" for what in self.not_counted),
            *(f"Not seen: {what}" for what in self.unseen),
        ]

    def __repr__(self) -> str:
        return "\n\n".join("\n".join(lines) for lines in (self._findings(), *map(Finding.lines, self._shown)))

    def _rows(self) -> Rows:
        rows = [("your line", "rate", "what", "in a library", "usual fix")]
        for one in self._shown:
            inside = f"{one.library_location}\n{one.library_source}".strip()
            rows.append((f"{one.location}\n{one.source}", one.rate, one.what, inside, one.cure))
        return without_empty_columns(rows)
