"""The output folder, which appears whole or not at all."""

import errno
import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from nbutils.report import byte_size
from nbutils.store.writing import flush_to_disk


def _nearest_existing(target: Path) -> Path:
    for parent in target.parents:
        if parent.exists():
            return parent
    raise FileNotFoundError(f"{target} cannot be made, because there is no drive {target.anchor}")


def checked_target(target: str | Path) -> Path:
    path = Path(target).expanduser()
    if os.path.lexists(path) or path.resolve().exists():
        raise FileExistsError(f"{path} already exists, and is never overwritten; choose a new folder")
    path = path.resolve()
    parent = _nearest_existing(path)
    if not parent.is_dir():
        raise NotADirectoryError(f"{target} cannot be made, because {parent} is a file")
    if not os.access(parent, os.W_OK):
        raise PermissionError(f"{target} cannot be made, because you may not write in {parent}")
    return path


def _no_space(target: Path, nbytes: int) -> OSError:
    free = shutil.disk_usage(_nearest_existing(target)).free
    return OSError(
        errno.ENOSPC,
        f"no space left on the disk for {target}, which needs {byte_size(nbytes)} ({byte_size(free)} free); "
        "nothing was written",
    )


@contextmanager
def building(target: Path, nbytes: int) -> Iterator[Path]:
    """A hidden folder on the same disk, which becomes `target` if all goes well."""
    parent, prefix = _nearest_existing(target), f".{target.name[:50]}.nbutils-partial-"
    for leftover in parent.glob(f"{glob.escape(prefix)}*"):  # of a process that was killed outright
        owner = leftover.name.removeprefix(prefix).partition("-")[0]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(leftover, ignore_errors=True)
    if shutil.disk_usage(parent).free < nbytes:
        raise _no_space(target, nbytes)
    partial = parent / f"{prefix}{os.getpid()}-{os.urandom(4).hex()}"
    try:
        partial.mkdir()
        yield partial
        flush_to_disk(partial)
        checked_target(target).parent.mkdir(parents=True, exist_ok=True)
        partial.rename(target)
    except BaseException as error:
        shutil.rmtree(partial, ignore_errors=True)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise _no_space(target, nbytes) from error
        raise
