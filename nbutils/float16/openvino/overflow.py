"""`find_overflow`: reports which tensors of an OpenVINO model exceed float16's range."""

import math
import re
from collections import Counter
from dataclasses import dataclass

from nbutils.extras import explain_missing_extra
from nbutils.float16.limits import FLOAT16_MAX
from nbutils.float16.openvino.peaks import Scan, scan
from nbutils.float16.openvino.runtime_info import has_cache, stored_scale_factor
from nbutils.openvino.graph import kind, sources
from nbutils.openvino.models import Inputs, ModelSource, read_inputs, read_model
from nbutils.report import Report, Rows

_OPAQUE = {
    *("If", "Loop", "TensorIterator", "ScaledDotProductAttention", "PagedAttentionExtension"),
    *("LSTMSequence", "GRUSequence", "RNNSequence", "LSTMCell", "GRUCell", "RNNCell"),
}
_ROWS_SHOWN = 6


@dataclass(frozen=True)
class TensorPeak:
    """`depth` counts the operations on the longest path from an input. `module` is empty if unknown."""

    name: str
    peak: float
    operation: str
    module: str
    depth: int


@dataclass(frozen=True, repr=False)
class OverflowReport(Report):
    """`tensors` is in graph order. `unseen` counts the nodes whose inner tensors were not measured."""

    tensors: list[TensorPeak]
    stamped_factor: float | None
    factor_ignored: bool
    unseen: dict[str, int]
    _json = ("ok", "hot", "peak", "scale_factor", "stamped_factor", "covered", "unseen")

    @property
    def hot(self) -> list[TensorPeak]:
        return [tensor for tensor in self.tensors if tensor.peak > FLOAT16_MAX]

    @property
    def culprit(self) -> TensorPeak | None:
        """The first tensor past float16's range. Later ones often only inherit its size."""
        return next(iter(self.hot), None)

    @property
    def peak(self) -> float:
        return max((tensor.peak for tensor in self.tensors), default=0.0)

    @property
    def scale_factor(self) -> int:
        """The smallest power of two that brings the peak within range."""
        return 2 ** math.ceil(math.log2(max(self.peak / FLOAT16_MAX, 1)))

    @property
    def covered(self) -> bool:
        """Whether the model overflows, but carries a factor that is large enough."""
        factor = 1 if self.factor_ignored else self.stamped_factor or 1
        return FLOAT16_MAX < self.peak <= FLOAT16_MAX * factor

    @property
    def ok(self) -> bool:
        return not self.hot or self.covered

    def plot(self) -> None:
        """Draws each tensor's peak against its depth."""
        with explain_missing_extra("The plot"):
            from nbutils.ui.plots import plot_peaks
        title = "Every tensor stays within float16"
        if culprit := self.culprit:
            title = f"Overflow starts in {(culprit.module or culprit.name)[-70:]}"
        plot_peaks([(tensor.depth, tensor.peak) for tensor in self.tensors], title)

    def _findings(self) -> list[str]:
        scanned = f"{len(self.tensors)} tensors, measured on the CPU in float32"
        if culprit := self.culprit:
            lines = [
                f"Overflow in {len(self.hot)} of {scanned}. The peak is {self.peak:,.0f}.",
                f"First culprit: {culprit.operation} in {culprit.module or culprit.name}.",
                f"Smallest safe scale factor: {self.scale_factor}.",
            ]
        else:
            lines = [f"No overflow in {scanned}. The peak is {self.peak:,.6g}."]
        if self.stamped_factor:
            verdict = "enough" if self.covered else "too small" if self.hot else "not needed for these inputs"
            verdict = "ignored, as for every language model with a cache" if self.factor_ignored else verdict
            lines.append(f"The model stores a scale factor of {self.stamped_factor:g}, which is {verdict}.")
        if self.unseen:
            counts = ", ".join(f"{count} {operation}" for operation, count in self.unseen.items())
            lines.append(f"Not seen: the operations inside {counts}.")
        if self.ok:
            lines.append("Peaks show no underflow or rounding: for a verdict, call check_float16.")
        return lines

    def _rows(self) -> Rows:
        rows = [(f"{t.peak:,.0f}", t.operation, t.module or t.name) for t in self.hot]
        rest = (
            [("", "", f"and {len(rows) - _ROWS_SHOWN} more, listed in the report's .hot")]
            if len(rows) > _ROWS_SHOWN
            else []
        )
        return [("peak", "operation", "where"), *rows[:_ROWS_SHOWN], *rest]


def module_of(name: str) -> str:
    """From `__module.encoder.0/aten::linear/MatMul`, or ONNX's `/encoder/0/MatMul`."""
    if traced := re.match(r"__module\.([^/]+)/", name):
        return traced[1]
    path = name.removesuffix("/WithoutBiases").split("/")  # OpenVINO adds that when it splits a Gemm
    return ".".join(path[1:-1]) if name.startswith("/") else ""


def report_of(result: Scan) -> OverflowReport:
    nodes = result.model.get_ordered_ops()
    depths: dict[str, int] = {}
    tensors = []
    for node in nodes:
        name = node.friendly_name
        depths[name] = max((depths[source.friendly_name] + 1 for source in sources(node)), default=0)
        for index in range(node.get_output_size()):
            if (peak := result.peaks.get((name, index))) is not None:
                label = f"{name}:{index}" if node.get_output_size() > 1 else name
                tensors.append(TensorPeak(label, peak, kind(node), module_of(name), depths[name]))
    unseen = Counter(kind(node) for node in nodes if kind(node) in _OPAQUE)
    return OverflowReport(tensors, stored_scale_factor(result.model), has_cache(result.model), dict(unseen))


def find_overflow(model: ModelSource, inputs: Inputs, *, keep_state: bool = False) -> OverflowReport:
    """Runs `inputs` on the CPU in float32, and reports the tensors that float16 cannot hold.

    A stateful model starts afresh for each sample, unless `keep_state` makes them one sequence.
    """
    model = read_model(model)
    return report_of(scan(model, read_inputs(model, inputs), keep_state))
