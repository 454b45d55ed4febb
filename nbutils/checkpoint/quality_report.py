"""The report of how far a quantized model is from its original."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Literal

from nbutils.models.input_source import InputSource
from nbutils.report import Report, Rows, is_within, listed, percent

TOLERANCE = 0.15  # docs/quality.md gives the basis of this and of the grades
_GRADES = ("very close to the original", "usable, with a small loss", "clearly worse", "ruined")
_MEASURES = {
    "kl_divergence": ("KL divergence from the original", (0.02, TOLERANCE, 0.5)),
    "relative_error": ("relative error of its outputs", (0.05, TOLERANCE, 0.5)),
}


@dataclass(frozen=True, repr=False)
class QualityReport(Report):
    """A figure that does not apply to the model is None."""

    tolerance: float = TOLERANCE
    errors: dict[str, float] = field(default_factory=dict)  # by output: relative, or by the user's metric
    kl_divergence: float | None = None  # in nats per token
    same_top_token: float | None = None
    original_perplexity: float | None = None
    quantized_perplexity: float | None = None
    tokens: int = 0
    judged_by: tuple[Literal["kl_divergence", "relative_error", "metric"], ...] = ()
    inputs: InputSource = field(default_factory=InputSource)
    device: str = "cpu"
    layers_not_run: tuple[str, ...] = ()
    reason: str = ""  # why it was not checked
    _json = (
        *("status", "ok", "reason", "tolerance", "judged_by", "relative_error", "errors", "kl_divergence"),
        *("same_top_token", "original_perplexity", "quantized_perplexity", "tokens"),
        *("inputs", "device", "layers_not_run"),
    )

    @property
    def relative_error(self) -> float | None:
        return max(self.errors.values(), default=None)

    @property
    def figures(self) -> dict[str, float]:
        """Those that must be within the tolerance."""
        kl, error = self.kl_divergence or 0.0, self.relative_error or 0.0
        return {name: kl if name == "kl_divergence" else error for name in self.judged_by}

    @property
    def ok(self) -> bool:
        return bool(self.figures) and all(is_within(x, self.tolerance) for x in self.figures.values())

    @property
    def status(self) -> Literal["good", "bad", "not checked"]:
        return "good" if self.ok else "bad" if self.figures else "not checked"

    def verdict(self) -> str:
        """The grade is on a fixed scale, so that a high tolerance cannot make a ruined model sound good."""
        if not self.figures:
            return f"Quality: not checked, because {self.reason}."
        name, value = max(self.figures.items(), key=lambda item: item[1])
        show = percent if name == "relative_error" else "{:.3g}".format
        side = f"{'within' if self.ok else 'PAST'} the limit of {show(self.tolerance)}"
        figure = f"{show(value)}, {side}" if self.tolerance < math.inf else show(value)
        if name == "metric":
            return f"Quality: {self.status}. Your metric gives {figure}."
        what, limits = _MEASURES[name]
        return f"Quality: {_GRADES[bisect_left(limits, value)]}. The {what} is {figure}."

    def findings(self) -> list[str]:
        lines = [self.verdict()]
        if self.same_top_token is not None:
            lines.append(
                f"The top token is the same at {self.same_top_token:.1%} of {self.tokens:,} positions."
            )
        if self.original_perplexity is not None:
            lines[-1] += (
                f" Perplexity went from {self.original_perplexity:,.2f} to {self.quantized_perplexity:,.2f}."
            )
        if self.figures:
            lines.append(f"Both ran in float32 on {self.device}. {self.inputs}")
        if self.layers_not_run:
            lines.append(f"NOT checked, as these inputs do not reach them: {listed(self.layers_not_run, 2)}.")
        return lines

    _findings = findings

    def _rows(self) -> Rows:
        if self.judged_by == ("kl_divergence",):
            return []
        heading, show = ("Your metric", "{:.3g}".format) if "metric" in self.judged_by else ("Error", percent)
        return [("Output", heading), *((name, show(error)) for name, error in self.errors.items())]
