"""Lists the tensors in a checkpoint's safetensors files, and checks that they are complete."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from nbutils.errors import InputError
from nbutils.models.folder import ModelFolder
from nbutils.store.folders import read_json
from nbutils.store.tensor_files import Tensor, read_header

_QUANTIZED_KEY = re.compile(r"\.(qweight|weight_packed|weight_scale(_inv)?|SCB|weight\.absmax)$")


@dataclass(frozen=True)
class Checkpoint:
    folder: ModelFolder
    shards: Sequence[Sequence[Tensor]]

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensors in self.shards for tensor in tensors]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


def read_checkpoint(folder: ModelFolder) -> Checkpoint:
    path, name, files = folder.download_for_loading(), folder.name, folder.weights
    shards = [read_header(path / file) for file in files if not file.endswith(".json")]
    checkpoint = Checkpoint(folder, shards)
    counts = Counter(tensor.name for tensor in checkpoint.tensors)
    if not counts:
        raise InputError(f"{name} holds no tensors")
    index = read_json(path / files[0])["weight_map"] if files[0].endswith(".json") else {}
    for key, shard in index.items():
        if key not in counts:
            raise InputError(f"the index of {name} puts {key} in {shard}, but it is missing from every shard")
    if twice := [key for key, count in counts.items() if count > 1]:
        raise InputError(f"{name} has {twice[0]} in more than one shard")
    return checkpoint


def refuse_quantized_tensors(checkpoint: Checkpoint) -> None:
    """For a checkpoint whose config.json does not say that it is quantized."""
    for tensor in checkpoint.tensors:
        is_narrow = tensor.name.endswith(".weight") and tensor.dtype.startswith(("I8", "U8", "F8", "F4"))
        if is_narrow or _QUANTIZED_KEY.search(tensor.name):
            raise InputError(f"{checkpoint.folder.name} is already quantized ({tensor.name})")
