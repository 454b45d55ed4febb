"""The PyTorch back end of the float16 pipeline: a module, or a transformers or diffusers folder."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from nbutils.errors import InputError, RepairError
from nbutils.float16.limits import SAFE_PEAK
from nbutils.float16.options import Options
from nbutils.float16.pytorch.arithmetic import check_names, copy_of
from nbutils.float16.pytorch.check import check_model, run_in_float32
from nbutils.float16.pytorch.repair import Repairer
from nbutils.float16.pytorch.runner import Runner
from nbutils.float16.report import CommandReport, Repair, Verdict
from nbutils.models.arguments import check_has_weights
from nbutils.models.compare import compare_outputs
from nbutils.models.files import LeftOut
from nbutils.models.folder import ModelFolder
from nbutils.models.input_source import InputSource
from nbutils.models.kinds import Kind
from nbutils.models.pytorch_inputs import as_samples, device_of, generate_inputs
from nbutils.models.pytorch_model import load_pretrained, load_saved, write_pretrained
from nbutils.models.save import save_folder
from nbutils.pytorch.devices import torch_device
from nbutils.report import listed


class PyTorchBackend:
    runtime, saved_suffix = "pytorch", ""

    def __init__(self, source: torch.nn.Module | ModelFolder, inputs: Any, options: Options) -> None:
        options.refuse("PyTorch", "keep_state")
        self.options, self.folder = options, source if isinstance(source, ModelFolder) else None
        origin = InputSource()
        self.samples = {} if self.folder and inputs is None else {"": as_samples(inputs)}
        device = torch_device(options.device or "cpu")
        self.model: Any = load_pretrained(self.folder).to(device) if self.folder else source
        check_has_weights(self.model)
        check_names(self.model, options.keep_float32)
        if self.folder and not self.samples:
            self.samples, origin = generate_inputs(self.model, self.folder.path)
        self.inputs = dict.fromkeys(self.samples, origin)
        device = device_of(self.model)
        self.where = "emulated on the CPU" if device.type == "cpu" else f"run on {device}"
        kept = f", with {listed(options.keep_float32)} in float32" if options.keep_float32 else ""
        self.method = f"PyTorch's .half() as a GPU runs it{kept}, {self.where}"

    def check(self, part: str) -> Verdict:
        samples, options = self.samples[part], self.options
        baseline = run_in_float32(copy_of(self.model, torch.float32), samples)
        verdict, _ = check_model(self.model, samples, baseline, options.tolerance, options.keep_float32)
        if not self.folder:
            return verdict
        if self.folder.kind is Kind.SENTENCE_TRANSFORMERS:
            verdict.unseen.append("the sentence-transformers modules after it, such as pooling")
        from nbutils.models.transformers_internals import kept_in_float32  # late: a module needs none

        if kept := kept_in_float32(self.model):
            verdict.notes.insert(0, f"from_pretrained keeps {listed(kept)} in float32, but .half() does not.")
        return verdict

    def check_target(self, target: Path | None) -> None:
        if isinstance(self.model, torch.jit.ScriptModule):
            raise InputError("a scripted model hides its modules; repair the one that it was made from")
        if target and target.suffix == ".xml":
            raise InputError(f"a PyTorch model is written as a folder, not {target.name}, unless as OpenVINO")
        if target and not hasattr(self.model, "save_pretrained"):
            raise InputError("save_to needs a transformers or diffusers model; save the result's state_dict")
        if target and getattr(self.model, "peft_config", None):  # only the adapter would be saved
            raise InputError("the model has a peft adapter; merge that into its weights first")

    def repair(self) -> dict[str, Repair]:
        """One repair serves all parts, since they share their weights."""
        options, samples = self.options, [sample for part in self.samples.values() for sample in part]
        check_names(self.model, options.unused, weights_too=True)
        self.repairer = repairer = Repairer(self.model, samples, options.tolerance, options.unused)
        self.attempt = result = repairer.repair(options.keep_float32)
        changes, notes = [], list(result.after.notes)
        if result.exponents:
            counts = f"{len(result.exponents)} of {len(repairer.weights.names)} tensors"
            changes.append(f"scaled {counts} by powers of two: {listed(result.exponents)}")
            notes = notes or [f"Its largest value is now {result.peak:,.0f}; float16 ends at 65,504."]
            if repairer.unreached:
                notes.append(f"No sample reaches {listed(repairer.unreached)}, so they are unchanged.")
        return {"": Repair(result.model, result.after, tuple(changes), tuple(notes))}

    def float32_change(self, part: str, repair: Repair, saved: Path | None) -> float:
        if not saved:
            return self.attempt.change
        loaded = load_saved(repair.model, saved).to(device_of(repair.model))
        weights = repair.model.state_dict()
        for name, weight in loaded.state_dict().items():  # also those that no sample reaches
            if name not in weights or not torch.equal(weight.float(), weights[name].float()):
                raise RepairError(f"{name} has another value once from_pretrained has loaded it again")
        outputs = Runner(torch.nn.Module.float(loaded), torch.float32).all_outputs(self.repairer.samples)
        return max(compare_outputs(outputs, self.repairer.baseline.outputs).values())

    def save(self, repairs: dict[str, Repair], target: Path, verify: Callable[[Path], None]) -> list[LeftOut]:
        repair, options, changes, left_out = repairs[""], self.options, {}, []
        if getattr(getattr(self.model, "config", None), "force_upcast", False):
            # Pipelines read it for encoding and for decoding.
            is_partial = self.repairer.unreached or options.unused or options.keep_float32
            changes["force_upcast"] = stays = bool(is_partial or self.attempt.peak > SAFE_PEAK)
            why = "stays on, as not all of the model" if stays else "is now off, as all of the model"
            note = f"force_upcast {why} is known to be right in float16 with a margin."
            repairs[""] = replace(repair, notes=(*repair.notes, note))

        def write(folder: Path) -> None:
            left_out.extend(write_pretrained(repair.model, folder, self.folder, changes))

        sources = [(self.folder, self.folder.weights)] if self.folder else []
        nbytes = sum(weight.nbytes for weight in repair.model.parameters())
        return save_folder(target, write, verify, sources, nbytes) + left_out

    def diagnose(self, report: CommandReport) -> CommandReport:
        return report

    def compare_on_device(self, repairs: Mapping[str, Repair]) -> None:
        """The check itself has run on the device."""
