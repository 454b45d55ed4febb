"""The plot of an overflow report."""

from typing import TYPE_CHECKING

import matplotlib.pyplot as plt
from nbutils.openvino.graph import FLOAT16_MAX
from nbutils.ui.colours import BLUE, ORANGE

if TYPE_CHECKING:
    from nbutils.float16.graphs.overflow import OverflowReport


def plot_peaks(report: "OverflowReport") -> None:
    _, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    within = [tensor for tensor in report.tensors if 0 < tensor.peak <= FLOAT16_MAX]
    for tensors, colour, marker, label in (
        (within, BLUE, ".", "within range"),
        (report.hot, ORANGE, "x", "overflows"),
    ):
        if tensors:
            axes.plot(
                [t.depth for t in tensors], [t.peak for t in tensors], marker, color=colour, label=label
            )
    axes.axhline(FLOAT16_MAX, color="black", linestyle="--", linewidth=1, label="float16 ends at 65,504")
    if culprit := report.culprit:
        axes.plot(
            culprit.depth,
            culprit.peak,
            "o",
            color="black",
            fillstyle="none",
            markersize=13,
            label="first culprit",
        )
        title = f"Overflow starts in {(culprit.module or culprit.name)[-70:]}"
    else:
        title = "Every tensor stays within float16"
    axes.set(
        yscale="log", xlabel="depth (operations from the input)", ylabel="largest magnitude in the tensor"
    )
    axes.set_ylim(bottom=max(axes.get_ylim()[0], 1e-2))
    axes.set_title(title, parse_math=False)
    axes.figure.legend(loc="outside lower center", ncols=4, frameon=False)
    plt.show()
