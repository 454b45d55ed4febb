"""Converts a transformers model with optimum-intel, once."""

from pathlib import Path

from nbutils.extras import versions
from nbutils.store.cache import cached
from nbutils.store.exporting import LIBRARIES, PassingBar, run_exporter
from nbutils.store.folders import file_sizes, revision
from nbutils.store.hub import fetch_model
from nbutils.store.names import Name, locate

_CLI = "optimum.commands.optimum_cli"


def export_model(hub_id: Name, task: str, *, weight_format: str = "fp32") -> Path:
    """The cached export of a hub id or a folder. `task` is optimum's, such as `"feature-extraction"`.

    `weight_format` is `"fp32"`, `"fp16"` or `"int8"`, which NNCF compresses.
    """
    if weight_format not in ("fp32", "fp16", "int8"):
        raise ValueError(f"weight_format must be 'fp32', 'fp16' or 'int8', not {weight_format!r}")
    name, source = locate(hub_id), fetch_model(hub_id).resolve()

    def build(target: Path) -> None:
        # Without a weight format, optimum quantizes a model of a billion parameters to int8.
        options = ["--task", task, "--weight-format", weight_format, "--disable-convert-tokenizer"]
        with PassingBar(total=1, desc=f"Converting {name}"):
            run_exporter(str(name), _CLI, "export", "openvino", "-m", source, *options, target)

    version = revision(source, file_sizes(source)) if isinstance(name, Path) else source.name
    key = {"source": str(name), "revision": version, "task": task, "libraries": versions(*LIBRARIES)}
    if weight_format != "fp32":
        key["weight_format"] = weight_format
    return cached(Path(name).name, key, build)
