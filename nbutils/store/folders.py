"""Reads what any model's folder holds, and names a file that is damaged."""

import hashlib
import json
import re
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from nbutils.errors import InputError


def file_sizes(folder: Path) -> dict[str, int]:
    """By relative path. A part of a pipeline may be a link to a folder, which rglob does not enter."""
    found = {*folder.rglob("*"), *folder.glob("*/*")}
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in found if file.is_file()}


def is_export(files: Collection[str]) -> bool:
    pattern = r"(.+/)?openvino.*\.xml" if "model_index.json" in files else r"[^/]+\.xml"
    return any(re.fullmatch(pattern, file) for file in files)


def what_instead(folder: Path) -> str:
    """Ends the error about a folder that holds no model of the kind that is needed."""
    if (folder / "adapter_config.json").exists():
        return "; it is an adapter, so merge it into its base model and save that"
    found = [*folder.glob("*.xml"), *folder.glob("*.onnx"), *folder.glob("*/config.json")]
    names = [str(path.parent if path.suffix == ".json" else path) for path in sorted(found)]
    return f"; did you mean {' or '.join(names[:3])}?" if names else ""


def revision(folder: Path, files: Iterable[str]) -> str:
    """Changes with the files' sizes and times."""
    statuses = {file: (folder / file).stat() for file in sorted(files)}
    stamps = [(file, status.st_size, status.st_mtime_ns) for file, status in statuses.items()]
    return hashlib.sha256(json.dumps([str(folder), stamps]).encode()).hexdigest()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json copes with a BOM and with UTF-16
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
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
    """The library holds the header against the file's size."""
    import safetensors  # the cache needs no extra

    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
    try:
        safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged ({error}); fetch it again") from None
