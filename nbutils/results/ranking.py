"""Ranks runs: finds each metric's direction and the Pareto front, and averages over seeds."""

import itertools
import re
import warnings
from collections.abc import Iterable

import numpy as np
import pandas as pd
from nbutils.errors import InputError

_COST = {"time", "seconds", "ms", "latency", "memory", "mem"}
_RATE = {"throughput", "speed", "fps"}
_LOWER = {"loss", "error", "perplexity", "ppl", "forgetting", "drift", "size", "params", "bytes"}
_LOWER |= {"wer", "cer", "fid", "lpips", "mse", "mae", "rmse"}
_HIGHER = {"accuracy", "acc", "similarity", "f1", "precision", "recall", "auc", "bleu", "rouge", "rougel"}
_HIGHER |= {"psnr", "ssim", "iou", "miou", "reward"}
_SAME_EXPERIMENT = ("experiment_name", "model_id", "dataset", "accelerator", "memory_kind", "settings")
RANKED_WITHIN = ("dataset", "accelerator")


def better(metric: str) -> str | None:
    """The direction, "lower" or "higher", by the words in its name. None if the name does not say."""
    words = set(re.split(r"[\W_]+", re.sub(r"per_(sec|second|s)\b", "throughput", metric.lower())))
    if words & _RATE:
        return "higher"
    lower, higher = bool(words & (_COST | _LOWER)), bool(words & _HIGHER)
    return None if lower == higher else "lower" if lower else "higher"


def finished(frame: pd.DataFrame) -> pd.DataFrame:
    """A run that stopped early would win on time and memory."""
    return frame[~frame["status"].isin(["failed", "canceled"])] if "status" in frame else frame


def _require(frame: pd.DataFrame, columns: list[str]) -> None:
    for name in columns:
        if name not in frame:
            raise InputError(f"there is no column {name!r}; there are {', '.join(map(str, frame.columns))}")


def names(runs: pd.DataFrame, column: str) -> pd.Series:
    """The column as text. A missing value or a missing column gives "unknown"."""
    values = runs[column] if column in runs else pd.Series(None, runs.index, object)
    return values.astype(object).where(values.notna(), "unknown").map(str).astype(object)


def numbers(frame: pd.DataFrame, columns: list[str]) -> np.ndarray:
    """The columns as floats, with NaN for whatever is missing or infinite."""
    _require(frame, columns)
    for name in columns:
        if not pd.api.types.is_numeric_dtype(frame[name]) and frame[name].notna().any():
            raise InputError(f"the column {name!r} does not hold numbers")
    values = frame[columns].astype("Float64").to_numpy(float, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def _group_numbers(frame: pd.DataFrame, columns: Iterable[str]) -> np.ndarray:
    """For each row, a number that it shares with the rows that agree in these columns."""
    seen: dict[tuple[str, ...], int] = {}
    keys = zip([""] * len(frame), *(names(frame, column) for column in columns), strict=True)
    return np.array([seen.setdefault(key, len(seen)) for key in keys], int)


def pareto_front(
    frame: pd.DataFrame,
    minimize: str | Iterable[str] = (),
    maximize: str | Iterable[str] = (),
    *,
    within: str | Iterable[str] | None = None,
) -> pd.DataFrame:
    """The rows that no other row beats, in their order. Ties stay; failed and incomplete runs do not.

    Rows compete only if they agree in the columns `within`: by default, the data set and the hardware.
    """
    given = minimize, maximize, () if within is None else within
    low, high, shared = ([columns] if isinstance(columns, str) else list(columns) for columns in given)
    _require(frame, shared)
    if not low + high:
        raise InputError("name at least one column in minimize or maximize")
    if both := set(low) & set(high):
        raise InputError(f"{both.pop()!r} is in both minimize and maximize")
    frame = finished(frame)
    costs = numbers(frame, low + high) * ([1] * len(low) + [-1] * len(high))
    complete = np.flatnonzero(~np.isnan(costs).any(axis=1))
    groups = _group_numbers(frame, RANKED_WITHIN if within is None else shared)
    if within is None and (count := len(set(groups[complete]))) > 1:
        problem = f"These runs come from {count} pairs of data set and hardware, and each has its own front"
        warnings.warn(f"{problem}. Pass within= to choose the columns that define a group.", stacklevel=2)
    front, kept = np.empty(costs.shape[::-1]), list[int]()
    order = complete[np.lexsort((*costs[complete].T, groups[complete]))]  # only an earlier row can beat a row
    for _, rows in itertools.groupby(order, groups.__getitem__):
        start = len(kept)
        for row in rows:
            earlier, cost = front[:, start : len(kept)], costs[row, :, None]
            if not ((earlier <= cost).all(axis=0) & (earlier < cost).any(axis=0)).any():
                front[:, len(kept)] = costs[row]
                kept.append(row)
    return frame.iloc[sorted(kept)]


def _labels(experiments: pd.DataFrame) -> pd.Series:
    """Each experiment's name. Equal names get the settings in which they differ."""
    labels = experiments["experiment_name"].astype(str)
    for column in ("model_id", "dataset", "accelerator", "learning_rate"):
        if column in experiments:
            values = names(experiments, column)
            differs = values.groupby(labels).transform("nunique") > 1
            labels = labels.mask(differs, labels + (", lr " if column == "learning_rate" else ", ") + values)
    count = (labels.groupby(labels).cumcount() + 1).astype(str)
    return labels.mask(labels.duplicated(keep=False), labels + " #" + count)


def over_seeds(runs: pd.DataFrame, x: str, y: str) -> tuple[pd.DataFrame, np.ndarray]:
    """One row per experiment, and for each run the number of its row. Only seeds may differ within one.

    The columns are `label`, `runs`, the means `x` and `y`, their deviations `x_sd` and `y_sd`, and those
    of `RANKED_WITHIN`.
    """
    keys = [name for name in (*_SAME_EXPERIMENT, "learning_rate") if name in runs]
    rows = _group_numbers(runs, keys)
    groups = pd.DataFrame(numbers(runs, [x, y]), columns=["x", "y"]).groupby(rows)
    pooled = groups.agg(
        runs=("x", "size"), x=("x", "mean"), x_sd=("x", "std"), y=("y", "mean"), y_sd=("y", "std")
    )
    first = runs.iloc[np.unique(rows, return_index=True)[1]].reset_index(drop=True)
    return pooled.assign(label=_labels(first), **{name: names(first, name) for name in RANKED_WITHIN}), rows
