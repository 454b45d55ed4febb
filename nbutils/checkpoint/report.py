"""The report of a conversion: sizes, errors by layer, and what was not quantized or not copied."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from nbutils.checkpoint.layers import CONVERTED, SENSITIVE
from nbutils.checkpoint.quality_report import QualityReport
from nbutils.models.files import LeftOut, describe_left_out
from nbutils.report import Report, Rows, byte_size, counted, html_table, listed, text_table

_HOW_TO_LOAD = {
    False: "nbutils.load_quantized keeps the integers in memory. transformers alone loads it too, as floats.",
    True: "Load it with nbutils.load_quantized. transformers alone refuses quantized embeddings.",
}


@dataclass(frozen=True)
class LeftAlone:
    name: str
    reason: str
    nbytes: int


@dataclass(frozen=True, repr=False)
class ConversionReport(Report):
    """`errors` holds each quantized tensor's relative error in the L2 norm. The sizes count tensors only."""

    target: Path
    bits: int
    group_size: int | None
    source_bytes: int
    target_bytes: int
    errors: Mapping[str, float]
    left_alone: tuple[LeftAlone, ...]
    seconds: float
    quality: QualityReport
    bits_per_weight: float | None  # of the layers that could be quantized, with their scales
    layer_bits: Mapping[str, int]
    calibrated: tuple[str, ...]  # layers
    calibration: str  # what they were calibrated on, or else why none was
    embeddings: bool = False  # whether any were quantized
    left_out: tuple[LeftOut, ...] = ()  # files of the source
    _json = (
        *("target", "bits", "group_size", "embeddings", "quality", "bits_per_weight", "layer_bits"),
        *("calibrated", "calibration"),
        *("source_bytes", "target_bytes", "errors", "left_alone", "left_out"),
    )

    def _findings(self) -> list[str]:
        return self._summary() + describe_left_out(self.left_out)

    def _describe_bits(self) -> str:
        grouping = f"in groups of {self.group_size}" if self.group_size else "per channel"
        as_asked = sum(bits == self.bits for bits in self.layer_bits.values())
        wider = {
            "at 8 bits": len(self.errors) - as_asked,
            "in floating point": sum(tensor.reason == SENSITIVE for tensor in self.left_alone),
        }
        kept = " and ".join(f"{count} {form}" for form, count in wider.items() if count)
        text = (
            f"Quantized {counted(as_asked, 'layer') if as_asked else 'no layer'} to int{self.bits} {grouping}"
        )
        return f"{text}, and kept {kept} for quality" if kept else text

    def _summary(self) -> list[str]:
        before, after = byte_size(self.source_bytes), byte_size(self.target_bytes)
        if any(tensor.reason == CONVERTED for tensor in self.left_alone):
            return [f"It was converted before, so {self.target} is the same with its experts stacked."]
        if not self.errors:
            return [f"Nothing was quantized, so nothing shrank: {self.target} is a copy, of {after}."]
        opening = "Not calibrated:"
        if self.calibrated:
            opening = f"Calibrated {counted(len(self.calibrated), 'layer')} on"
        has_int4 = 4 in self.layer_bits.values()
        return [
            *self.quality.findings(),
            f"{self._describe_bits()}: {self.bits_per_weight:.2f} bits per weight, with the scales.",
            *([f"{opening} {self.calibration}."] if self.calibration and has_int4 else []),
            f"The weights went from {before} to {after} ({self.target_bytes / self.source_bytes:.0%} of the "
            f"original's size), in {self.seconds:.1f} s.",
            f"Wrote {self.target}",
            _HOW_TO_LOAD[self.embeddings],
        ]

    def _error_rows(self) -> Rows:
        rows = [(name, str(self.layer_bits[name]), f"{error:.2%}") for name, error in self.errors.items()]
        return [("Layer", "Bits", "Weight error"), *rows]

    def _rows(self) -> Rows:
        by_reason: dict[str, list[LeftAlone]] = {}
        for tensor in sorted(self.left_alone, key=lambda tensor: -tensor.nbytes):
            by_reason.setdefault(tensor.reason, []).append(tensor)
        rows = [("Left alone", "Size", "Why")]
        for reason, tensors in by_reason.items():
            names = listed([tensor.name for tensor in tensors], most=1)
            rows.append((names, byte_size(sum(tensor.nbytes for tensor in tensors)), reason))
        return rows

    def __str__(self) -> str:
        """The long table comes first, so that the summary stays on the screen."""
        return f"{text_table(self._error_rows())}\n\n{self!r}" if self.errors else repr(self)

    def _repr_html_(self) -> str:
        layers = f"<details><summary>Error per layer</summary>{html_table(self._error_rows())}</details>"
        return super()._repr_html_() + (layers if self.errors else "")
