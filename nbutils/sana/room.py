"""Estimates the memory and disk that a Sana needs. The constants are fitted to the run in docs/sana.md."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import psutil
from nbutils.report import byte_size
from nbutils.sana.catalog import SanaSource
from nbutils.sana.files import PARTS, weights_of
from nbutils.store.folders import read_object

_LIBRARIES = 1e9
_COPIES_OF_LARGEST_PART = 1.6
_DECODER_TENSORS = 4  # alive at once, each as large as the picture


def _decoder_memory(vae: Mapping[str, Any], pixels: int) -> float:
    """In float32, as on a CPU. A GPU needs half."""
    return _DECODER_TENSORS * 4 * vae["decoder_block_out_channels"][0] * pixels


def check_for_picture(vae: Mapping[str, Any], width: int, height: int) -> None:
    least = _LIBRARIES + _decoder_memory(vae, width * height) / 2
    _check_memory(f"a picture of {width} × {height}", least, "choose a smaller size")


def check_for_conversion(source: SanaSource, folder: Path, compression: str, cache: Path) -> None:
    """`folder` needs to hold the configs only, so that this can run before the download."""
    parts = [sum(source.files[file] for file in weights_of(part, source.files)[1]) for part in PARTS]
    vae, transformer = (read_object(folder / part / "config.json") for part in ("vae", "transformer"))
    side = transformer["sample_size"] * 2 ** (len(vae["decoder_block_out_channels"]) - 1)
    drawing = sum(parts[1:]) + _decoder_memory(vae, side**2)
    memory = _LIBRARIES + max(_COPIES_OF_LARGEST_PART * max(parts), drawing)
    _check_memory(source.name, memory, "choose a smaller model, or call convert_sana with check_room=False")
    if memory > (free := psutil.virtual_memory().available):
        print(f"{source.name} needs about {byte_size(memory)} of memory, and {byte_size(free)} is free.")

    # A part that is compressed or reworked is on the disk twice for a while.
    twice = max(parts[1], (compression != "none") * max(parts) / 2)
    needs = [(cache, "NBUTILS_CACHE_DIR", sum(parts) + twice)]
    if source.folder is None:
        missing = sum(size for file, size in source.files.items() if not (folder / file).exists())
        needs.append((Path(hub.constants.HF_HUB_CACHE), "HF_HOME", missing))
    for place, variable, _ in needs:
        needed = sum(size for other, _, size in needs if other.stat().st_dev == place.stat().st_dev)
        if needed > (free := shutil.disk_usage(place).free):
            raise OSError(
                f"{source.name} needs {byte_size(needed)} on the disk of {place}, which has "
                f"{byte_size(free)} free; make room, or set {variable} to a folder on another disk"
            )


def _check_memory(name: str, needed: float, remedy: str) -> None:
    if needed > (total := psutil.virtual_memory().total):
        need, has = byte_size(needed), byte_size(total)
        raise MemoryError(f"{name} needs about {need} of memory, and this machine has {has}; {remedy}")
