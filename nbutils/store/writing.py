"""Writes files and folders whole or not at all."""

import errno
import glob
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from nbutils.report import byte_size


def _nearest_existing(target: Path) -> Path:
    return next((parent for parent in target.parents if parent.exists()), target.parent)


def check_new(target: Path) -> None:
    """Refuses, before any long work, a name that is taken or cannot be made."""
    parent = _nearest_existing(target)
    if os.path.lexists(target):
        raise FileExistsError(f"{target} already exists, and is never overwritten; choose a new name")
    if not parent.is_dir():
        raise NotADirectoryError(f"{target} cannot be made, because {parent} is a file, or no drive")
    if not os.access(parent, os.W_OK):
        raise PermissionError(f"{target} cannot be made, because you may not write in {parent}")


@contextmanager
def whole(target: Path, nbytes: int = 0, remedy: str = "") -> Iterator[Path]:
    """Yields a path in a hidden folder. If all goes well, what is made there becomes `target`.

    Files made beside that path come along, and first. `nbytes` is the size, where it is known.
    """
    stem = os.fsencode(target.name)[:200].decode(errors="ignore")  # a name may have 255 bytes
    parent, prefix = _nearest_existing(target), f".{stem}.nbutils-partial-"
    for leftover in parent.glob(f"{glob.escape(prefix)}[0-9]*-*"):  # of a process that was killed outright
        if not psutil.pid_exists(int(leftover.name.removeprefix(prefix).partition("-")[0])):
            shutil.rmtree(leftover, ignore_errors=True)
    hidden = parent / f"{prefix}{os.getpid()}-{os.urandom(4).hex()}"
    try:
        if shutil.disk_usage(parent).free < nbytes:
            raise OSError(errno.ENOSPC, "too little space")
        hidden.mkdir()  # not by tempfile, whose private rights Windows would pass on to the result
        yield hidden / target.name
        for path in filter(Path.is_file, hidden.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())  # or a power cut could leave the name on a file of zeros
        target.parent.mkdir(parents=True, exist_ok=True)
        for path in sorted(hidden.iterdir(), key=lambda path: path.name == target.name):
            path.replace(target.with_name(path.name))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        need = f", which needs {byte_size(nbytes)}" if nbytes else ""
        free = byte_size(shutil.disk_usage(parent).free)
        message = f"no space left on the disk for {target}{need} ({free} free); nothing was written{remedy}"
        raise OSError(error.errno, message) from error
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


def write_whole(path: Path, content: bytes) -> None:
    with whole(path) as unfinished:
        unfinished.write_bytes(content)


def write_numbered(folder: Path, stem: str, suffix: str, content: bytes) -> Path:
    """Takes the first free name of `stem-1`, `stem-2` and so on."""
    paths = (folder / f"{stem}-{number}{suffix}" for number in itertools.count(1))
    path = next(path for path in paths if not path.exists())
    write_whole(path, content)
    return path
