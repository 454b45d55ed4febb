"""Checks the device, memory and disk that a Sana needs. The constants fit the run in docs/benchmarks.md."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import psutil
from nbutils.errors import InputError, OutOfMemoryError, StorageError
from nbutils.openvino.devices import core, present_devices, resolve_device
from nbutils.openvino.strings import family
from nbutils.report import byte_size, say
from nbutils.sana.catalog import PARTS, SanaSource, weights_of
from nbutils.store.folders import file_sizes, read_json

_LIBRARIES = 1e9
_COPIES_OF_LARGEST_PART = 1.6
_DECODER_TENSORS = 4  # alive at once, each as large as the picture
_USUAL_BUFFER_LIMIT = 2**32
_LARGEST_TILE = 1024


def check_device(device: str) -> None:
    if family(resolve_device(device)[0]) == "NPU":
        raise InputError("an NPU needs fixed shapes, which Sana's text encoder lacks; pick AUTO, GPU or CPU")


def _buffer_limit() -> int:
    """The smallest limit of any GPU in the machine, so that the CPU uses the same tiles as a GPU."""
    gpus = [device.name for device in present_devices() if family(device.name) == "GPU"]
    limits = [core().get_property(gpu, "GPU_DEVICE_MAX_ALLOC_MEM_SIZE") for gpu in gpus]
    return min([_USUAL_BUFFER_LIMIT, *limits])


def tile_size(vae: Mapping[str, Any], width: int, height: int) -> tuple[int, int]:
    """The picture's size, or a smaller tile if a decoder tensor would exceed a GPU's buffer limit."""
    # The last upsampling enlarges the second stage's channels to the picture's size, in float16.
    most, side = _buffer_limit() / (2 * max(vae["decoder_block_out_channels"][:2])), _LARGEST_TILE
    if width * height < most:
        return width, height
    while side**2 >= most:
        side //= 2
    return min(side, width), min(side, height)


def _decoder_memory(vae: Mapping[str, Any], pixels: int) -> float:
    """In float32, as on a CPU. A GPU needs half."""
    return _DECODER_TENSORS * 4 * vae["decoder_block_out_channels"][0] * pixels


def all_parts_fit(folder: Path, device: str, vae: Mapping[str, Any], pixels: int) -> bool:
    """Whether the text encoder can stay loaded beside the others, which a CPU widens to float32."""
    weights = {file.partition("/")[0]: n for file, n in file_sizes(folder).items() if file.endswith(".bin")}
    needed = _LIBRARIES + 2 * sum(weights.values()) + _decoder_memory(vae, pixels)
    needed -= weights["text_encoder"] / 2
    memory = [psutil.virtual_memory().available + psutil.Process().memory_info().rss]
    if family(best := resolve_device(device)[0]) == "GPU":
        memory.append(core().get_property(best, "GPU_DEVICE_TOTAL_MEM_SIZE"))
    return needed < min(memory)


def check_for_picture(vae: Mapping[str, Any], width: int, height: int) -> None:
    least = _LIBRARIES + _decoder_memory(vae, width * height) / 2
    _check_memory(f"a picture of {width} x {height}", least, "choose a smaller size")


def check_for_conversion(source: SanaSource, folder: Path, compression: str, cache: Path) -> None:
    """`folder` needs to hold the configs only, so that this can run before the download."""
    parts = [sum(source.files[file] for file in weights_of(part, source.files, folder)[1]) for part in PARTS]
    vae, transformer = (read_json(folder / part / "config.json") for part in ("vae", "transformer"))
    side = transformer["sample_size"] * 2 ** (len(vae["decoder_block_out_channels"]) - 1)
    generating = sum(parts[1:]) + _decoder_memory(vae, math.prod(tile_size(vae, side, side)))
    memory = _LIBRARIES + max(_COPIES_OF_LARGEST_PART * max(parts), generating)
    _check_memory(source.name, memory, "choose a smaller model, or call convert_sana with check_room=False")
    if memory > (free := psutil.virtual_memory().available):
        say(f"{source.name} needs about {byte_size(memory)} of memory, and {byte_size(free)} is free.")

    # A part that is compressed or rewritten is on the disk twice for a while.
    twice = max(parts[1], 0 if compression == "none" else max(parts) / 2)
    needs = [(cache, "NBUTILS_CACHE_DIR", sum(parts) + twice)]
    if source.folder is None:
        missing = sum(size for file, size in source.files.items() if not (folder / file).exists())
        needs.append((Path(hub.constants.HF_HUB_CACHE), "HF_HOME", missing))
    for place, variable, _ in needs:
        needed = sum(size for other, _, size in needs if other.stat().st_dev == place.stat().st_dev)
        if needed > (free := shutil.disk_usage(place).free):
            raise StorageError(
                f"{source.name} needs {byte_size(needed)} on the disk of {place}, which has "
                f"{byte_size(free)} free; free some, or set {variable} to a folder on another disk"
            )


def _check_memory(name: str, needed: float, remedy: str) -> None:
    if needed > (total := psutil.virtual_memory().total):
        need, has = byte_size(needed), byte_size(total)
        raise OutOfMemoryError(f"{name} needs about {need} of memory, and this machine has {has}; {remedy}")
