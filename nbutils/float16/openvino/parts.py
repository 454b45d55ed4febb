"""Turns what a user names into models with their inputs, and writes them back once they are repaired."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openvino as ov
from nbutils.errors import InputError, StorageError, UnavailableError, last_line
from nbutils.extras import explain_missing_extra
from nbutils.float16.runtime import is_file
from nbutils.models.openvino_inputs import Sampler
from nbutils.openvino.models import ModelSource, Sample, read_inputs, read_model
from nbutils.store.names import as_path
from nbutils.store.writing import atomic_write, check_new


@dataclass(frozen=True)
class Part:
    """`name` is empty, and `file` is None, for a model that is no part of a folder."""

    name: str
    file: Path | None
    model: ov.Model
    samples: list[Sample]
    keep_state: bool
    origin: str


def folder_of(source: ModelSource) -> Path | None:
    """None for a single model."""
    if not isinstance(source, str | os.PathLike) or is_file(source):
        return None
    with explain_missing_extra("Checking a folder", "sana"):
        from nbutils.models.export import find_export
    return find_export(source)


def _part_name(file: Path) -> str:
    """From `unet/openvino_model.xml` or `openvino_encoder_model.xml`."""
    stem = file.stem.removeprefix("openvino_").removesuffix("_model")
    return (file.parent / stem).as_posix().removesuffix("/model")


def find_parts(source: ModelSource, folder: Path | None, inputs: Any, keep_state: bool) -> list[Part]:
    """For a folder of several parts, `inputs` maps a part's name to its inputs. The others are made."""

    def part(name: str, file: Path | None, model: ov.Model, given: Any, role: str) -> Part:
        if given is not None:
            return Part(name, file, model, read_inputs(model, given), keep_state, "")
        with explain_missing_extra("Making inputs", "sana"):
            samples, origin = sampler.samples(role, model)
        return Part(name, file, model, samples, bool(model.get_sinks()), origin)

    if folder is None:
        model = read_model(source)
        sampler = Sampler(None if isinstance(source, ov.Model) else as_path(source).parent)
        return [part("", None, model, inputs, "")]
    sampler = Sampler(folder)
    found = (
        file.relative_to(folder) for pattern in ("*.xml", "*/openvino*.xml") for file in folder.glob(pattern)
    )
    files = {_part_name(file): file for file in found if "tokenizer" not in file.name}
    names = sorted(files, key=lambda name: (name != "encoder", name))
    if not names:
        raise InputError(f"{folder} holds a tokenizer, but no model")
    by_part = {} if inputs is None else inputs
    if not (isinstance(by_part, Mapping) and set(by_part) <= set(names)):
        if names[1:]:
            raise InputError(f"{source} has the parts {', '.join(names)}: give inputs by part, or none")
        by_part = {names[0]: inputs}
    return [
        part(name, files[name], read_model(folder / files[name]), by_part.get(name), name) for name in names
    ]


def check_target(target: Path, folder: Path | None) -> None:
    """Refuses a name before any long work."""
    if folder is None and target.suffix != ".xml":
        raise InputError(f"the repair is written as OpenVINO IR, so {target} must end in .xml")
    if folder is None and not target.parent.is_dir():
        raise UnavailableError(f"there is no folder {target.parent} to write the repair in")
    if folder and (target.suffix == ".xml" or target.resolve().is_relative_to(folder.resolve())):
        raise InputError(f"the repair of a folder is a new folder outside it, which {target} is not")
    check_new(target)
    if folder is None:
        check_new(target.with_suffix(".bin"))


@contextmanager
def writing(target: Path, folder: Path | None, changed: Mapping[Path | None, ov.Model]) -> Iterator[Path]:
    """Yields the result before it gets its name. `changed` is by `Part.file`, and the rest is copied."""
    replaced = {folder / f.with_suffix(end) for f in changed if folder and f for end in (".xml", ".bin")}

    def left_out(parent: str, names: list[str]) -> list[str]:
        return [n for n in names if Path(parent, n) in replaced or n == "model_cache" or n.startswith(".")]

    with atomic_write(target) as unfinished:
        if folder:
            shutil.copytree(folder, unfinished, ignore=left_out, copy_function=shutil.copyfile)
        for file, model in changed.items():
            try:  # compressing would round again what the repair keeps in float32
                ov.save_model(model, unfinished / file if file else unfinished, compress_to_fp16=False)
            except RuntimeError as error:
                raise StorageError(f"cannot write {target}; is the disk full? ({last_line(error)})") from None
        yield unfinished
