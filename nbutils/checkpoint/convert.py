"""`convert_checkpoint`: quantizes a safetensors checkpoint, a few megabytes at a time."""

import math
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbutils.checkpoint.format import with_quantization
from nbutils.checkpoint.layers import SENSITIVE, natural_order
from nbutils.checkpoint.migrate import plan_upgrade
from nbutils.checkpoint.plan import Plan, make_plan
from nbutils.checkpoint.quality_report import TOLERANCE, QualityReport
from nbutils.checkpoint.report import ConversionReport, LeftAlone
from nbutils.checkpoint.source import Checkpoint, read_checkpoint, read_stored_tensors
from nbutils.checkpoint.stream import Calibrated, convert_shard
from nbutils.errors import InputError, StorageError
from nbutils.extras import explain_missing_extra
from nbutils.kernels.int8.scheme import Scheme
from nbutils.models.files import LeftOut
from nbutils.models.folder import open_model
from nbutils.models.kinds import TRANSFORMERS, Kind, refusal
from nbutils.models.save import check_outside, save_folder, write_config
from nbutils.report import Metric, check_tolerance
from nbutils.store.exporting import ProgressBar
from nbutils.store.folders import write_json
from nbutils.store.names import as_path, as_text
from nbutils.store.tensor_files import Tensor
from nbutils.store.writing import check_new_or_empty

if TYPE_CHECKING:
    from nbutils.checkpoint.quality import Reference

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_CALIBRATED = ".calibrated"  # inside the unfinished folder, so that it is removed with it


def _size(tensors: Sequence[Tensor], plan: Plan) -> int:
    return sum(output.nbytes for tensor in tensors for output in plan.outputs(tensor))


def _write(source: Checkpoint, plan: Plan, calibrated: Calibrated, folder: Path) -> dict[str, float]:
    errors: dict[str, float] = {}
    weight_map: dict[str, str] = {}
    count = len(source.shards)
    with ProgressBar(total=source.nbytes, desc="Quantizing", unit="B", unit_scale=True) as bar:
        for number, tensors in enumerate(source.shards, start=1):
            name = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else _SINGLE
            errors.update(convert_shard(tensors, folder / name, plan, calibrated, bar.update))
            weight_map |= {output.name: name for tensor in tensors for output in plan.outputs(tensor)}
    if count > 1:
        metadata = {"total_size": _size(source.tensors, plan)}
        write_json(folder / _INDEX, {"metadata": metadata, "weight_map": weight_map})
    write_config(folder, with_quantization(source.folder.config, plan.descriptions))
    return errors


def _open(
    source: str | Path, scheme: Scheme, embeddings: bool, plain_rounding: bool
) -> tuple[Checkpoint, Plan]:
    folder = open_model(source, "The converter", (*TRANSFORMERS, Kind.QUANTIZED))
    if folder.kind is not Kind.QUANTIZED:
        checkpoint = read_checkpoint(folder)
        return checkpoint, make_plan(checkpoint, scheme, embeddings, plain_rounding)
    if not (folder.listing or embeddings) and (plan := plan_upgrade(old := read_checkpoint(folder), scheme)):
        return old, plan
    raise refusal("The converter", folder.name, folder.kind)


def _reopen(source: Checkpoint, plan: Plan, path: Path) -> Checkpoint:
    """Opens the result as `load_quantized` does, up to the point where that needs torch."""
    saved = read_checkpoint(open_model(path, "load_quantized", (*TRANSFORMERS, Kind.QUANTIZED)))
    if plan.descriptions:
        read_stored_tensors(saved)
    planned = [output for tensor in source.tensors for output in plan.outputs(tensor)]
    if {(t.name, t.dtype, t.shape) for t in planned} != {(t.name, t.dtype, t.shape) for t in saved.tensors}:
        raise StorageError(f"the converted copy of {source.folder.name} lacks tensors, so it was not kept")
    return saved


@dataclass
class _Conversion:
    """The steps that `save_folder` runs. Those that need torch import it, which takes seconds."""

    source: Checkpoint
    plan: Plan
    quality: QualityReport
    reference: "Reference | None" = None
    calibrate: Callable[[Path], tuple[Calibrated, str]] | None = None
    calibrated: Calibrated = field(default_factory=dict)
    calibration: str = ""
    errors: dict[str, float] = field(default_factory=dict)

    def prepare_calibration(self, given: Any, device: Any) -> None:
        from nbutils.checkpoint.calibrate import calibrate
        from nbutils.checkpoint.samples import read_given
        from nbutils.checkpoint.streamed import choose_device

        self.calibrate = partial(calibrate, self.source, self.plan, read_given(given), choose_device(device))

    def prepare_check(self, inputs: Any, metric: Metric | None, device: Any) -> None:
        from nbutils.checkpoint.quality import make_reference

        made = make_reference(self.source, inputs, metric, self.quality.tolerance, device)
        if isinstance(made, QualityReport):
            self.quality = made
        else:
            self.reference = made

    def write(self, path: Path) -> None:
        if self.calibrate:
            (path / _CALIBRATED).mkdir()
            self.calibrated, self.calibration = self.calibrate(path / _CALIBRATED)
        self.errors = _write(self.source, self.plan, self.calibrated, path)

    def _write_again(self, path: Path, plan: Plan) -> Checkpoint:
        self.plan, self.errors = plan, _write(self.source, plan, self.calibrated, path)
        return _reopen(self.source, plan, path)

    def verify(self, plain_rounding: bool, path: Path) -> None:
        saved = _reopen(self.source, self.plan, path)
        if self.reference and plain_rounding:
            self.quality, _ = self.reference.check(saved)
        elif self.reference:
            from nbutils.checkpoint.mixed_bits import raise_bits

            write = partial(self._write_again, path)
            self.quality = raise_bits(self.reference, self.source, self.plan, saved, write)
        if self.calibrate:
            shutil.rmtree(path / _CALIBRATED)

    def report(self, folder: Path, seconds: float, left_out: Sequence[LeftOut]) -> ConversionReport:
        plan, tensors, names = self.plan, self.source.tensors, sorted(self.errors, key=natural_order)
        kept = [tensor for tensor in tensors if tensor.name in plan.left_alone]
        layers = [t for t in tensors if t.name in plan.schemes or plan.left_alone[t.name] == SENSITIVE]
        weights = sum(math.prod(tensor.shape) for tensor in layers)
        return ConversionReport(
            target=folder,
            bits=plan.scheme.bits,
            group_size=plan.scheme.group_size,
            source_bytes=self.source.nbytes,
            target_bytes=_size(tensors, plan),
            errors={name: self.errors[name] for name in names},
            left_alone=tuple(LeftAlone(t.name, plan.left_alone[t.name], t.nbytes) for t in kept),
            seconds=seconds,
            quality=self.quality,
            bits_per_weight=8 * _size(layers, plan) / weights if weights else None,
            layer_bits={name: plan.schemes[name].bits for name in names},
            calibrated=tuple(n for n in names if n in self.calibrated and plan.schemes[n].bits == 4),
            calibration=self.calibration,
            embeddings=bool(self.errors.keys() & plan.model.tables),
            left_out=tuple(left_out),
        )


def _check_options(bits: int, check: bool, calibration: Any, plain_rounding: bool, *for_check: Any) -> None:
    if calibration is True:
        raise InputError(
            "calibration is text, a file or model inputs; None uses our text, and False uses none"
        )
    if calibration is not None and calibration is not False and (bits != 4 or plain_rounding):
        raise InputError("calibration is for 4 bits without plain rounding; leave it out, or change those")
    if not check and any(option is not None for option in for_check):
        raise InputError("inputs and a metric are for the quality check, which is turned off")


def convert_checkpoint(
    source: str | Path,
    target: str | Path,
    *,
    bits: int = 8,
    group_size: int | None = None,
    embeddings: bool = False,
    check: bool = True,
    calibration: Any = None,
    plain_rounding: bool = False,
    inputs: Any = None,
    metric: Metric | None = None,
    tolerance: float = TOLERANCE,
    device: Any = "auto",
) -> ConversionReport:
    """Quantizes the linear layers of a hub id or a folder into `target`, a new or empty folder.

    Without `group_size`, int8 has a scale per channel, and int4 groups of 128, 64 or 32, whichever fits.
    `embeddings` adds the token embeddings and the output head, which only `load_quantized` can then load.
    int4 is calibrated, on our text or on `calibration`. The result is checked as by `check_quantized`, and
    layers get more bits until it passes. `plain_rounding` rounds every layer to `bits`, whatever the result.
    """
    if not as_text(target):  # it would mean the working folder
        raise InputError("the target is an empty string; name a new or empty folder")
    scheme, folder = Scheme(bits, group_size), as_path(target).resolve()
    check_tolerance(tolerance)
    _check_options(bits, check, calibration, plain_rounding, inputs, metric)
    check_new_or_empty(as_path(target).absolute())
    with explain_missing_extra("Converting this architecture", "int8"):
        found, plan = _open(source, scheme, embeddings, plain_rounding)
    check_outside(folder, found.folder)
    start, reason = time.perf_counter(), "the check was turned off" if plan.schemes else "no weight changed"
    job = _Conversion(found, plan, QualityReport(tolerance, reason=reason))
    with explain_missing_extra("Checking or calibrating a conversion", "int8"):
        has_int4 = any(scheme.bits == 4 for scheme in plan.schemes.values())
        if has_int4 and calibration is not False and not plain_rounding:
            job.prepare_calibration(calibration, device)
        if check and plan.schemes:
            job.prepare_check(inputs, metric, device)
    space = _size(found.tensors, plan) * (2 if job.calibrate else 1)
    sources = [(found.folder, found.folder.weights)]
    left_out = save_folder(folder, job.write, partial(job.verify, plain_rounding), sources, space)
    return job.report(folder, time.perf_counter() - start, left_out)
