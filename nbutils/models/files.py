"""Finds a model's safetensors weights and its graph files, and checks that no shard is missing."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from nbutils.errors import InputError, UnavailableError
from nbutils.store.folders import read_json

WEIGHTS_KEY = "transformers_weights"  # in config.json: another name for the weights file or its index
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
WEIGHT_SUFFIXES = (*PICKLES, ".safetensors", ".h5", ".msgpack", ".ot", ".gguf", ".onnx", "_data", ".data")
# The names under which libraries store a model, in any dtype and with any number of shards.
USUAL_WEIGHTS = re.compile(
    r"(((diffusion_)?(pytorch|flax)_|tf_|rust_)?model|consolidated)([.-][^/]+)?"
    r"\.(safetensors|bin|pth?|ckpt|h5|msgpack|ot)(\.index.*\.json)?|.+\.(gguf|tflite)"
)
USUAL_GRAPHS = re.compile(
    r"((en|de)coder_\w*)?model\w*\.(onnx([._]data\w*)?|xml)|openvino_\w*model\w*\.(xml|bin)"
)
COPY_FOLDERS = re.compile(r"onnx|openvino|coreml|original|checkpoint-\d+|.+\.mlpackage")


@dataclass(frozen=True)
class LeftOut:
    """A file, a folder or a tensor of the source that the saved model lacks."""

    name: str
    reason: str


def describe_left_out(left_out: Sequence[LeftOut]) -> list[str]:
    reasons = dict.fromkeys(item.reason for item in left_out)
    return [f"Left out ({why}): {', '.join(i.name for i in left_out if i.reason == why)}" for why in reasons]


def _indexed_shards(index: Path) -> list[str]:
    """Shards follow no one pattern of names. Empty if any shard is not safetensors."""
    weight_map = read_json(index).get("weight_map") if index.is_file() else None
    shards = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    return shards if all(shard.endswith(".safetensors") for shard in shards) else []


def part_weights(
    part: str, files: Collection[str], folder: Path | None, variants: Sequence[str | None] = (None,)
) -> tuple[str | None, list[str]]:
    """The first complete variant of a pipeline part's weights, and its files. `folder` has the indexes."""
    stem = f"{re.escape(part)}/(?:diffusion_pytorch_)?model"
    for variant in variants:
        tag = rf"\.{variant}" if variant else ""
        if single := [file for file in files if re.fullmatch(rf"{stem}{tag}\.safetensors", file)]:
            return variant, single
        index = [file for file in files if re.fullmatch(rf"{stem}\.safetensors\.index{tag}\.json", file)]
        shards = [f"{part}/{one}" for one in _indexed_shards(folder / index[0])] if index and folder else []
        if shards and set(shards) <= set(files):
            return variant, [index[0], *shards]
    return None, []


def _unindexed_weights(name: str, files: Collection[str]) -> list[str]:
    own = [file for file in files if "/" not in file and not file.startswith((".", "adapter"))]
    found = sorted(file for file in own if file.endswith(".safetensors"))
    if not found and (pickles := [file for file in own if file.endswith(PICKLES)]):
        raise InputError(
            f"{name} has only pickled weights ({pickles[0]}), which can run code and are never read; if you "
            "trust them, load the model yourself and call save_pretrained, which writes safetensors"
        )
    if not found:
        raise InputError(f"{name} has no safetensors weights")
    if numbered := re.fullmatch(r"(.+)-(\d{5})-of-(\d{5})\.safetensors", found[0]):
        stem, first, last = numbered.groups()  # gpt-oss counts from zero
        return [f"{stem}-{n:05}-of-{last}.safetensors" for n in range(min(int(first), 1), int(last) + 1)]
    if len(found) > 1:
        raise InputError(f"{name} has {', '.join(found)}, and no index to say which make up the model")
    return found


def _weights_entry(name: str, folder: Path, files: Collection[str], stem: str) -> str | None:
    """Saving over an older save can leave both a single file and shards. transformers then takes the file."""
    single, index = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
    if single not in files:
        return index if index in files else None
    listed = _indexed_shards(folder / index)
    if single in listed:
        return index
    usual_shard = re.compile(rf"{stem}(\.safetensors)?-\d+-of-\d+\.safetensors")
    if shards := [file for file in files if file in listed or usual_shard.fullmatch(file)]:
        raise InputError(
            f"{name} has two sets of weights, which may differ: {single}, and the shards from {shards[0]} on"
            f"{f' with {index}' if listed else ''}; use a folder that holds only the set you want"
        )
    return single


def weights_stem(config: Mapping[str, Any]) -> str:
    return "diffusion_pytorch_model" if "_class_name" in config else "model"


def weight_files(name: str, folder: Path, files: Collection[str], config: Mapping[str, Any]) -> list[str]:
    """The safetensors files of a single model, after their index if they have one."""
    entry = str(config.get(WEIGHTS_KEY) or _weights_entry(name, folder, files, weights_stem(config)) or "")
    index, shards = [], [entry] if entry else _unindexed_weights(name, files)
    if re.fullmatch(r"[^/\\:]+\.index\.json", entry):
        weight_map = read_json(folder / entry).get("weight_map")
        if not weight_map or not isinstance(weight_map, dict):
            raise InputError(f"{folder / entry} has no weight_map")
        index, shards = [entry], sorted(set(map(str, weight_map.values())))
    for shard in shards:
        if not re.fullmatch(r"[^/\\:]+\.safetensors", shard):
            lister = folder / (entry if index else "config.json")
            raise InputError(f"{lister} lists {shard!r}, which is not a safetensors file beside it")
    if missing := [shard for shard in shards if shard not in files]:
        raise UnavailableError(f"{name} is missing {len(missing)} of its shards, first {missing[0]}")
    return index + shards


def _is_ir(folder: Path | None, files: Collection[str], file: str) -> bool:
    """A damaged IR must be reported, not skipped, so its name or its .bin is enough."""
    if file.removesuffix(".xml") + ".bin" in files or PurePosixPath(file).name.startswith("openvino"):
        return True
    if not (folder and (folder / file).is_file()):
        return False
    with (folder / file).open("rb") as text:
        return bool(re.search(rb"<net\s", text.read(1000)))


def graph_files(folder: Path | None, files: Collection[str]) -> list[str]:
    """OpenVINO IR and ONNX files, beside the config or in the folder of a part. Tokenizers are not models."""
    near = [file for file in files if re.fullmatch(r"([^./][^/]*/)?(?!\.|[^/]*tokenizer)[^/]+", file)]
    irs = [file for file in near if re.fullmatch(r"([^/]*|.+/openvino.*)\.xml", file)]
    return [file for file in irs if _is_ir(folder, files, file)] + [f for f in near if f.endswith(".onnx")]
