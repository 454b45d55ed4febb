"""Lists a folder, and reads JSON and .npz files with errors that name the file."""

import hashlib
import json
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nbutils.errors import InputError

_MAX_DEPTH = 50


def list_files(folder: Path, depth: int | None = None) -> list[str]:
    """Relative paths, through links too. A hidden or circular folder is listed by its name and a slash.

    Without a `depth`, a folder that cannot be read is an error.
    """
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=None if depth else raise_error):
        inside, real = Path(parent).relative_to(folder), Path(parent).resolve()
        closed = [n for n in folders if n.startswith(".") or real.is_relative_to((real / n).resolve())]
        found += [(inside / name).as_posix() for name in names]
        found += [f"{(inside / name).as_posix()}/" for name in closed]
        folders[:] = [] if len(inside.parts) + 1 == depth else [n for n in folders if n not in closed]
    return sorted(found)


def raise_error(error: OSError) -> None:
    """For `os.walk`, which would skip a folder that it cannot read."""
    raise error


def file_sizes(folder: Path) -> dict[str, int]:
    paths = {file: folder / file for file in list_files(folder, _MAX_DEPTH)}
    return {file: path.stat().st_size for file, path in paths.items() if path.is_file()}


def revision(folder: Path, files: Iterable[str]) -> str:
    """Changes with the files' sizes and times."""
    statuses = {file: (folder / file).stat() for file in sorted(files)}
    stamps = [(file, status.st_size, status.st_mtime_ns) for file, status in statuses.items()]
    return hashlib.sha256(json.dumps([str(folder), stamps]).encode()).hexdigest()


def read_json(path: Path) -> dict[str, Any]:
    too_deep = InputError(f"{path} is nested more than {_MAX_DEPTH} levels deep, which no model's file is")
    try:
        content = json.loads(path.read_bytes())  # from bytes, json copes with a BOM and with UTF-16
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    level: list[Any] = [content]
    for _ in range(_MAX_DEPTH):  # libraries copy a config recursively, and fail long before json does
        children = (value.values() if isinstance(value, dict) else value for value in level)
        level = [child for values in children for child in values if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_arrays(path: Path) -> dict[str, Any]:
    """From an .npz file."""
    import numpy as np  # the cache needs no extra

    if not zipfile.is_zipfile(path):
        problem = "is not an .npz file" if path.exists() else f"does not exist in {path.absolute().parent}"
        raise InputError(f"{path} {problem}; write one with numpy.savez")
    try:
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    except Exception as error:  # zipfile, zlib and numpy each raise their own
        raise InputError(f"cannot read {path}: {error}; write it with numpy.savez") from None
