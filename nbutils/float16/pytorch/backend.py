"""The PyTorch back end of the float16 pipeline: a module, or a transformers or diffusers folder."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from nbutils.errors import InputError, RepairError
from nbutils.float16.options import Options
from nbutils.float16.pytorch.arithmetic import check_names, copy_of
from nbutils.float16.pytorch.check import (
    check_model,
    check_repeatability,
    error_in,
    run_in_float32,
    sdpa_advice,
)
from nbutils.float16.pytorch.repair import repair_model
from nbutils.float16.pytorch.runner import Runner
from nbutils.float16.pytorch.upcast import needs_upcast
from nbutils.float16.report import CommandReport, Repair, Verdict
from nbutils.models.adapters import base_model, check_adapter, remove_adapter, write_adapter
from nbutils.models.arguments import check_has_weights
from nbutils.models.files import LeftOut
from nbutils.models.folder import ModelFolder
from nbutils.models.input_source import InputSource
from nbutils.models.kinds import Kind
from nbutils.models.pytorch_inputs import as_samples, device_of
from nbutils.models.pytorch_model import load_pretrained, load_saved, quiet_libraries, write_pretrained
from nbutils.models.pytorch_samples import generate_inputs
from nbutils.models.save import save_folder
from nbutils.pytorch.devices import torch_device
from nbutils.report import counted, listed
from nbutils.store.folders import read_json, write_json

_RECORD = "float16_repair.json"


class PyTorchBackend:
    runtime, saved_suffix = "pytorch", ""

    def __init__(self, source: torch.nn.Module | ModelFolder, inputs: Any, options: Options) -> None:
        options.refuse("PyTorch", "keep_state")
        self.options, self.folder = options, source if isinstance(source, ModelFolder) else None
        self.path, origin = self.folder.path if self.folder else None, InputSource()
        self.samples = {} if self.folder and inputs is None else {"": as_samples(inputs)}
        device = torch_device(options.device or "cpu")
        self.model: Any = load_pretrained(self.folder).to(device) if self.folder else source
        check_has_weights(self.model)
        check_names(self.model, options.keep_float32)
        if self.folder and not self.samples:
            with quiet_libraries():
                self.samples, origin = generate_inputs(
                    copy_of(self.model, torch.float32, share=True), self.folder.path
                )
        self.inputs = dict.fromkeys(self.samples, origin)
        device = device_of(self.model)
        self.where = "emulated on the CPU" if device.type == "cpu" else f"run on {device}"
        kept = f", with {listed(options.keep_float32)} in float32" if options.keep_float32 else ""
        self.method = f"PyTorch's .half() as a GPU runs it{kept}, {self.where}"

    @quiet_libraries()
    def check(self, part: str) -> Verdict:
        samples, options = self.samples[part], self.options
        baseline = run_in_float32(copy_of(self.model, torch.float32), samples)
        verdict, _ = check_model(self.model, samples, baseline, options)
        verdict = check_repeatability(verdict, self.model, samples, baseline, options)
        if verdict.status == "wrong":
            verdict.notes.extend(sdpa_advice(self.model, samples, baseline, options))
        if not self.folder:
            return verdict
        if self.folder.kind is Kind.SENTENCE_TRANSFORMERS:
            verdict.unseen.append("the sentence-transformers modules after it, such as pooling")
        from nbutils.models.transformers_internals import kept_in_float32  # late: a module needs none

        if kept := kept_in_float32(self.model):
            verdict.notes.insert(0, f"from_pretrained keeps {listed(kept)} in float32, but .half() does not.")
        return verdict

    def check_target(self, target: Path | None, *, makes_folder: bool = False) -> None:
        if isinstance(self.model, torch.jit.ScriptModule):
            raise InputError("a scripted model hides its modules; repair the one that it was made from")
        if target and target.suffix == ".xml":
            raise InputError(f"a PyTorch model is written as a folder, not {target.name}, unless as OpenVINO")
        if target and not hasattr(base_model(self.model), "save_pretrained"):
            raise InputError("save_to needs a transformers or diffusers model; save the result's state_dict")
        if target:
            check_adapter(self.model)

    @quiet_libraries()
    def repair(self) -> dict[str, Repair]:
        """One repair serves all parts, since they share their weights."""
        check_names(self.model, self.options.unused, weights_too=True)
        samples = [sample for group in zip(*self.samples.values(), strict=True) for sample in group]
        held_back = sum(source.held_back for source in self.inputs.values())
        result, repairer = self.attempt, self.repairer = repair_model(
            self.model, samples, self.options, held_back
        )
        changes, notes, scaling = [], list(result.after.notes), result.scaling
        if scaling.exponents:
            counts = f"{len(scaling.exponents)} of {len(repairer.weights.names)} tensors"
            changes.append(f"scaled {counts} by powers of two: {listed(scaling.exponents)}")
            changes += [f"set {key} to {value:.3g} in its config" for key, value in scaling.config.items()]
            notes = [
                *result.notes,
                *(notes or [f"Its largest value is now {result.peak:,.0f}; float16 ends at 65,504."]),
            ]
            if repairer.held_back:
                notes.append(
                    f"The check includes {counted(repairer.held_back, 'input')} that the repair never saw."
                )
            if repairer.unreached:
                notes.append(f"No sample reaches {listed(repairer.unreached)}, so they are unchanged.")
            if hasattr(self.model, "save_pretrained") and not getattr(self.model, "peft_config", None):
                notes.append(
                    "A LoRA made for the original no longer fits; to use one, repair with it loaded."
                )
        return {"": Repair(result.model, result.after, tuple(changes), tuple(notes))}

    def float32_change(self, part: str, repair: Repair, saved: Path | None) -> float:
        if not saved:
            return self.attempt.change
        loaded = load_saved(repair.model, saved).to(device_of(repair.model))
        weights = repair.model.state_dict()
        for name, weight in loaded.state_dict().items():  # also those that no sample reaches
            is_same = name in weights and torch.equal(weight.float(), weights[name].float())
            if not (is_same or ".original_module." in name):
                raise RepairError(f"{name} has another value once from_pretrained has loaded it again")
        return error_in(Runner(loaded, torch.float32), self.repairer.samples, self.repairer.baseline.outputs)

    @quiet_libraries()
    def save(self, repairs: dict[str, Repair], target: Path, verify: Callable[[Path], None]) -> list[LeftOut]:
        repair, options, scaling, left_out = repairs[""], self.options, self.attempt.scaling, []
        changes: dict[str, Any] = dict(scaling.config)
        if scaling.offsets and repair.model.dtype == torch.bfloat16:  # which cannot hold a scaled 1 + w
            changes |= dict.fromkeys(("dtype", "torch_dtype"), "float16")
        if getattr(getattr(self.model, "config", None), "force_upcast", False):
            # Pipelines read it for both halves.
            stays, why = True, "the samples did not run all of it in float16"
            if not (self.repairer.unreached or options.unused or options.keep_float32):
                stays, why = needs_upcast(repair.model)
            changes["force_upcast"] = stays
            note = f"force_upcast {'stays on' if stays else 'is now off'}: {why}."
            repairs[""] = replace(repair, notes=(*repair.notes, note))

        def write(folder: Path) -> None:
            model = repair.model
            if getattr(model, "peft_config", None):
                write_adapter(model, folder, target)
                model = remove_adapter(copy_of(model, share=True))
            left_out.extend(write_pretrained(model, folder, self.folder, changes))
            if scaling.exponents:
                is_repeated = self.folder and _RECORD in self.folder.files
                earlier = (
                    read_json(self.path / _RECORD).get("repairs", []) if self.path and is_repeated else []
                )
                write_json(folder / _RECORD, {"format_version": 1, "repairs": [*earlier, asdict(scaling)]})

        sources = [(self.folder, self.folder.weights)] if self.folder else []
        nbytes = sum(weight.nbytes for weight in repair.model.parameters())
        return save_folder(target, write, verify, sources, nbytes) + left_out

    def diagnose(self, report: CommandReport) -> CommandReport:
        return report

    def compare_on_device(self, repairs: Mapping[str, Repair]) -> None:
        """The check itself has run on the device."""
