"""Finds a checkpoint in a folder or on the hub, and checks that it is whole."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from nbutils.checkpoint.format import is_quantized_config
from nbutils.checkpoint.tensor_files import Tensor, read_header
from nbutils.errors import InputError, UnavailableError
from nbutils.store import hub
from nbutils.store.folders import read_json
from nbutils.store.names import Name, locate

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
WEIGHTS_KEY = "transformers_weights"  # in config.json: another name for either of those
_USUAL_SHARD = re.compile(r"model(\.safetensors)?-\d+-of-\d+\.safetensors")  # for when no index lists them
_COMPANIONS = (
    *(f"*.{suffix}" for suffix in ("json", "txt", "model", "jinja", "md", "py", "spm", "codes", "tiktoken")),
    *("tokenizer*", "vocab*", "LICEN[CS]E*", "NOTICE*"),
)
_SUBFOLDERS = ("additional_chat_templates", "[0-9]_*")  # the second are sentence-transformers' modules
_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl")
_QUANTIZED_KEY = re.compile(r"\.(qweight|weight_packed|weight_scale(_inv)?|SCB|weight\.absmax)$")
_SEPARATE_EXPERT = re.compile(r"\.experts\.\d+\.")
# Refuses the wrong kind of model: by its config before a download, and again with its tensors.
Check = Callable[[str, Mapping[str, Any], Sequence[Tensor]], object]


@dataclass(frozen=True)
class Source:
    name: str  # as the user gave it
    folder: Path
    config: Mapping[str, Any]
    shards: Sequence[Sequence[Tensor]]
    companions: Sequence[Path]  # the tokenizer and the like

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensors in self.shards for tensor in tensors]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


def _is_our_output(config: Mapping[str, Any]) -> bool:
    quantized = config.get("quantization_config") or {}
    return (quantized.get("quant_method"), quantized.get("run_compressed")) == ("compressed-tensors", False)


def already_quantized(name: str, config: Mapping[str, Any]) -> str:
    loading = "load it with nbutils.load_quantized, or " if _is_our_output(config) else ""
    return f"{name} is already quantized, says its config.json; {loading}convert the original"


def _refuse_quantized(name: str, config: Mapping[str, Any], tensors: Sequence[Tensor]) -> None:
    if _is_our_output(config) and any(_SEPARATE_EXPERT.search(tensor.name) for tensor in tensors):
        return  # an earlier release's, whose experts are still to be stacked
    if is_quantized_config(config):
        raise InputError(already_quantized(name, config))
    for tensor in tensors:
        narrow = tensor.name.endswith(".weight") and tensor.dtype.startswith(("I8", "U8", "F8", "F4"))
        if narrow or _QUANTIZED_KEY.search(tensor.name):
            raise InputError(f"{name} is already quantized ({tensor.name}); convert the original")


def _read_config(name: str, folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        hints = {
            "adapter_config.json": "; it is an adapter, so merge it into its model first",
            "model_index.json": "; it is a diffusers pipeline, and only transformers models are converted",
        }
        hint = next((hint for file, hint in hints.items() if (folder / file).exists()), "")
        raise UnavailableError(f"{name} has no config.json to say which tensors are linear layers{hint}")
    return read_json(folder / "config.json")


def _usual_entry(name: str, folder: Path, files: Collection[str]) -> str:
    """Saving over an older save can leave both kinds. transformers then takes the single file, unasked."""
    if SINGLE not in files:
        return INDEX if INDEX in files else SINGLE
    listed = hub.indexed_shards(folder / INDEX)
    if SINGLE in listed:
        return INDEX
    if shards := sorted(file for file in files if file in listed or _USUAL_SHARD.fullmatch(file)):
        raise InputError(
            f"{name} has two sets of weights, which may differ: {SINGLE}, and the shards from {shards[0]} on"
            f"{f' with {INDEX}' if listed else ''}; use a folder that holds only the set you want"
        )
    return SINGLE


def _listed_shards(
    name: str, folder: Path, config: Mapping[str, Any], files: Collection[str] = ()
) -> tuple[list[str], dict[str, str]]:
    """The files to read, and their names by tensor name if an index lists them. `files` are the hub's."""
    files = files or [path.name for path in folder.iterdir()]
    entry = str(config.get(WEIGHTS_KEY) or _usual_entry(name, folder, files))
    weight_map: dict[str, str] = {}
    if re.fullmatch(r"[^/\\:]+\.index\.json", entry):
        weight_map = read_json(folder / entry).get("weight_map") or {}
        if not weight_map or not isinstance(weight_map, dict):
            raise InputError(f"{folder / entry} has no weight_map")
    shards = sorted(set(map(str, weight_map.values()))) or [entry]
    for shard in shards:
        if not re.fullmatch(r"[^/\\:]+\.safetensors", shard):
            lister = folder / (entry if weight_map else "config.json")
            raise InputError(f"{lister} lists {shard!r}, which is not a safetensors file beside it")
    return shards, weight_map


def _unlisted_shards(name: str, folder: Path) -> list[str]:
    found = sorted(path.name for path in folder.glob("[!.]*.safetensors"))
    pickles = [path.name for pattern in _PICKLES for path in folder.glob(pattern)]
    if pickles and not found:
        raise InputError(
            f"{name} has only pickled weights ({pickles[0]}), which can run code and are never read; if you "
            "trust them, load the model with transformers, whose save_pretrained writes safetensors"
        )
    if not found:
        raise InputError(f"{name} has no safetensors weights")
    if numbered := re.fullmatch(r"(.+)-\d{5}-of-(\d{5})\.safetensors", found[0]):
        stem, count = numbered.groups()
        return [f"{stem}-{number:05}-of-{count}.safetensors" for number in range(1, int(count) + 1)]
    if len(found) > 1:
        raise InputError(f"{name} has {', '.join(found)}, and no {INDEX} to say which make up the model")
    return found


def _read_shards(name: str, folder: Path, config: Mapping[str, Any]) -> list[list[Tensor]]:
    files, weight_map = _listed_shards(name, folder, config)
    if not weight_map and files == [SINGLE] and not (folder / SINGLE).exists():
        files = _unlisted_shards(name, folder)
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise UnavailableError(f"{name} is missing {len(missing)} of its shards, first {missing[0]}")
    shards = [read_header(folder / file) for file in files]
    tensors = [tensor for shard in shards for tensor in shard]
    counts = Counter(tensor.name for tensor in tensors)
    if not counts:
        raise InputError(f"{name} holds no tensors")
    for key, shard in weight_map.items():
        if key not in counts:
            raise InputError(f"the index of {name} puts {key} in {shard}, but it is missing from every shard")
    if twice := [key for key, count in counts.items() if count > 1]:
        raise InputError(f"{name} has {twice[0]} in more than one shard")
    return shards


def _companions(folder: Path) -> list[Path]:
    for module in folder.glob("[0-9]_Dense"):
        if not (module / SINGLE).exists():
            raise InputError(f"{module} has no {SINGLE}, and pickled weights are never read or copied")
    beside = [path for path in folder.iterdir() if any(fnmatch(path.name, kind) for kind in _COMPANIONS)]
    below = [path for subfolder in _SUBFOLDERS for path in folder.glob(f"{subfolder}/*")]
    unwanted = (".*", "*.index.json", *_PICKLES)
    return sorted(
        path
        for path in beside + below
        if path.is_file() and path != folder / "config.json"
        if not any(fnmatch(path.name, kind) for kind in unwanted)
    )


def _from_hub(name: str, check: Check) -> Path:
    listing = hub.look_up(name)
    folder = hub.download(listing, _COMPANIONS, ["*/*", *_PICKLES])
    if listing.absence and not ((folder / "config.json").exists() and any(folder.glob("*.safetensors"))):
        raise listing.unavailable()  # a download that was cut short
    check(name, config := _read_config(name, folder), ())  # before gigabytes are fetched
    shards, _ = _listed_shards(name, folder, config, listing.sizes)
    hub.download(listing, [*shards, *(f"{sub}/*" for sub in _SUBFOLDERS)], _PICKLES, folder.name)
    if not any(folder.glob("*.safetensors")):
        raise InputError(f"{name} has no {SINGLE} or shards of one, and pickled weights are never read")
    return folder


def open_source(source: Name, check: Check = _refuse_quantized) -> Source:
    found = locate(source)
    name, folder = str(found), (found if isinstance(found, Path) else _from_hub(found, check)).resolve()
    config = _read_config(name, folder)
    opened = Source(name, folder, config, _read_shards(name, folder, config), _companions(folder))
    check(name, config, opened.tensors)
    return opened
