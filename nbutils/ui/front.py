"""The picture of a Pareto front."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox
from nbutils.ui.colours import BLUE

_GREY = "#777777"
_MOST_LABELS = 30


@dataclass(frozen=True)
class Axis:
    metric: str
    better: str | None

    def unit(self, values: pd.Series) -> tuple[str, float]:
        if "memory" in self.metric or self.metric == "file_size":
            return ("GB", 1e9) if values.max() >= 1e10 else ("MB", 1e6)
        return "s" if self.metric.endswith("_time") else "", 1

    def title(self, unit: str) -> str:
        return self.metric + f", {unit}" * bool(unit) + f" ({self.better} is better)" * bool(self.better)


def _label(axes: Axes, points: pd.DataFrame) -> None:
    """Puts each label in the nearest free place, with a line to its point, or leaves it to the table."""
    spots = axes.transData.transform(points[["x", "y"]].to_numpy())
    taken = [Bbox.from_bounds(x - 6, y - 6, 12, 12) for x, y in spots[:500]]
    room = axes.get_window_extent()
    for point in points.head(_MOST_LABELS).itertuples():
        text = " ".join(point.label.split())
        text = text if len(text) <= 48 else f"{text[:24]}…{text[-23:]}"
        colour = BLUE if point.front else _GREY
        look: dict[str, Any] = {
            "size": 8,
            "color": colour,
            "va": "center",
            "parse_math": False,
            "textcoords": "offset points",
        }
        for height, side in itertools.product((-12, 12, -23, 23, -34, 34, -45, 45), (1, -1)):
            label = axes.annotate(
                text, (point.x, point.y), (side * 12, height), ha="left" if side > 0 else "right", **look
            )
            box = label.get_window_extent()
            if room.contains(*box.min) and room.contains(*box.max) and not box.count_overlaps(taken):
                taken.append(box)
                line = {"arrowstyle": "-", "color": colour, "linewidth": 0.5, "shrinkA": 0}
                axes.annotate("", (point.x, point.y), (side * 11, height), arrowprops=line, **look)
                break
            label.remove()


def _finding(front: pd.DataFrame, total: int) -> str:
    if front.empty:
        return "Say which way is better to see the front"
    verb = "is" if len(front) == 1 else "are"
    return f"{len(front)} of {total} {verb} on the front: no other is better on both axes"


def draw_front(points: pd.DataFrame, x: Axis, y: Axis, footnote: str) -> Figure:
    """`points` is the table of `over_seeds`, with a boolean `front`."""
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    FigureCanvasAgg(figure)
    axes, points = figure.subplots(), points.sort_values("front", ascending=False, kind="stable")
    for name, axis in (("x", x), ("y", y)):
        unit, size = axis.unit(points[name])
        points[[name, f"{name}_sd"]] /= size
        getattr(axes, f"set_{name}label")(axis.title(unit), parse_math=False)
        if points[name].min() > 0 and math.log10(points[name].max() / points[name].min()) > 1.5:
            getattr(axes, f"set_{name}scale")("log")
    front = points[points.front].sort_values("x")
    for part, colour, marker, name in (
        (front, BLUE, "o", "on the Pareto front"),
        (points[~points.front], _GREY, "s", "beaten" if len(front) else "experiments"),
    ):
        if len(part):
            axes.errorbar(
                part.x, part.y, part.y_sd, part.x_sd, "none", color=colour, linewidth=0.8, alpha=0.6
            )
            size = 6 if colour == BLUE else 4
            axes.plot(part.x, part.y, marker, color=colour, markersize=size, zorder=size, label=name)
    if points.runs.max() > 1:
        axes.plot([], [], "|", color=_GREY, markersize=12, label="± one standard deviation over seeds")
    axes.plot(front.x, front.y, color=BLUE, linewidth=0.8, linestyle="--")
    axes.margins(0.15)
    axes.set_title(footnote, size=8, parse_math=False, wrap=True)
    figure.suptitle(_finding(front, len(points)))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # the labels are placed for this layout
    _label(axes, points)
    return figure
