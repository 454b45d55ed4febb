"""Lists a folder, and reads JSON, .npz and safetensors files with errors that name the file."""

import hashlib
import json
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nbutils.errors import InputError

_MAX_DEPTH = 50


def file_sizes(folder: Path) -> dict[str, int]:
    """By relative path. A part of a pipeline may be a link to a folder, which rglob does not enter."""
    found = {*folder.rglob("*"), *folder.glob("*/*")}
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in found if file.is_file()}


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


def check_safetensors(path: Path) -> None:
    """The library compares the header with the file's size."""
    import safetensors  # the cache needs no extra

    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
    try:
        safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged ({error}); fetch it again") from None
