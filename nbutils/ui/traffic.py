"""The plot of a placement audit."""

from typing import TYPE_CHECKING

import matplotlib.pyplot as plt
from matplotlib.ticker import MaxNLocator
from nbutils.report import byte_size
from nbutils.ui.colours import BLUE, ORANGE

if TYPE_CHECKING:
    from nbutils.pytorch.placement.report import PlacementReport

_MOST_LINES = 15


def plot_traffic(report: "PlacementReport") -> None:
    groups = report.by_line()
    shown = groups[:_MOST_LINES]
    figure, axes = plt.subplots(figsize=(8, 1.5 + 0.35 * len(shown)), layout="constrained")
    for kind, colour, hatch in (("upload", ORANGE, ""), ("sync", BLUE, "//")):
        rows = {row: group for row, group in enumerate(shown) if group[0].kind == kind}
        if rows:
            counts = [len(group) for group in rows.values()]
            bars = axes.barh(
                list(rows), counts, 0.6, color=colour, hatch=hatch, edgecolor="white", label=kind
            )
            axes.bar_label(bars, [byte_size(sum(e.nbytes for e in g)) for g in rows.values()], padding=4)
    axes.set_yticks(range(len(shown)), [group[0].short_location for group in shown], parse_math=False)
    axes.set_ylim(max(len(shown), 1) - 0.4, -0.6)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.margins(x=0.15)
    axes.set_xlabel(
        "events" if shown == groups else f"events (the busiest {len(shown)} of {len(groups)} lines)"
    )
    figure.suptitle(f"{report.finding},\n{report.where}")
    if shown:
        figure.legend(loc="outside right center", frameon=False)
    else:
        axes.set_axis_off()
    plt.show()
