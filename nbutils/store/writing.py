"""Writes files whole or not at all."""

import itertools
import os
import uuid
from pathlib import Path


def flush_to_disk(folder: Path) -> None:
    """Call it before a rename: after a power cut, a file of the right size can hold zeros."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def write_whole(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with unfinished.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the name on an empty file
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_numbered(folder: Path, stem: str, suffix: str, content: bytes) -> Path:
    """Takes the first free name of `stem-1`, `stem-2` and so on."""
    paths = (folder / f"{stem}-{number}{suffix}" for number in itertools.count(1))
    path = next(path for path in paths if not path.exists())
    write_whole(path, content)
    return path
