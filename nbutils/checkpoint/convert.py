"""`convert_checkpoint`: quantizes a safetensors checkpoint, a few megabytes at a time."""

import time
from functools import partial
from pathlib import Path

from nbutils.checkpoint.format import scheme_of, with_quantization
from nbutils.checkpoint.layers import natural_order
from nbutils.checkpoint.migrate import plan_upgrade
from nbutils.checkpoint.plan import Plan, make_plan
from nbutils.checkpoint.report import ConversionReport, LeftAlone
from nbutils.checkpoint.source import Checkpoint, read_checkpoint, read_stored_tensors
from nbutils.checkpoint.stream import convert_shard
from nbutils.errors import InputError, StorageError
from nbutils.extras import explain_missing_extra
from nbutils.kernels.int8.scheme import Scheme
from nbutils.models.folder import open_model
from nbutils.models.kinds import TRANSFORMERS, Kind, refusal
from nbutils.models.save import check_outside, save_folder, write_config
from nbutils.store.exporting import ProgressBar
from nbutils.store.folders import write_json
from nbutils.store.names import as_path, as_text
from nbutils.store.writing import check_new_or_empty

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def _write_shards(source: Checkpoint, plan: Plan, folder: Path, size: int) -> dict[str, float]:
    errors: dict[str, float] = {}
    weight_map: dict[str, str] = {}
    count = len(source.shards)
    with ProgressBar(total=source.nbytes, desc="Quantizing", unit="B", unit_scale=True) as bar:
        for number, tensors in enumerate(source.shards, start=1):
            name = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else _SINGLE
            errors.update(convert_shard(tensors, folder / name, plan, bar.update))
            weight_map |= {output.name: name for tensor in tensors for output in plan.outputs(tensor)}
    if count > 1:
        write_json(folder / _INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})
    return errors


def _open(source: str | Path, scheme: Scheme, embeddings: bool) -> tuple[Checkpoint, Plan]:
    folder = open_model(source, "The converter", (*TRANSFORMERS, Kind.QUANTIZED))
    if folder.kind is not Kind.QUANTIZED:
        checkpoint = read_checkpoint(folder)
        return checkpoint, make_plan(checkpoint, scheme, embeddings)
    if not (folder.listing or embeddings) and (plan := plan_upgrade(old := read_checkpoint(folder), scheme)):
        return old, plan
    raise refusal("The converter", folder.name, folder.kind)


def _verify(source: Checkpoint, plan: Plan, path: Path) -> None:
    """Opens the result as `load_quantized` does, up to the point where that needs torch."""
    saved = read_checkpoint(open_model(path, "load_quantized", (*TRANSFORMERS, Kind.QUANTIZED)))
    if plan.descriptions:
        read_stored_tensors(saved, scheme_of(saved.folder.name, saved.folder.config))
    planned = [output for tensor in source.tensors for output in plan.outputs(tensor)]
    if {(t.name, t.dtype, t.shape) for t in planned} != {(t.name, t.dtype, t.shape) for t in saved.tensors}:
        raise StorageError(f"the converted copy of {source.folder.name} lacks tensors, so it was not kept")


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
    with explain_missing_extra("Converting this architecture", "int8"):
        found, plan = _open(source, scheme, embeddings)
    check_outside(folder, found.folder)
    start, errors = time.perf_counter(), {}
    size = sum(output.nbytes for tensor in found.tensors for output in plan.outputs(tensor))

    def write(path: Path) -> None:
        errors.update(_write_shards(found, plan, path, size))
        write_config(path, with_quantization(found.folder.config, plan.descriptions))

    sources = [(found.folder, found.folder.weights)]
    left_out = save_folder(folder, write, partial(_verify, found, plan), sources, size)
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
        left_out=tuple(left_out),
    )
