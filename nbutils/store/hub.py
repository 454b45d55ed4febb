"""Every request to the model hub. Its client alone would wait or retry for minutes on a dead network."""

import glob
import threading
from collections.abc import Mapping, Sequence
from concurrent import futures
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import (
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
)
from huggingface_hub.utils import filter_repo_objects
from nbutils.errors import InputError, StorageError, UnavailableError
from nbutils.store.exporting import ProgressBar
from nbutils.store.folders import file_sizes, read_json
from nbutils.store.names import Name, locate

_TIMEOUT = 8  # seconds
_WEIGHTS = ("model", "diffusion_pytorch_model")
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja")


@dataclass(frozen=True)
class Listing:
    """What the hub has under `name`. Where it gave no listing, `absence` says why."""

    name: str
    revision: str = ""
    sizes: Mapping[str, int] = field(default_factory=dict)
    absence: str = ""

    def unavailable(self) -> UnavailableError:
        return UnavailableError(f"{self.name} is not a folder or in a local cache, and {self.absence}.")


def _absence(error: BaseException) -> str:
    if isinstance(error, OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE forbids a download"
    if isinstance(error, HFValidationError):
        return "the hub allows no such id; check the name"
    cause = error if hasattr(error, "response") else error.__cause__
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if not status:
        return f"the hub is out of reach ({type(error).__name__}); it needs the network once"
    hint = "; check the name, and for a gated model run `hf auth login`" if status in (401, 403, 404) else ""
    return f"the hub answered {status}{hint}"


def look_up(name: str, *, sizes: bool = False) -> Listing:
    answer: futures.Future[Listing] = futures.Future()

    def ask() -> None:
        try:
            info = huggingface_hub.HfApi().model_info(name, files_metadata=sizes, timeout=_TIMEOUT)
            files = {file.rfilename: file.size or 0 for file in info.siblings or []}
            answer.set_result(Listing(name, str(info.sha), files))
        except Exception as error:  # refusals, offline mode and network faults share no base class
            answer.set_result(Listing(name, absence=_absence(error)))

    # The client's timeout starts again for each of the hub's addresses, and does not cover the name lookup.
    threading.Thread(target=ask, daemon=True).start()
    try:
        return answer.result(_TIMEOUT)
    except futures.TimeoutError as error:
        return Listing(name, absence=_absence(error))


def _snapshot(
    listing: Listing, patterns: list[str], ignored: list[str], revision: str | None, bar: Any
) -> Path:
    options: dict[str, Any] = {
        "revision": revision,
        "local_files_only": bool(listing.absence),
        "tqdm_class": bar,
    }
    chosen: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": ignored}
    files = [*filter_repo_objects(listing.sizes, **chosen)]
    # The client lists the files again, at an address that some mirrors of the hub do not serve.
    # It then raises, or gives whatever is cached.
    with suppress(HfHubHTTPError, LocalEntryNotFoundError) if files else nullcontext():
        folder = Path(huggingface_hub.snapshot_download(listing.name, **options, **chosen))
        if not files or any((folder / file).exists() for file in files):
            return folder
    paths = [huggingface_hub.hf_hub_download(listing.name, file, **options) for file in files]
    return Path(paths[0]).parents[files[0].count("/")]


def download(
    listing: Listing, patterns: Sequence[str], ignored: Sequence[str] = (), revision: str | None = None
) -> Path:
    """The folder in the client's cache. With the hub absent, it holds whatever was downloaded before."""
    bars: list[ProgressBar] = []

    class Bar(ProgressBar):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            bars.append(self)

    try:
        return _snapshot(listing, list(patterns), list(ignored), revision, Bar)
    except Exception as error:
        if listing.absence and (cached := getattr(error, "snapshot_path", None)):
            return Path(cached)  # offline, the client raises if any file is missing, even a README
        if getattr(error, "errno", None):  # the disk's fault, not the hub's
            raise
        if type(error) in (OSError, RuntimeError):  # Xet's for a full disk; a network fault has a subclass
            raise StorageError(
                f"cannot download {listing.name} into {constants.HF_HUB_CACHE}: {error}"
            ) from None
        raise Listing(listing.name, absence=listing.absence or _absence(error)).unavailable() from None
    finally:
        for bar in reversed(bars):  # the client leaves its own open
            bar.close()


def snapshots(name: str) -> list[Path]:
    """The client's downloads of a model, newest first. Any of them may be unfinished."""
    root = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}" / "snapshots"
    return sorted(root.glob("*"), key=lambda folder: -folder.stat().st_mtime)


def known_files(listing: Listing) -> Mapping[str, int]:
    """With the hub absent, those of the latest download."""
    files = listing.sizes or next(map(file_sizes, snapshots(listing.name)), {})
    if listing.absence and not files:
        raise listing.unavailable()
    return files


def indexed_shards(index: Path) -> list[str]:
    """Shards follow no one pattern of names. An index that lists a pickle gives none."""
    weight_map = read_json(index).get("weight_map") if index.is_file() else None
    shards = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    return shards if all(shard.endswith(".safetensors") for shard in shards) else []


def _weight_sets(folder: Path) -> list[list[Path]]:
    singles = [[f"{stem}.safetensors"] for stem in _WEIGHTS]
    sharded = [indexed_shards(folder / f"{stem}.safetensors.index.json") for stem in _WEIGHTS]
    return [[folder / file for file in files] for files in singles + sharded if files]


def download_model(listing: Listing, *, pipeline: bool = False) -> Path:
    """The small files come first, because an index names the shards."""
    folder = download(listing, SMALL_FILES, [] if pipeline else ["*/*"])
    configs = folder.glob("*/**/config.json" if pipeline else "config.json")
    wanted = [file for config in configs for files in _weight_sets(config.parent) for file in files]
    return download(listing, [glob.escape(f.relative_to(folder).as_posix()) for f in wanted], (), folder.name)


def fetch_model(name: Name) -> Path:
    """A folder for `from_pretrained`: `name` if it is one, else that hub model's configs and safetensors.

    Without the hub it gives the cached copy, or raises `FileNotFoundError` within seconds.
    """
    if isinstance(found := locate(name), Path):
        return found
    listing = look_up(found)
    folder = download_model(listing)
    if (folder / "config.json").exists() and any(all(map(Path.exists, one)) for one in _weight_sets(folder)):
        return folder
    if listing.absence:  # a download that was cut short
        raise listing.unavailable()
    raise InputError(f"{found} has no config.json with safetensors weights, and pickled ones are not read")
