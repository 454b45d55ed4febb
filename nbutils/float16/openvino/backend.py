"""The OpenVINO back end of the float16 pipeline: an `ov.Model`, a file, or the graphs in a folder."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import openvino as ov
from nbutils.errors import InputError, RepairError, UnavailableError
from nbutils.float16.openvino.check import check_model
from nbutils.float16.openvino.emulation import Emulator
from nbutils.float16.openvino.overflow import find_overflow
from nbutils.float16.openvino.release import release_warning
from nbutils.float16.openvino.repair import repair_model
from nbutils.float16.options import Options
from nbutils.float16.report import CommandReport, Repair, Verdict
from nbutils.models.compare import compare_outputs
from nbutils.models.compare_device import Comparison, compare_to_cpu
from nbutils.models.export import as_openvino
from nbutils.models.files import LeftOut
from nbutils.models.folder import ModelFolder
from nbutils.models.openvino_parts import Part, folder_parts, single_part
from nbutils.models.save import check_outside, save_file, save_folder
from nbutils.openvino.config import FLOAT32, PerDevice
from nbutils.openvino.devices import core, resolve_device
from nbutils.openvino.interpreter import in_float32
from nbutils.openvino.models import check_ir_target, expected_inputs, named_outputs, read_model
from nbutils.openvino.strings import family
from nbutils.report import prefixed
from nbutils.store.exporting import ProgressBar
from nbutils.store.names import as_path

_REPAIR_KEY = ["nbutils", "float16_repair"]  # in a model's runtime info


def _fusion_warning(part: Part, options: Options) -> list[str]:
    emulator = Emulator(part.model, as_written=True)
    plain = check_model(part.model, part.samples, options, other_roundings=False, emulator=emulator)
    return [
        f"It is right only because the plugin fuses {cause.operation} {cause.name!r}, or keeps it in "
        f"float32. Other runtimes will {cause.kind} there, unless they do the same: {cause.detail}."
        for cause in plain.causes
        if cause.kind != "rounding"
    ][:1]


class OpenVINOBackend:
    """A folder's parts have names, and a single model has the empty name."""

    runtime, where = "openvino", "emulated on the CPU"
    method = "An emulation on the CPU of OpenVINO's GPU plugin"

    def __init__(self, source: Any, inputs: Any, options: Options) -> None:
        options.refuse("OpenVINO", "keep_float32", "unused")
        if options.device is not None:
            resolve_device(options.device)
        self.options, self.source, self.folder = options, source, None
        if isinstance(source, ModelFolder):
            self.folder = as_openvino(source)
            self.parts = folder_parts(self.folder, inputs, options.keep_state)
        elif inputs is None and options.needs_inputs:
            expected = expected_inputs(read_model(source))
            raise InputError(f"give --inputs FILE.npz, written with numpy.savez: {expected}")
        else:
            self.parts = {"": single_part(source, inputs, options.keep_state)}
        self.inputs = {name: part.inputs for name, part in self.parts.items()}
        self.saved_suffix, self.path = "" if self.folder else ".xml", None
        if not isinstance(source, ov.Model):
            self.path = self.folder.path if self.folder else as_path(source).absolute()

    def check(self, part: str) -> Verdict:
        one = self.parts[part]
        model, options = one.model, replace(self.options, keep_state=one.keep_state)
        verdict = check_model(model, one.samples, options)
        notes = verdict.notes + release_warning()
        if f"{one.file or self.path}".lower().endswith(".onnx"):
            notes.append("This verdict is for OpenVINO's GPU plugin, not for ONNX Runtime or TensorRT.")
            notes += _fusion_warning(one, options) if verdict.is_within else []
        if model.has_rt_info(_REPAIR_KEY):
            notes.append(f"A repair {model.get_rt_info(_REPAIR_KEY).astype(str)}.")
        return replace(verdict, notes=notes)

    def check_target(self, target: Path | None, *, makes_folder: bool = False) -> None:
        """Refuses, before the long work, a repair that could not be saved or returned."""
        if target is None:
            if len(self.parts) > 1:
                count = f"{self.source.name} has {len(self.parts)} parts"
                raise InputError(f"{count}, so name a new folder for them with save_to=")
        elif self.folder:
            if target.suffix == ".xml":
                raise InputError(f"the repair of a folder is a new folder, which {target} is not")
            check_outside(target, self.folder)
        else:
            check_ir_target(target)
            if not (makes_folder or target.parent.is_dir()):
                raise UnavailableError(f"there is no folder {target.parent} to write the repair in")

    def repair(self) -> dict[str, Repair]:
        repairs = {}
        for name, part in ProgressBar(self.parts.items(), desc="Repairing", disable=len(self.parts) == 1):
            options = replace(self.options, keep_state=part.keep_state)
            try:
                repair = repair_model(part.model, part.samples, options, part.inputs.held_back)
            except RepairError as error:
                raise RepairError(prefixed(name, str(error))) from None
            if repair.changes:
                repair.model.set_rt_info(", and ".join(repair.changes), _REPAIR_KEY)
            repairs[name] = replace(repair, notes=tuple(release_warning()))
        return repairs

    def float32_change(self, part: str, repair: Repair, saved: Path | None) -> float:
        original, model = self.parts[part], repair.model
        if saved:  # Windows cannot rename or delete a file that is mapped
            file = original.repaired_file if repair.changes else original.file
            model = core().read_model(saved / file, config={"ENABLE_MMAP": False})
        if not repair.changes and (self.folder or not saved):  # it is a copy
            return 0.0
        runs = (in_float32(one, original.samples, original.keep_state) for one in (model, original.model))
        actual, expected = ([named_outputs(model, one) for one in run] for run in runs)
        return max(compare_outputs(actual, expected).values())

    def save(self, repairs: dict[str, Repair], target: Path, verify: Callable[[Path], None]) -> list[LeftOut]:
        changed = {name: self.parts[name] for name in repairs if repairs[name].changes or not self.folder}

        def write(path: Path) -> None:
            for name, part in changed.items():  # compressing would round what the repair keeps in float32
                (path / part.repaired_file).parent.mkdir(exist_ok=True)
                ov.save_model(repairs[name].model, path / part.repaired_file, compress_to_fp16=False)

        if not self.folder:
            save_file(target, write, verify)
            return []
        replaced = [file for part in changed.values() for file in self.folder.files_of_graph(part.file)]
        sources = [(self.folder, replaced)]
        if self.source is not self.folder:  # the export lacks the original's other files
            sources.append((self.source, [*self.source.weights, *self.source.part_names]))
        renamed = [part for part in changed.values() if part.file != part.repaired_file]
        left_out = [LeftOut(part.file, f"its repair is {part.repaired_file}") for part in renamed]
        return left_out + save_folder(target, write, verify, sources)

    def _compare(self, models: Mapping[str, Any], settings: PerDevice | None = None) -> Comparison:
        """`models` holds parts or repairs."""
        errors: dict[str, float] = {}
        device, tolerance = str(self.options.device), self.options.tolerance
        for name, part in self.parts.items():
            given = models[name].model, part.samples, device, settings
            found = compare_to_cpu(*given, tolerance=tolerance, keep_state=part.keep_state)
            errors |= {prefixed(name, output): error for output, error in found.errors.items()}
        return replace(found, errors=errors)

    def compare_on_device(self, repairs: Mapping[str, Any]) -> Comparison | None:
        return None if self.options.device is None else self._compare(repairs)

    def diagnose(self, report: CommandReport) -> CommandReport:
        scan = None if self.folder else find_overflow(self.parts[""].model, self.parts[""].samples)
        report = replace(report, scan=scan, device=self.compare_on_device(self.parts))
        is_flagged = report.verdict.status == "wrong"
        if not report.device or report.device.ok or (is_flagged and not (scan and scan.ok)):
            return report
        families = {family(name) for name in resolve_device(str(self.options.device))}
        if "NPU" in families:
            return replace(report, diagnosis="An NPU has no float32, so precision cannot be ruled out.")
        retry = self._compare(self.parts, dict.fromkeys(families, FLOAT32))
        diagnosis = "It is wrong in float32 too, so suspect the plugin or the driver, not precision."
        if retry.ok:
            missed = "" if is_flagged else ", in a way that the emulation misses"
            diagnosis = (
                f"It is right in float32, so the cause is precision{missed}. "
                "Set INFERENCE_PRECISION_HINT=f32 for this device."
            )
        return replace(report, device_in_float32=retry, diagnosis=diagnosis)
