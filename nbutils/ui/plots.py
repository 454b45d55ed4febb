"""Draws the reports' plots. They take plain numbers, so that nothing here imports a report."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import MaxNLocator
from nbutils.report import byte_size
from nbutils.ui.colours import BLUE, ORANGE

_MAX_LINES = 15
_MAX_ERROR = 10  # larger errors are drawn at 1,000%


def plot_peaks(peaks: Sequence[tuple[int, float]], title: str) -> None:
    """Each tensor's depth and peak, in graph order."""
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    limit = float(np.finfo(np.float16).max)
    within, over = [p for p in peaks if 0 < p[1] <= limit], [p for p in peaks if p[1] > limit]
    if within:
        axes.plot(*np.transpose(within), ".", color=BLUE, label="within range")
    if over:
        axes.plot(*np.transpose(over), "x", color=ORANGE, label="overflows")
        axes.plot(*over[0], "o", color="black", fillstyle="none", ms=13, label="first overflow")
    axes.axhline(limit, color="black", linestyle="--", linewidth=1, label="float16 ends at 65,504")
    axes.set(xlabel="depth (operations from the input)", ylabel="largest magnitude in the tensor")
    axes.set_yscale("log")
    axes.set_ylim(bottom=max(axes.get_ylim()[0], 1e-2))
    axes.set_title(title, parse_math=False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    plt.show()


def plot_errors(errors: Sequence[float], tolerance: float, first: int | None, title: str) -> None:
    """Each tensor's relative error, in graph order. `first` is the index of the first cause."""
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    values = np.array(errors)
    is_finite, heights = np.isfinite(values), 100 * values.clip(1e-6, _MAX_ERROR)
    for chosen, style, colour, label in (
        (is_finite & (values > 0), ".", BLUE, "finite"),
        (~is_finite, "x", ORANGE, "NaN or infinite"),
    ):
        if chosen.any():
            axes.plot(np.flatnonzero(chosen), heights[chosen], style, color=colour, label=label)
    if first is not None:
        axes.plot(first, heights[first], "o", color="black", fillstyle="none", ms=13, label="first cause")
    axes.axhline(100 * tolerance, color="black", linestyle="--", linewidth=1, label="tolerance")
    axes.set(xlabel="operations, in running order", ylabel="error in emulated float16 (%)", yscale="log")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_title(title, parse_math=False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    plt.show()


def plot_traffic(lines: Sequence[tuple[str, str, int, int]], title: str) -> None:
    """Each source line's location, its kind of event, their count and their bytes."""
    shown = lines[:_MAX_LINES]
    figure, axes = plt.subplots(figsize=(8, 1.5 + 0.35 * len(shown)), layout="constrained")
    for kind, colour, hatch in (("upload", ORANGE, ""), ("sync", BLUE, "//")):
        if chosen := [(row, *line[2:]) for row, line in enumerate(shown) if line[1] == kind]:
            rows, counts, sizes = zip(*chosen, strict=True)
            bars = axes.barh(rows, counts, 0.6, color=colour, hatch=hatch, edgecolor="white", label=kind)
            axes.bar_label(bars, list(map(byte_size, sizes)), padding=4)
    axes.set_yticks(range(len(shown)), [line[0] for line in shown], parse_math=False)
    axes.set_ylim(max(len(shown), 1) - 0.4, -0.6)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.margins(x=0.15)
    axes.set_xlabel("events" + (f" (the top {len(shown)} of {len(lines)} lines)" if shown != lines else ""))
    figure.suptitle(title)
    if shown:
        figure.legend(loc="outside right center", frameon=False)
    else:
        axes.set_axis_off()
    plt.show()


def plot_signatures(counts: Sequence[int], title: str) -> None:
    """The signatures that each batch adds."""
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    for batches, colour, label in (
        ([0], BLUE, "the first batch: always compiled"),
        ([batch for batch in range(1, len(counts)) if counts[batch]], ORANGE, "compiled again"),
    ):
        if batches:  # the edge keeps a bar visible among thousands
            axes.bar(
                batches, [counts[batch] for batch in batches], color=colour, edgecolor=colour, label=label
            )
    if quiet := [batch for batch in range(1, len(counts)) if not counts[batch]]:
        axes.plot(quiet, [0] * len(quiet), ".", color="black", clip_on=False, label="nothing new")
    axes.set(xlabel="batch, from 0", ylabel="new signatures", title=title)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    plt.show()
