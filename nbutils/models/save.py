"""Saves a model atomically, copies its source's supporting files, and checks that it loads."""

import math
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from nbutils.errors import InputError, StorageError, UserError, last_line
from nbutils.models import files as names
from nbutils.models.files import LeftOut
from nbutils.models.folder import ModelFolder
from nbutils.models.kinds import GRAPHS
from nbutils.store.cache import MANIFEST
from nbutils.store.folders import list_files, write_json
from nbutils.store.writing import atomic_write, atomic_write_folder

_COPY = "another copy of the weights"
Step = Callable[[Path], object]


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    """The new weights have the usual name, so `transformers_weights` is dropped."""
    write_json(folder / "config.json", {key: config[key] for key in config if key != names.WEIGHTS_KEY})


def check_outside(target: Path, source: ModelFolder) -> None:
    if target.resolve().is_relative_to(source.path):
        raise InputError(f"the target {target} is inside the source {source.name}; choose another folder")


def _why_left_out(
    source: ModelFolder, file: str, weights: Collection[str], replaced: Collection[str]
) -> LeftOut | None:
    path, is_graph = PurePosixPath(file), source.kind in GRAPHS
    for depth, part in enumerate(path.parts, start=1):
        name = "/".join(path.parts[:depth]) + ("/" if depth < len(path.parts) or file.endswith("/") else "")
        if part.startswith("."):  # the target may be a clone with its own, and .env holds secrets
            return LeftOut(name, "hidden")
        if name.endswith("model_cache/") or (
            name.endswith("/") and not is_graph and names.COPY_FOLDERS.fullmatch(name[:-1])
        ):
            return LeftOut(name, _COPY)
    if not (source.listing or (source.path / file).is_file()):
        return LeftOut(file, "a broken or circular link, or no regular file")
    if source.is_pipeline and path.parts[0] in replaced:
        return LeftOut(f"{path.parts[0]}/", "converted to OpenVINO")
    if file in weights or path.name.startswith("adapter"):
        return None
    if source.is_pipeline and file == path.name and file.endswith(names.WEIGHT_SUFFIXES):
        return LeftOut(file, "no part of the pipeline")
    name = path.name if source.is_pipeline else file
    if names.USUAL_WEIGHTS.fullmatch(name) or (not is_graph and names.USUAL_GRAPHS.fullmatch(name)):
        return LeftOut(file, _COPY)
    if not is_graph and file.endswith(names.WEIGHT_SUFFIXES):
        ratio = source.size_of(file) / (sum(map(source.size_of, weights)) or 1)
        if any(math.isclose(ratio, same, rel_tol=0.02) for same in (0.5, 1, 2)):  # in this or another dtype
            return LeftOut(file, f"{_COPY}, by its size")
    return None


def files_to_copy(source: ModelFolder, replaced: Collection[str]) -> tuple[list[str], list[LeftOut]]:
    """Downloads the files to copy. Also returns what is left out, apart from the `replaced` files."""
    source.download(weights := source.weights)
    files = source.files if source.listing else list_files(source.path)
    others = [file for file in files if file not in replaced and file != MANIFEST]
    reasons = {file: _why_left_out(source, file, weights, replaced) for file in others}
    copies = [file for file, reason in reasons.items() if not reason]
    source.download(copies)
    left_out = list(dict.fromkeys(filter(None, reasons.values())))
    if source.listing and source.listing.failure:
        left_out.append(LeftOut("files that were not downloaded", source.listing.failure.partition(";")[0]))
    return copies, left_out


@contextmanager
def _write_errors(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, UserError):
        raise
    except Exception as error:  # safetensors and OpenVINO each have their own error for a full disk
        raise StorageError(f"cannot write {target}, so nothing was written: {last_line(error)}") from error


def save_file(target: Path, write: Step, verify: Step) -> None:
    with atomic_write(target) as partial:
        with _write_errors(target):
            write(partial)
        verify(partial)


def save_folder(
    target: Path,
    write: Step,
    verify: Step,
    sources: Sequence[tuple[ModelFolder, Collection[str]]],
    nbytes: int = 0,
) -> list[LeftOut]:
    """`write` stores the new files, of `nbytes`, and `verify` loads the complete folder.

    Each source comes with the files or parts that the new ones replace. Its other files are copied, unless
    an earlier source has that name too, or else returned with the reason.
    """
    copies: dict[str, Path] = {}
    left_out: list[LeftOut] = []
    for source, replaced in sources:
        files, others = files_to_copy(source, replaced)
        copies, left_out = {file: source.path / file for file in files} | copies, left_out + others
    nbytes += sum(path.stat().st_size for path in copies.values())
    last = "model_index.json" if "model_index.json" in copies else "config.json"
    with atomic_write_folder(target, nbytes, last) as partial:
        with _write_errors(target):
            write(partial)
        for file, path in copies.items():
            if not (partial / file).exists():
                (partial / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, partial / file)
        verify(partial)
    return left_out
