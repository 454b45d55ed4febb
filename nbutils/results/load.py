"""Finds result files, and puts them in one table."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from nbutils.results.schema import NUMBERS, TEXT, read_row
from nbutils.store.names import Name, as_path, as_text

_FIRST = ("experiment_name", "model_id", "accelerator", "seed", "status")
_NAMED_FILES = 10


def _raise(error: OSError) -> None:
    raise error


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, onerror=_raise):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(".json") and not name.startswith("."):
                yield Path(parent, name)


def _result_folders(folder: Path) -> list[Path]:
    """A checkout of PEFT also holds the experiments' configs, which are JSON but not results."""
    for pattern in ("method_comparison/*/results", "*/results", "results"):
        found = [path for path in folder.glob(pattern) if path.with_name("experiments").is_dir()]
        if found and "method_comparison" in found[0].resolve().parts:
            return sorted(found)
    return [folder]


def _files(source: Name) -> list[Path]:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"expected a file or a folder, not {source!r:.60}; for a list, use load_results(*paths)"
        )
    path = as_path(source)
    if not as_text(source) or not path.exists():
        raise FileNotFoundError(f"there is no file or folder at {str(source)!r}")
    if not path.is_dir():
        return [path]
    if not (files := [file for folder in _result_folders(path) for file in _files_under(folder)]):
        raise ValueError(f"there are no .json files in {path}")
    return files


def to_frame(rows: list[dict[str, Any]]) -> pd.DataFrame:
    metrics = dict.fromkeys(key for row in rows for key in row if key not in TEXT and key not in NUMBERS)
    frame = pd.DataFrame(rows, columns=list(dict.fromkeys([*_FIRST, *metrics, *NUMBERS, *TEXT])))
    # A column with no value at all would otherwise hold objects.
    return frame.astype({name: float for name in (*metrics, *NUMBERS) if frame[name].dtype == object})


def load_results(*paths: Name, skip_bad: bool = False) -> pd.DataFrame:
    """One row a run, from files and from folders at any depth. A missing figure is NaN.

    A broken or foreign file raises `ValueError`. With `skip_bad`, it is named in a warning instead.
    """
    if not paths:
        raise ValueError("load_results needs at least one file or folder")
    rows, problems = [], []
    for file in {file.resolve(): file for path in paths for file in _files(path)}.values():
        try:
            rows.append(read_row(file))
        except ValueError as error:
            problems.append(f"{file}: {error}")
    if problems:
        more = [f"and {len(problems) - _NAMED_FILES} more"] * (len(problems) > _NAMED_FILES)
        listing = "\n".join(problems[:_NAMED_FILES] + more)
        if not (skip_bad and rows):
            raise ValueError(listing + "\nPass skip_bad=True to load the other files." * bool(rows))
        warnings.warn(f"Skipped {listing}", stacklevel=2)
    return to_frame(rows)
