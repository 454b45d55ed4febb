"""The conversion of one model, or of one part of a pipeline: calibrates, writes and reopens it."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from nbutils.checkpoint.format import with_quantization
from nbutils.checkpoint.plan import Plan
from nbutils.checkpoint.source import Checkpoint, read_checkpoint, read_stored_tensors
from nbutils.checkpoint.stream import Calibrated, convert_shard
from nbutils.errors import StorageError
from nbutils.models.files import weights_stem
from nbutils.models.folder import open_model
from nbutils.models.kinds import CONVERTED_KINDS
from nbutils.models.save import write_config
from nbutils.store.exporting import ProgressBar
from nbutils.store.folders import write_json

_CALIBRATED = ".calibrated"  # inside the unfinished folder, so that it is removed with it


@dataclass
class Job:
    plan: Plan
    calibrate: Callable[[Path], tuple[Calibrated, str]] | None = None
    calibrated: Calibrated = field(default_factory=dict)
    calibration: str = ""
    errors: dict[str, float] = field(default_factory=dict)

    def start(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        if self.calibrate:
            (folder / _CALIBRATED).mkdir()
            self.calibrated, self.calibration = self.calibrate(folder / _CALIBRATED)
        self.write(folder)

    def write(self, folder: Path) -> None:
        plan, source, self.errors, weight_map = self.plan, self.plan.source, {}, dict[str, str]()
        count, stem = len(source.shards), weights_stem(source.folder.config)
        with ProgressBar(total=source.nbytes, desc="Quantizing", unit="B", unit_scale=True) as bar:
            for number, tensors in enumerate(source.shards, start=1):
                name = f"{stem}-{number:05}-of-{count:05}.safetensors" if count > 1 else f"{stem}.safetensors"
                self.errors |= convert_shard(tensors, folder / name, plan, self.calibrated, bar.update)
                weight_map |= {output.name: name for tensor in tensors for output in plan.outputs(tensor)}
        if count > 1:
            index = {"metadata": {"total_size": plan.size(source.tensors)}, "weight_map": weight_map}
            write_json(folder / f"{stem}.safetensors.index.json", index)
        write_config(folder, with_quantization(source.folder.config, plan.descriptions))

    def reopen(self, folder: Path) -> Checkpoint:
        """Opens the result as `load_quantized` does, up to the point where that needs torch."""
        source = self.plan.source
        saved = read_checkpoint(open_model(folder, "load_quantized", CONVERTED_KINDS))
        read_stored_tensors(saved)
        planned = {(t.name, t.dtype, t.shape) for tensor in source.tensors for t in self.plan.outputs(tensor)}
        if planned != {(t.name, t.dtype, t.shape) for t in saved.tensors}:
            raise StorageError(
                f"the converted copy of {source.folder.name} lacks tensors, so it was not kept"
            )
        return saved

    def clean_up(self, folder: Path) -> None:
        if self.calibrate:
            shutil.rmtree(folder / _CALIBRATED)
