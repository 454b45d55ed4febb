"""The conversion cache. An entry is complete or absent, whatever happens to the process that builds it."""

import errno
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock, Timeout
from nbutils.errors import InputError, NotAFolderError, StorageError
from nbutils.report import byte_size, text_table
from nbutils.store.folders import file_sizes, write_json
from nbutils.store.names import as_path, as_text
from nbutils.store.writing import atomic_write

MANIFEST = "nbutils-entry.json"
_FORMAT = 1
# Only names of this form are ever listed or deleted, so the cache can share a folder with other files.
_ENTRY_NAME = re.compile(r"nbutils-compiled|nbutils-[\w.-]+-[0-9a-f]{16}")
_REMEDY = "; free some space, run `python -m nbutils cache clear`, or set NBUTILS_CACHE_DIR to another disk"
_COMPILED_GB = "16"  # what notebook 02 compiles for a 1.6B Sana, by the sizes of its parts
_LONGEST_FILE = 70  # characters of a path within an entry, while it is built


@dataclass(frozen=True)
class Entry:
    name: str
    path: Path  # for an unfinished one, the folder that hides it
    nbytes: int
    state: str  # ready, damaged or unfinished
    key: Mapping[str, Any]


def cache_dir() -> Path:
    """Where conversions are kept: `NBUTILS_CACHE_DIR`, or the user's cache folder."""
    chosen = as_text(os.environ.get("NBUTILS_CACHE_DIR", ""))
    if not chosen:
        return platformdirs.user_cache_path("accelerator-notebooks", appauthor=False)
    folder = as_path(chosen).resolve()
    if folder.is_file():
        raise NotAFolderError(f"NBUTILS_CACHE_DIR names {folder}, which is not a folder")
    return folder


def compiled_dir() -> Path:
    """OpenVINO's own cache of compiled GPU models. It checks those files itself, and never removes one."""
    return cache_dir() / "nbutils-compiled"


def trim_compiled() -> None:
    """Keeps the compiled models that were used last, as far as `NBUTILS_COMPILED_GB` holds them."""
    limit = os.environ.get("NBUTILS_COMPILED_GB", "").strip() or _COMPILED_GB
    if not re.fullmatch(r"\d*\.?\d+", limit):
        raise InputError(f"NBUTILS_COMPILED_GB={limit!r}: expected a number of gigabytes, such as 4")
    room, found = float(limit) * 1e9, {}
    # By default, optimum-intel keeps its compiled models inside the conversion.
    for file in [*compiled_dir().glob("*"), *cache_dir().glob("nbutils-*/**/model_cache/*")]:
        with suppress(OSError):  # another process is trimming too
            found[file] = file.stat()
    for file, status in sorted(found.items(), key=lambda item: -max(item[1].st_atime, item[1].st_mtime)):
        if status.st_size <= room:
            room -= status.st_size
            continue
        with suppress(OSError):  # Windows cannot delete one that is in use
            file.chmod(0o600)  # nor one that is read-only, as OpenVINO makes them
            file.unlink()


def _key_if_complete(folder: Path) -> Mapping[str, Any] | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        is_complete = all((folder / name).stat().st_size == size for name, size in manifest["files"].items())
        return manifest["key"] if is_complete else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _lock(name: str) -> FileLock:
    """The operating system frees this lock when its holder dies."""
    return FileLock(cache_dir() / f"{name}.lock")


def cached(label: str, key: Mapping[str, Any], build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills for `key`. It runs only when no complete entry exists."""
    digest = hashlib.sha256(json.dumps([_FORMAT, key], sort_keys=True).encode()).hexdigest()[:16]
    entry = cache_dir() / f"nbutils-{re.sub(r'[^A-Za-z0-9_.-]+', '_', label)[:50]}-{digest}"
    trim_compiled()
    if _key_if_complete(entry) is not None:
        return entry
    try:
        holding = _lock(entry.name).acquire(timeout=0)
    except Timeout:
        print("Another process is making the same conversion; waiting for it.", flush=True)
        holding = _lock(entry.name).acquire()
    with holding:
        if _key_if_complete(entry) is None:
            _build_entry(entry, key, build)
    return entry


def _make_folder(folder: Path) -> None:
    """Tries the longest path now, since a conversion would reach it only after the download."""
    try:
        (longest := folder / ("x" * _LONGEST_FILE)).mkdir(parents=True)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENAMETOOLONG):  # Windows gives the first
            raise
        raise StorageError(
            f"the cache needs paths of {len(str(longest))} characters, which this system does not allow; "
            "set NBUTILS_CACHE_DIR to a shorter folder"
        ) from None
    longest.rmdir()


def _build_entry(entry: Path, key: Mapping[str, Any], build: Callable[[Path], None]) -> None:
    if entry.exists():
        print("The cached conversion is damaged; converting again.", flush=True)
    for leftover in list_entries(entry.name):
        shutil.rmtree(leftover.path, ignore_errors=True)
    with atomic_write(entry, remedy=_REMEDY) as folder:
        _make_folder(folder)
        build(folder)
        write_json(folder / MANIFEST, {"key": key, "files": file_sizes(folder)})


def list_entries(match: str = "") -> list[Entry]:
    """The entries whose name contains `match`, in any case."""
    entries, root = [], cache_dir()
    for folder in sorted([*root.glob("nbutils-*"), *root.glob(".partial-*/nbutils-*")]):
        name = folder.name
        if _ENTRY_NAME.fullmatch(name) and folder.is_dir() and match.lower() in name.lower():
            path = root / folder.relative_to(root).parts[0]
            finished = path.name == name
            key = _key_if_complete(path) if finished else None
            ready = key is not None or path == compiled_dir()
            state = "ready" if ready else "damaged" if finished else "unfinished"
            entries.append(Entry(name, path, sum(file_sizes(path).values()), state, key or {}))
    return entries


def describe(match: str = "") -> str:
    entries = list_entries(match)
    rows = [(entry.name, byte_size(entry.nbytes), entry.state) for entry in entries]
    total = byte_size(sum(entry.nbytes for entry in entries))
    return f"{text_table(rows)}\n{total} in {cache_dir()} (NBUTILS_CACHE_DIR moves it)".strip()


def _remove(entry: Entry) -> None:
    """Windows does not rename a folder whose files are open, so an entry that is in use stays intact."""
    folder = entry.path
    if entry.state != "unfinished":  # hidden first, so that an interrupted removal is listed as unfinished
        (folder := cache_dir() / f".partial-{time.time_ns()}").mkdir()
        try:
            entry.path.rename(folder / entry.name)
        except OSError:
            folder.rmdir()
            raise
    for file in folder.rglob("*"):
        if file.is_file() and not file.is_symlink():
            file.chmod(0o600)  # Windows cannot delete a read-only file
    shutil.rmtree(folder)


def clear(match: str = "") -> str:
    """Removes entries, except those being written or held open on Windows, and says what it did."""
    entries = list_entries(match)
    if match and not entries:
        raise InputError(f"no cache entry contains {match!r}; `nbutils cache list` shows them")
    lines, freed = [], 0
    for entry in entries:
        try:
            with _lock(entry.name).acquire(timeout=0):
                _remove(entry)
            freed += entry.nbytes
        except Timeout:
            lines.append(f"Kept {entry.name}: a conversion is writing it.")
        except OSError as error:
            lines.append(f"Could not free {entry.name} ({error.strerror}): stop any notebook that uses it.")
    return "\n".join([*lines, f"Freed {byte_size(freed)} in {cache_dir()}"])
