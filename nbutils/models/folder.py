"""Opens a folder or a hub id: says what it holds, refuses the wrong kind, and downloads what is needed."""

import fnmatch
import importlib.util
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from nbutils.errors import InputError, MissingExtraError, UnavailableError
from nbutils.extras import versions
from nbutils.models import files as names
from nbutils.models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from nbutils.models.kinds import GRAPHS, QUANTIZED, TRANSFORMERS, Kind, check_counts, classify, refusal
from nbutils.store import hub
from nbutils.store.folders import list_files, read_json
from nbutils.store.names import Name, locate
from packaging.version import Version

# Libraries read these without naming the file in their errors.
_SETTINGS = re.compile(r"(generation|tokenizer|preprocessor|processor|adapter)_config\.json")
_SUBFOLDERS_TO_LOAD = re.compile(r"additional_chat_templates|\d+_.+")  # the second are sentence-transformers'
_NOT_FOR_LOADING = (".md", ".py", ".ipynb", ".pdf", ".png", ".jpg", ".jpeg", ".gif", ".webp", ".mp4", ".wav")
_SINGLE_MODELS = (*TRANSFORMERS, *QUANTIZED, Kind.DIFFUSERS_MODEL, Kind.TIMM, Kind.OTHER_LIBRARY)


@dataclass(frozen=True)
class ModelFolder:
    """`name` is the user's. `files` lists two levels of a local folder, or all the files on the hub."""

    name: str
    path: Path
    kind: Kind
    config: Mapping[str, Any]
    files: Sequence[str]
    listing: hub.Listing | None = None

    @property
    def graphs(self) -> list[str]:
        return names.graph_files(self.path, self.files) if self.kind in GRAPHS else []

    @property
    def weights(self) -> list[str]:
        """The files that hold the model itself."""
        if self.kind in GRAPHS:
            return [file for graph in self.graphs for file in self.files_of_graph(graph)]
        if self.is_pipeline:
            return [file for part in self.part_names for file in self.weights_of_part(part)[1]]
        try:
            return names.weight_files(self.name, self.path, self.files, self.config)
        except (InputError, UnavailableError):
            if self.listing and self.listing.failure:  # a download that was cut short
                raise self.listing.unavailable() from None
            raise

    @property
    def is_pipeline(self) -> bool:
        return "model_index.json" in self.files and self.kind not in GRAPHS

    @property
    def part_names(self) -> list[str]:
        return [
            file.partition("/")[0] for file in self.files if re.fullmatch(r"[^/.][^/]*/config\.json", file)
        ]

    def weights_of_part(self, part: str) -> tuple[str | None, list[str]]:
        """The variant, and its files."""
        return names.part_weights(part, self.files, self.path, (None, "bf16", "fp16"))

    def part(self, name: str) -> "ModelFolder":
        """A part of a downloaded pipeline, with one variant of its weights."""
        part, weights = open_model(self.path / name, "", [*Kind]), self.weights_of_part(name)[1]
        files = [f for f in part.files if ".safetensors" not in f or f"{name}/{f}" in weights or not weights]
        return replace(part, name=f"{self.name}/{name}", files=files)

    def files_of_graph(self, graph: str) -> list[str]:
        return [f for f in self.files if f.startswith(graph) or f == graph.removesuffix(".xml") + ".bin"]

    def has_adapter(self) -> bool:
        """Whether `from_pretrained` applies a LoRA on top of the weights. Refuses one that it would skip."""
        if ADAPTER_CONFIG not in self.files:
            return False
        if ADAPTER_WEIGHTS not in self.files:
            raise InputError(
                f"{self.name} has an {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}; copy that from the "
                "original, or delete the config to use the model without its adapter"
            )
        if not importlib.util.find_spec("peft"):
            raise MissingExtraError(f"{self.name} holds an adapter, which needs peft: run pip install peft")
        # 5.5 does not say whether an adapter loaded, and skips some, such as BERT's.
        if Version(versions("transformers")["transformers"] or "0").release < (5, 15):
            raise MissingExtraError(f"the adapter in {self.name} needs transformers 5.15 or later")
        return True

    def download(self, files: Collection[str]) -> None:
        missing = [file for file in files if self.listing and not (self.path / file).exists()]
        if missing:
            hub.download(self.name, missing, self.path.name)

    def download_for_loading(self) -> Path:
        """The weights, the configs and the tokenizer, but no pickles, code or media."""

        def is_needed(file: PurePosixPath) -> bool:
            top = file.parts[0]
            if _SUBFOLDERS_TO_LOAD.fullmatch(top):
                return file.suffix not in names.PICKLES
            if top.startswith(".") or (file.parent.name and "model_index.json" not in self.files):
                return False
            return top == ADAPTER_WEIGHTS or not file.name.endswith(names.WEIGHT_SUFFIXES + _NOT_FOR_LOADING)

        self.download([*self.weights, *(file for file in self.files if is_needed(PurePosixPath(file)))])
        for file in filter(_SETTINGS.fullmatch, self.files):
            read_json(self.path / file)
        return self.path

    def size_of(self, file: str) -> int:
        if self.listing and not (self.path / file).exists():
            return hub.file_size(self.listing, file)
        return (self.path / file).stat().st_size


def _descriptions(files: Collection[str]) -> list[str]:
    """The files that are read first, because they decide which of the large ones are needed."""
    in_parts, variant = ("([^/]+/)?", r"(\.\w+)?") if "model_index.json" in files else ("", "")
    pattern = rf"{in_parts}(config|model_index|[^./][^/]*\.safetensors\.index{variant})\.json"
    return [file for file in files if re.fullmatch(pattern, file)]


def _from_hub(listing: hub.Listing) -> tuple[Path | None, list[str]]:
    """The folder, once it holds the configs, and the model's files. Offline, those that are cached."""
    if listing.failure:
        if not (cached := hub.snapshots(listing.name)):
            raise listing.unavailable()
        return cached[0], list_files(cached[0])
    files = sorted(listing.sizes)
    wanted = _descriptions(files)
    return hub.download(listing.name, wanted) if wanted else None, files


def open_model(source: Name, tool: str, accepted: Collection[Kind], other_names: str = "") -> ModelFolder:
    """Downloads only the configs. `tool` and `other_names`, which would also do, are for the errors."""
    name = str(found := locate(source, other_names))
    listing = None if isinstance(found, Path) else hub.look_up(name)
    path, files = _from_hub(listing) if listing else (Path(name).resolve(), list_files(Path(name), 2))
    configs = {file: read_json(path / file) for file in _descriptions(files) if path}
    for file in configs.keys() - fnmatch.filter(configs, "*.index*.json"):
        check_counts(Path(name, file), configs[file])
    config, graphs = configs.get("config.json", {}), names.graph_files(path, files)
    kinds = classify(files, graphs, configs)
    if kind := next((kind for kind in kinds if kind in accepted), None):
        return ModelFolder(name, path or hub.download(name, graphs[:1]), kind, config, files, listing)
    if listing and listing.failure and not configs:  # a download that was cut short
        raise listing.unavailable()
    raise refusal(tool, name, kinds[0], files)


def fetch_model(name: Name, *, library: str | None = None) -> Path:
    """A folder for `from_pretrained`: `name` if it is one, or else that hub model's configs and safetensors.

    `library="transformers"` or `"diffusers"` refuses any other kind of model, and says what it is.
    Without the hub it gives the cached copy, or raises `FileNotFoundError` within seconds.
    """
    kinds = {None: _SINGLE_MODELS, "transformers": TRANSFORMERS, "diffusers": (Kind.DIFFUSERS_MODEL,)}
    if library not in kinds:
        raise InputError(f"library must be 'transformers', 'diffusers' or None, not {library!r}")
    if library is None and isinstance(found := locate(name), Path):
        return found
    return open_model(name, library or "fetch_model", kinds[library]).download_for_loading()
