"""The explorer of comparison results: axes, filters, the Pareto front, a table and CSV export."""

import base64
import io
import math
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import numpy as np
import pandas as pd
from nbutils.report import byte_size, html_table
from nbutils.results import ranking
from nbutils.results.export import to_csv
from nbutils.store.names import as_path
from nbutils.store.writing import write_numbered
from nbutils.ui.front import Axis, draw_front
from nbutils.ui.widgets import Dropdown

_FILTERS = {"model": "model_id", "dataset": "dataset", "accelerator": "accelerator"}
_DIRECTIONS = [("which way is better?", None), ("lower is better", "lower"), ("higher is better", "higher")]
_TABLE_ROWS = 200


def _names(runs: pd.DataFrame, column: str) -> pd.Series:
    values = runs[column] if column in runs else pd.Series(None, runs.index, object)
    return values.map(lambda value: "unknown" if pd.isna(value) else str(value)).astype(object)


def _listing(runs: pd.DataFrame, column: str) -> list[str]:
    return sorted(set(_names(runs, column)))


def _cautions(runs: pd.DataFrame, metrics: list[str]) -> list[str]:
    """Why the plotted runs may not be comparable."""
    physical = [metric for metric in metrics if ranking.depends_on_hardware(metric)]
    memory = [metric for metric in physical if "memory" in metric]
    cautions = []
    for affected, column, what in (
        (physical, "accelerator", "different hardware"),
        (memory, "memory_kind", "different kinds of memory"),
        (metrics, "dataset", "different data sets"),
    ):
        if affected and len(names := _listing(runs, column)) > 1:
            cautions.append(f"This plot compares {' and '.join(affected)} across {what}: {'; '.join(names)}.")
    return cautions


def _cell(metric: str, mean: float, deviation: float) -> str:
    numbers = [mean, deviation] if deviation > 0 else [mean]
    if "memory" in metric or metric == "file_size":
        return " ± ".join(byte_size(round(number)) for number in numbers)
    largest = max(map(abs, numbers))
    # Both get the decimals that show three digits of the larger.
    form = f",.{max(0, 2 - math.floor(math.log10(largest)))}f" if 1e-4 <= largest < math.inf else ".3g"
    return " ± ".join(format(number, form) for number in numbers) + " s" * metric.endswith("_time")


def _table(points: pd.DataFrame, x: Axis, y: Axis, left_out: pd.DataFrame) -> str:
    points = points.sort_values(["front", "y"], ascending=[False, y.better == "lower"], kind="stable")
    rows = [("experiment", "runs", x.metric, y.metric, "")]
    for p in points.head(_TABLE_ROWS).itertuples():
        cells = _cell(x.metric, p.x, p.x_sd), _cell(y.metric, p.y, p.y_sd)
        rows.append((p.label, str(p.runs), *cells, "on the front" * p.front))
    for run in left_out.head(_TABLE_ROWS + 1 - len(rows)).to_dict("records"):
        why = [str(run[key])[:200] for key in ("status", "error_msg") if pd.notna(run.get(key))]
        reason = ": ".join(why) if why[:1] in (["failed"], ["canceled"]) else "lacks one of these figures"
        rows.append((str(run["experiment_name"]), "1", "", "", reason))
    hidden = len(points) + len(left_out) + 1 - len(rows)
    more = f"<p>{hidden:,} more rows are in the CSV.</p>" * (hidden > 0)
    look = 'class="jp-RenderedHTMLCommon" style="max-height:24em;overflow:auto"'
    return f"<div {look}>{html_table(rows)}{more}</div>"


class Explorer(widgets.VBox):
    """`fields` holds the dropdowns, `runs` the rows that pass the filters, and `points` what is plotted."""

    def __init__(self, frame: pd.DataFrame, metrics: list[str], x: str, y: str, folder: Path) -> None:
        self._frame, self._folder = frame, folder
        self.fields: dict[str, Dropdown] = {}
        for axis, metric in (("x", x), ("y", y)):
            self.fields[axis] = Dropdown(options=metrics, value=metric, description=f"{axis} axis")
            self.fields[f"{axis} direction"] = Dropdown(options=_DIRECTIONS)
            self.fields[f"{axis} direction"].value = ranking.better(metric)
        for name, column in _FILTERS.items():
            options = [("all", None), *((value, value) for value in _listing(frame, column))]
            self.fields[name] = Dropdown(options=options, description=name)
        for field in self.fields.values():
            field.observe(self._changed, names="value")
        self.picture = widgets.Image(format="png", layout={"max_width": "900px", "object_fit": "contain"})
        self.message, self.table, self.saved = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self.export_button = widgets.Button(description="Export CSV")
        self.export_button.on_click(self._export)
        controls = list(self.fields.values())
        rows = [controls[:2], controls[2:4], controls[4:], [self.export_button, self.saved]]
        *above, below = (widgets.HBox(row, layout={"flex_flow": "row wrap"}) for row in rows)
        super().__init__([*above, self.message, self.picture, self.table, below])
        self._draw()

    def __repr__(self) -> str:
        return "(The explorer is drawn when this notebook runs in Jupyter.)"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """A viewer that has no widgets, such as GitHub, shows the picture."""
        picture = {"image/png": base64.b64encode(self.picture.value).decode()} if self.picture.value else {}
        return super()._repr_mimebundle_(**options) | picture

    def _changed(self, change: dict[str, Any]) -> None:
        for axis in "xy":
            direction = self.fields[f"{axis} direction"]
            if change["owner"] is self.fields[axis] and direction.value != ranking.better(change["new"]):
                direction.value = ranking.better(change["new"])  # this draws
                return
        try:
            self._draw()
        except Exception as error:  # Jupyter hides an error in a handler, and would leave the old picture
            self.picture.layout.display, self.table.value = "none", ""
            self.message.value = f"<b>Not drawn:</b> {escape(str(error))}"

    def _draw(self) -> None:
        self.runs = self._frame
        for name, column in _FILTERS.items():
            if self.fields[name].value is not None:
                self.runs = self.runs[_names(self.runs, column) == self.fields[name].value]
        x, y = (Axis(self.fields[axis].value, self.fields[f"{axis} direction"].value) for axis in "xy")
        done = ranking.finished(self.runs)
        plotted = done[~np.isnan(ranking.numbers(done, [x.metric, y.metric])).any(axis=1)]
        self.points = ranking.over_seeds(plotted, x.metric, y.metric).assign(front=False)
        if x.better and y.better:
            low, high = (
                [n for n, a in (("x", x), ("y", y)) if a.better == way] for way in ("lower", "higher")
            )
            self.points.loc[ranking.pareto_front(self.points, low, high).index, "front"] = True
        cautions = _cautions(plotted, [*dict.fromkeys([x.metric, y.metric])])
        count = (
            f"{len(plotted)} of {len(self.runs)} runs are plotted: {len(self.runs) - len(done)} did not "
            f"finish, and {len(done) - len(plotted)} lack a figure."
        )
        notes = [f"<b>Warning:</b> {escape(caution)}" for caution in cautions]
        notes += [count] * (len(plotted) < len(self.runs)) + [
            "No run passes these filters."
        ] * self.runs.empty
        self.message.value = "<br>".join(notes)
        self.table.value = _table(self.points, x, y, self.runs.drop(plotted.index))
        png = io.BytesIO()
        if len(plotted):
            where = "; ".join(_listing(plotted, "accelerator"))
            footnote = " ".join(cautions) or f"Measured on {where}"
            draw_front(self.points, x, y, footnote[:400]).savefig(png, format="png")
        self.picture.value, self.picture.layout.display = png.getvalue(), None if len(plotted) else "none"

    def _export(self, _button: widgets.Button) -> None:
        try:
            path = write_numbered(self._folder, "results", ".csv", to_csv(self.runs))
        except OSError as error:
            self.saved.value = f"<b>Not saved:</b> {escape(str(error))}"
        else:
            self.saved.value = f"Saved {len(self.runs)} runs as {escape(str(path))}."


def explore_results(
    frame: pd.DataFrame, *, x: str | None = None, y: str | None = None, folder: str | Path = "exports"
) -> Explorer:
    """An app for the table that `load_results` gives. Its button saves the filtered runs in `folder`."""
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"expected a DataFrame, such as load_results gives, not {frame!r:.60}")
    if frame.empty or "experiment_name" not in frame:
        raise ValueError("the table needs at least one row, and a column named experiment_name")
    numeric = frame.select_dtypes("number").dropna(axis="columns", how="all")
    metrics = [name for name in numeric if isinstance(name, str) and name != "seed"]
    for name in (x, y):
        if name is not None and name not in metrics:
            raise ValueError(f"no run has a number for {name!r}; the metrics are {', '.join(metrics)}")
    if not metrics:
        raise ValueError("the table has no numbers to plot")
    x = x or next((name for name in ("accelerator_memory_max", "total_time") if name in metrics), metrics[0])
    y = y or min(metrics, key=lambda n: (n == x, not n.startswith("test"), ranking.better(n) != "higher"))
    return Explorer(frame.reset_index(drop=True), metrics, x, y, as_path(folder))
