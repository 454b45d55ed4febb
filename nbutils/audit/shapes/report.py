"""The report of `audit_shapes`."""

from dataclasses import dataclass, field
from typing import Any

from nbutils.audit.locations import Place
from nbutils.extras import explain_missing_extra
from nbutils.report import AuditReport, Rows, counted, percent, without_empty_columns

_MAX_SIZES = 5
_MAX_BRANCHES = 2  # compilations for one line outside the model, such as for logging with and without a save
_CAUSES = {
    "values": "a shape that depends on values",
    "growth": "a tensor that grows",
    "branch": "code that earlier batches did not run",
    "number": "a Python number that changes",
    "sequence": "a sequence of operations that changes",
}
_CURES = {
    "values": "Keep the shape fixed: multiply by the mask, use torch.where, or pad to an upper bound",
    "growth": 'Make it at its full length and write into it; for generate, cache_implementation="static"',
    "branch": "None is needed if it happens once, as in an optimizer's second step",
    "number": "Pass it as a tensor; in place of a slice, use index_copy_ or index_select",
    "sequence": "Run the same operations in every call, and choose between their results with torch.where",
}


def _listed(sizes: list[Any]) -> str:
    texts = [" x ".join(map(str, size)) if isinstance(size, tuple) else str(size) for size in sizes]
    return ", ".join(texts) if len(texts) <= _MAX_SIZES else f"{len(texts)} sizes, {texts[0]} to {texts[-1]}"


@dataclass(frozen=True)
class Source:
    """Why batches compile: an "input", "values", "growth", a "number", a "sequence" or a new "branch".

    An input has `sizes`, and `buckets` to pad to, at the cost of `padding`. The others have a `place`.
    """

    kind: str
    name: str
    signatures: int
    batches: list[int]
    place: Place | None = None
    sizes: list[Any] = field(default_factory=list)
    buckets: list[Any] = field(default_factory=list)
    padding: float = 0.0
    is_first_axis: bool = False

    @property
    def is_allowed(self) -> bool:
        """Code outside the model that runs now and then is compiled once, and nothing would avoid that."""
        is_outside = self.place is not None and self.place.phase != "forward"
        return self.kind == "branch" and is_outside and len(self.batches) <= _MAX_BRANCHES

    @property
    def cause(self) -> str:
        return self.describe("an input")

    def describe(self, input_name: str) -> str:
        if self.kind != "input":
            return _CAUSES[self.kind]
        what = "the batch size" if self.is_first_axis else "the size" if self.buckets else "the form"
        return f"{what} of {input_name}: {_listed(self.sizes)}"

    @property
    def cure(self) -> str:
        if self.kind != "input":
            return _CURES["sequence" if self.kind == "branch" and not self.is_allowed else self.kind]
        if not self.buckets:
            return "Give every batch the same inputs, with the same ranks and dtypes"
        padded = f"Pad to {' or '.join(_listed([bucket]) for bucket in self.buckets)}"
        other = "; or drop the short batch" if self.is_first_axis and len(self.buckets) == 1 else ""
        return f"{padded}, which adds {percent(self.padding)}{other}"


@dataclass(frozen=True, repr=False, eq=False)
class ShapeReport(AuditReport):
    """`recompiling` lists the batches after the first for which a full graph must be compiled again."""

    device: str
    new_per_batch: list[int]
    sources: list[Source]
    recompiling: list[int]
    unseen: list[str]
    _json = ("ok", "device", "new_per_batch", "recompiling", "sources", "unseen")

    @property
    def ok(self) -> bool:
        explained = {batch for source in self.sources for batch in source.batches}
        return all(source.is_allowed for source in self.sources) and explained.issuperset(self.recompiling)

    @property
    def finding(self) -> str:
        first, *later = self.new_per_batch
        start = f"The first batch has {counted(first, 'signature')}"
        if not later:
            return start
        if not any(later) and self.recompiling:
            return f"{start}; {len(self.recompiling):,} of the next {len(later):,} still compile again"
        if not any(later):
            return f"{start}, and the later ones add none"
        return f"{start}; {sum(map(bool, later)):,} of the next {len(later):,} add {sum(later):,}"

    def _findings(self) -> list[str]:
        lines = [f"{self.finding}. Counted on {self.device}: an estimate of what a Gaudi or XLA compiles"]
        of_inputs = {batch for source in self.sources if source.kind == "input" for batch in source.batches}
        if mixed := sum(not self.new_per_batch[batch] for batch in of_inputs):
            lines.append(
                f"{counted(mixed, 'batch', 'es')} added none, but combined the inputs' shapes in a new way, "
                "for which a full graph is compiled again"
            )
        return lines + [f"Not seen: {what}" for what in self.unseen]

    def _rows(self) -> Rows:
        rows = [("cause", "signatures", "batches", "where", "reached from", "usual fix")]
        for source in self.sources:
            where, user = source.place.described() if source.place else (source.name, "")
            counts = f"{source.signatures:,}", f"{len(source.batches):,}"
            rows.append((source.cause, *counts, where, user, source.cure))
        return without_empty_columns(rows)

    def plot(self) -> None:
        """Draws the new signatures of each batch."""
        with explain_missing_extra("Drawing an audit"):
            from nbutils.ui.plots import plot_signatures
        plot_signatures(self.new_per_batch, f"{self.finding}\n(counted on {self.device})")
