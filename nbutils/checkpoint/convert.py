"""`convert_checkpoint`: a safetensors checkpoint to compressed-tensors, a few megabytes at a time."""

import json
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbutils.checkpoint.format import with_quantization
from nbutils.checkpoint.layers import natural_order
from nbutils.checkpoint.plan import Plan, make_plan
from nbutils.checkpoint.report import ConversionReport, LeftAlone
from nbutils.checkpoint.source import INDEX, SINGLE, WEIGHTS_KEY, Source, open_source
from nbutils.checkpoint.stream import convert_shard
from nbutils.errors import InputError
from nbutils.extras import explain_missing_extra
from nbutils.kernels.int8.scheme import Scheme
from nbutils.store.exporting import ProgressBar
from nbutils.store.names import as_path, as_text
from nbutils.store.writing import atomic_write_folder, check_new_or_empty


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _write_shards(source: Source, plan: Plan, folder: Path, size: int) -> dict[str, float]:
    errors: dict[str, float] = {}
    weight_map: dict[str, str] = {}
    count = len(source.shards)
    with ProgressBar(total=source.nbytes, desc="Quantizing", unit="B", unit_scale=True) as bar:
        for number, tensors in enumerate(source.shards, start=1):
            name = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else SINGLE
            errors.update(convert_shard(tensors, folder / name, plan, bar.update))
            weight_map |= {output.name: name for tensor in tensors for output in plan.outputs(tensor)}
    if count > 1:
        _write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})
    return errors


def _write_companions(source: Source, plan: Plan, folder: Path) -> None:
    config = {key: value for key, value in source.config.items() if key != WEIGHTS_KEY}
    _write_json(folder / "config.json", with_quantization(config, plan.descriptions))
    for path in source.companions:
        copy = folder / path.relative_to(source.folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)


def convert_checkpoint(
    source: str | Path,
    target: str | Path,
    *,
    bits: int = 8,
    group_size: int | None = None,
    embeddings: bool = False,
) -> ConversionReport:
    """Quantizes the linear layers of a hub id or a folder into `target`, a new or empty folder.

    Without `group_size`, int8 has a scale per channel, and int4 groups of 128, 64 or 32, whichever fits.
    `embeddings` adds the token embeddings and the output head, which only `load_quantized` can then load.
    """
    if not as_text(target):  # it would mean the working folder
        raise InputError("the target is an empty string; name a new or empty folder")
    scheme, folder = Scheme(bits, group_size), as_path(target).resolve()
    check_new_or_empty(as_path(target).absolute())
    found = open_source(source)
    start = time.perf_counter()
    if folder.is_relative_to(found.folder):
        raise InputError(f"the target {target} is inside the source {source}; choose a folder outside it")
    with explain_missing_extra("Converting this architecture", "int8"):
        plan = make_plan(found, scheme, embeddings)
    size = sum(output.nbytes for tensor in found.tensors for output in plan.outputs(tensor))
    beside = sum(path.stat().st_size for path in found.companions)
    with atomic_write_folder(folder, size + beside, "config.json") as partial:
        errors = _write_shards(found, plan, partial, size)
        _write_companions(found, plan, partial)
    kept = [tensor for tensor in found.tensors if tensor.name in plan.left_alone]
    return ConversionReport(
        target=folder,
        bits=plan.scheme.bits,
        group_size=plan.scheme.group_size,
        source_bytes=found.nbytes,
        target_bytes=size,
        errors={name: errors[name] for name in sorted(errors, key=natural_order)},
        left_alone=tuple(LeftAlone(t.name, plan.left_alone[t.name], t.nbytes) for t in kept),
        seconds=time.perf_counter() - start,
        embeddings=bool(errors.keys() & plan.model.tables),
    )
