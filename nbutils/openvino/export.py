"""Converts a transformers model from the hub with optimum-intel, once."""

from pathlib import Path

from nbutils.store.cache import cached
from nbutils.store.exporting import PassingBar, library_versions, run_exporter
from nbutils.store.hub import download_model


def export_model(hub_id: str, task: str, *, weight_format: str = "fp32") -> Path:
    """The cached folder of an export. `task` is optimum's, such as `"feature-extraction"`.

    `weight_format` is `"fp32"`, `"fp16"` or `"int8"`, which NNCF compresses.
    """
    if weight_format not in ("fp32", "fp16", "int8"):
        raise ValueError(f"weight_format must be 'fp32', 'fp16' or 'int8', not {weight_format!r}")
    source = download_model(hub_id)

    def build(target: Path) -> None:
        # Without a weight format, optimum quantizes a model of a billion parameters to int8.
        options = ["--task", task, "--weight-format", weight_format, "--disable-convert-tokenizer"]
        with PassingBar(total=1, desc=f"Converting {hub_id}"):
            run_exporter(
                hub_id, "optimum.commands.optimum_cli", "export", "openvino", "-m", source, *options, target
            )

    key = {"source": hub_id, "revision": source.name, "task": task, "libraries": library_versions()}
    if weight_format != "fp32":
        key["weight_format"] = weight_format
    return cached(Path(hub_id).name, key, build)
