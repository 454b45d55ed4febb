"""Downloads and converts a Sana once, after checking that the machine can run it."""

import os
import shutil
from functools import partial
from pathlib import Path

from nbutils.errors import InputError, UnavailableError
from nbutils.extras import check_versions, versions
from nbutils.report import byte_size
from nbutils.sana import resources
from nbutils.sana.catalog import PARTS, SanaSource, find_sana
from nbutils.store import hub
from nbutils.store.cache import cache_dir, cached
from nbutils.store.exporting import LIBRARIES, ProgressBar, run_exporter
from nbutils.store.folders import read_json
from nbutils.store.tensor_files import read_header

_COMPRESSIONS = ("none", "int8", "int4")
_PIPELINES = ("SanaPipeline", "SanaSprintPipeline")
_EXPORTED = ("text_encoder", "transformer", "vae_decoder")
_RECIPE = 4  # raise it when export.py writes something else
_LARGE = 1e9


def convert_sana(
    source: SanaSource | str | Path,
    compression: str = "none",
    *,
    check_room: bool = True,
    device: str = "CPU",
) -> Path:
    """The cached folder of the converted model, which optimum-intel loads.

    `"none"` keeps every weight in float16. `"int8"` compresses the text encoder and the transformer;
    `"int4"` takes the transformer further. `check_room=False` skips the check of memory and disk.
    A `device` that cannot run a Sana is refused before the download.
    """
    check_versions("Converting a Sana", "sana")
    resources.check_device(device)
    if compression not in _COMPRESSIONS:
        raise InputError(f"compression must be one of {', '.join(_COMPRESSIONS)}, not {compression!r}")
    if not isinstance(source, SanaSource):
        source = find_sana(source)
    key = {
        "source": source.name,
        "revision": source.revision,
        "compression": compression,
        "recipe": _RECIPE,
        "libraries": versions(*LIBRARIES, "diffusers"),
    }
    label = f"{Path(source.name).name}-{compression}"
    return cached(label, key, partial(_convert, source, compression, check_room))


def _convert(source: SanaSource, compression: str, check_room: bool, target: Path) -> None:
    if not source.files:
        raise UnavailableError(
            f"{source.name} is cached with other options or versions only, and the hub is out of reach"
        )
    # The small files come first: they tell a Sana from a similar pipeline, and give the picture's size.
    small = [file for file in source.files if file.endswith(".json")]
    folder = source.folder or hub.download(source.name, small, source.revision)
    configs = {file: read_json(folder / file) for file in small}
    if (kind := configs["model_index.json"].get("_class_name")) not in _PIPELINES:
        raise InputError(f"{source.name} is a {kind}, not a {' or a '.join(_PIPELINES)}")
    if check_room:
        resources.check_for_conversion(source, folder, compression, cache_dir())
    total = sum(source.files.values())
    if total > _LARGE:
        action = "Converting" if source.folder else "Downloading and converting"
        print(f"{action} {byte_size(total)}. This takes several minutes, and only happens once.", flush=True)
    folder = source.folder or hub.download(source.name, source.files, source.revision)
    for file in source.files:
        if file.endswith(".safetensors"):
            read_header(folder / file)
        elif file.partition("/")[0] not in PARTS:
            (target / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / file, target / file)
    # Tracing never gives its memory back, so each part of a large model gets a process of its own.
    with ProgressBar(_EXPORTED if total > _LARGE else [",".join(_EXPORTED)], unit="step") as steps:
        for parts in steps:
            steps.set_description(f"Converting {parts}")
            run_exporter(parts, "nbutils.sana.export", folder, parts, target, compression, str(os.getpid()))
