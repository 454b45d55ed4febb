"""The conversion cache. An entry is whole or absent, whatever happens to the process that builds it."""

import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock, Timeout
from nbutils.report import byte_size, text_table
from nbutils.store.writing import flush_to_disk

_MANIFEST = "nbutils-entry.json"
_FORMAT = 1
# Only names of this form are ever listed or deleted, so the cache can share a folder with other files.
_ENTRY_NAME = re.compile(r"(nbutils-[\w.-]+-[0-9a-f]{16}|nbutils-compiled)(?P<partial>\.partial-\d+)?")


@dataclass(frozen=True)
class Entry:
    path: Path
    nbytes: int
    state: str  # ready, damaged or unfinished
    key: Mapping[str, Any]


def cache_dir() -> Path:
    """Where conversions are kept: `NBUTILS_CACHE_DIR`, or the user's cache folder."""
    chosen = os.environ.get("NBUTILS_CACHE_DIR", "").strip()
    if not chosen:
        return platformdirs.user_cache_path("accelerator-notebooks", appauthor=False)
    folder = Path(chosen).expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"NBUTILS_CACHE_DIR names {folder}, which is not a folder")
    return folder


def compiled_dir() -> Path:
    """OpenVINO's own cache of compiled GPU models. It checks those files itself."""
    return cache_dir() / "nbutils-compiled"


def entry_path(label: str, key: Mapping[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps([_FORMAT, key], sort_keys=True).encode()).hexdigest()[:16]
    return cache_dir() / f"nbutils-{re.sub(r'[^A-Za-z0-9_.-]+', '_', label)[:50]}-{digest}"


def _sizes(folder: Path) -> dict[str, int]:
    return {
        file.relative_to(folder).as_posix(): file.stat().st_size
        for file in folder.rglob("*")
        if file.is_file()
    }


def _key_if_whole(folder: Path) -> Mapping[str, Any] | None:
    try:
        manifest = json.loads((folder / _MANIFEST).read_text(encoding="utf-8"))
        whole = all((folder / name).stat().st_size == size for name, size in manifest["files"].items())
        return manifest["key"] if whole else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _lock(entry: Path) -> FileLock:
    """The operating system frees this lock when its holder dies."""
    return FileLock(entry.with_name(f"{entry.name}.lock"))


@contextmanager
def _waiting_for(entry: Path) -> Iterator[None]:
    lock = _lock(entry)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        print("Another process is making the same conversion; waiting for it.", flush=True)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def cached(label: str, key: Mapping[str, Any], build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills for `key`. It runs only when no whole entry exists."""
    entry = entry_path(label, key)
    if _key_if_whole(entry) is not None:
        return entry
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with _waiting_for(entry):
            if _key_if_whole(entry) is None:
                _build_entry(entry, key, build)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(
            error.errno,
            f"no space left for the conversion in {entry.parent} "
            f"({byte_size(shutil.disk_usage(entry.parent).free)} free), and nothing of it was kept; "
            "make room, run `python -m nbutils cache clear`, or set NBUTILS_CACHE_DIR to another disk",
        ) from error
    return entry


def _build_entry(entry: Path, key: Mapping[str, Any], build: Callable[[Path], None]) -> None:
    if entry.exists():
        print("The cached conversion is damaged; converting again.", flush=True)
        shutil.rmtree(entry)
    for leftover in entry.parent.glob(f"{entry.name}.partial-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    # Named by process, so that the orphaned helper of a killed one cannot write into it.
    partial = entry.with_name(f"{entry.name}.partial-{os.getpid()}")
    try:
        partial.mkdir()
        build(partial)
        files = _sizes(partial)
        flush_to_disk(partial)
        (partial / _MANIFEST).write_text(json.dumps({"key": key, "files": files}, indent=1), encoding="utf-8")
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def list_entries(match: str = "") -> list[Entry]:
    """The entries whose name contains `match`, in any case."""
    entries = []
    for path in sorted(cache_dir().glob("nbutils-*")):
        name = _ENTRY_NAME.fullmatch(path.name)
        if name and path.is_dir() and match.lower() in path.name.lower():
            key = None if name["partial"] else _key_if_whole(path)
            ready = key is not None or path == compiled_dir()
            state = "ready" if ready else "unfinished" if name["partial"] else "damaged"
            entries.append(Entry(path, sum(_sizes(path).values()), state, key or {}))
    return entries


def describe(match: str = "") -> str:
    entries = list_entries(match)
    rows = [(entry.path.name, byte_size(entry.nbytes), entry.state) for entry in entries]
    total = byte_size(sum(entry.nbytes for entry in entries))
    return f"{text_table(rows)}\n{total} in {cache_dir()} (NBUTILS_CACHE_DIR moves it)".strip()


def clear(match: str = "") -> str:
    """Removes entries, except those that a running conversion is writing, and says what it did."""
    entries = list_entries(match)
    if match and not entries:
        raise ValueError(f"no cache entry contains {match!r}; `nbutils cache list` shows them")
    lines, freed = [], 0
    for entry in entries:
        owner = entry.path.with_name(re.sub(r"\.partial-\d+$", "", entry.path.name))
        try:
            with _lock(owner).acquire(timeout=0):
                shutil.rmtree(entry.path)
            freed += entry.nbytes
        except Timeout:
            lines.append(f"Kept {entry.path.name}: a conversion is writing it.")
    return "\n".join([*lines, f"Freed {byte_size(freed)} in {cache_dir()}"])
