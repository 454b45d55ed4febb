"""Which runs count, which way is better, and which are beaten by none."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

_COST = {"time", "seconds", "ms", "latency", "memory", "mem"}
_RATE = {"throughput", "speed", "fps"}
_LOWER = {"loss", "error", "perplexity", "ppl", "forgetting", "drift", "size", "params", "bytes"}
_LOWER |= {"wer", "cer", "fid", "lpips", "mse", "mae", "rmse"}
_HIGHER = {"accuracy", "acc", "similarity", "f1", "precision", "recall", "auc", "bleu", "rouge", "rougel"}
_HIGHER |= {"psnr", "ssim", "iou", "miou", "reward"}
_SAME_EXPERIMENT = ("experiment_name", "model_id", "dataset", "accelerator", "memory_kind", "settings")


def _words(metric: str) -> set[str]:
    return set(re.split(r"[\W_]+", re.sub(r"per_(sec|second|s)\b", "throughput", metric.lower())))


def depends_on_hardware(metric: str) -> bool:
    return bool(_words(metric) & (_COST | _RATE))


def better(metric: str) -> str | None:
    """The direction, "lower" or "higher", by the words in its name. None when they do not tell."""
    words = _words(metric)
    if words & _RATE:
        return "higher"
    lower, higher = bool(words & (_COST | _LOWER)), bool(words & _HIGHER)
    return None if lower == higher else "lower" if lower else "higher"


def finished(frame: pd.DataFrame) -> pd.DataFrame:
    """A run that stopped early would win on time and memory."""
    return frame[~frame["status"].isin(["failed", "canceled"])] if "status" in frame else frame


def numbers(frame: pd.DataFrame, columns: list[str]) -> np.ndarray:
    """The columns as floats, with NaN for whatever is missing or infinite."""
    for name in columns:
        if name not in frame:
            raise ValueError(f"there is no column {name!r}; there are {', '.join(map(str, frame.columns))}")
        if not pd.api.types.is_numeric_dtype(frame[name]) and frame[name].notna().any():
            raise ValueError(f"the column {name!r} does not hold numbers")
    values = frame[columns].astype("Float64").to_numpy(float, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def pareto_front(
    frame: pd.DataFrame, minimize: str | Iterable[str] = (), maximize: str | Iterable[str] = ()
) -> pd.DataFrame:
    """The rows that no other row beats, in their order. Ties stay; failed and incomplete runs do not."""
    low, high = ([names] if isinstance(names, str) else list(names) for names in (minimize, maximize))
    if not low + high:
        raise ValueError("name at least one column in minimize or maximize")
    if both := set(low) & set(high):
        raise ValueError(f"{both.pop()!r} is in both minimize and maximize")
    frame = finished(frame)
    costs = numbers(frame, low + high) * ([1] * len(low) + [-1] * len(high))
    complete = np.flatnonzero(~np.isnan(costs).any(axis=1))
    front, kept = np.empty(costs.shape[::-1]), list[int]()
    for row in complete[np.lexsort(costs[complete].T)]:  # in this order, only an earlier row can beat a row
        rivals, cost = front[:, : len(kept)], costs[row, :, None]
        if not ((rivals <= cost).all(axis=0) & (rivals < cost).any(axis=0)).any():
            front[:, len(kept)] = costs[row]
            kept.append(row)
    return frame.iloc[sorted(kept)]


def _labels(experiments: pd.DataFrame) -> pd.Series:
    """Each one's name, and for namesakes whatever tells them apart."""
    labels = experiments["experiment_name"].astype(str)
    for column in ("model_id", "dataset", "accelerator", "learning_rate"):
        if column in experiments:
            values = experiments[column].map(lambda v: "unknown" if pd.isna(v) else str(v))
            differs = values.groupby(labels).transform("nunique") > 1
            labels = labels.mask(differs, labels + (", lr " if column == "learning_rate" else ", ") + values)
    count = (labels.groupby(labels).cumcount() + 1).astype(str)
    return labels.mask(labels.duplicated(keep=False), labels + " #" + count)


def over_seeds(runs: pd.DataFrame, x: str, y: str) -> pd.DataFrame:
    """One row an experiment: `label`, `runs`, the means `x` and `y`, and their deviations `x_sd` and `y_sd`.

    Runs are pooled only if they differ in nothing but the seed.
    """
    keys = [name for name in (*_SAME_EXPERIMENT, "learning_rate") if name in runs]
    table = runs[keys].reset_index(drop=True)
    table[["x", "y"]] = numbers(runs, [x, y])
    groups = table.groupby(keys, dropna=False, sort=False, observed=True)
    pooled = groups.agg(
        runs=("x", "size"), x=("x", "mean"), x_sd=("x", "std"), y=("y", "mean"), y_sd=("y", "std")
    ).reset_index()
    return pooled.assign(label=_labels(pooled)).drop(columns=keys)
