"""The verdict and the repair for a module, a folder or a hub id, from Python and from `nbutils check`."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from nbutils.errors import InputError, RepairError
from nbutils.float16.limits import SAFE_PEAK
from nbutils.float16.pytorch.arithmetic import check_names, copy_of
from nbutils.float16.pytorch.check import check_model, run_in_float32
from nbutils.float16.pytorch.repair import Repair, Repairer, listed
from nbutils.float16.report import Float16Report, Outcome
from nbutils.models.pytorch_inputs import Sample, as_samples, device_of
from nbutils.pytorch.devices import torch_device
from nbutils.report import percent
from nbutils.store.folders import read_arrays
from nbutils.store.names import as_path
from nbutils.store.writing import check_new


@dataclass(frozen=True)
class Subject:
    """A model, and its samples by part. A VAE from a folder has two parts, and anything else one."""

    model: torch.nn.Module
    parts: dict[str, list[Sample]]
    folder: Path | None = None
    notes: tuple[str, ...] = ()


def _given(inputs: Any) -> list[Sample]:
    def read(sample: Any) -> Any:
        if not isinstance(sample, str | os.PathLike):
            return sample
        arrays = read_arrays(as_path(sample))  # numpy.savez calls those without a name arr_0, arr_1, ...
        return tuple(arrays.values()) if all(name.startswith("arr_") for name in arrays) else arrays

    return as_samples(list(map(read, inputs)) if isinstance(inputs, list) else read(inputs))


def subject_of(source: Any, inputs: Any, target: Path | None = None, device: str | None = None) -> Subject:
    if target:
        check_new(target)
        if target.suffix == ".xml":
            raise InputError(f"a PyTorch model is written as a folder, not {target.name}, unless as OpenVINO")
    if isinstance(source, torch.nn.Module):
        if empty := [name for name, weight in source.named_parameters() if weight.is_meta]:
            raise InputError(f"{empty[0]} is on the meta device; load the whole model, with no offloading")
        if any(map(torch.nn.parameter.is_lazy, source.parameters())):
            raise InputError("the model has lazy modules with no weights yet; run it once first")
        if target and not hasattr(source, "save_pretrained"):
            raise InputError("save_to needs a transformers or diffusers model; save the result's state_dict")
        return Subject(source, {"": _given(inputs)})
    from nbutils.models.pytorch_model import load, made_inputs
    from nbutils.store.hub import fetch_model

    where, given = torch_device(device or "cpu"), None if inputs is None else _given(inputs)
    model = load(folder := fetch_model(source)).to(where)
    notes = []
    if kept := getattr(model, "_keep_in_fp32_modules", None):
        notes.append(f"from_pretrained keeps {listed(sorted(kept))} in float32, but .half() does not.")
    if given:
        return Subject(model, {"": given}, folder, tuple(notes))
    made, origin = made_inputs(model, folder)
    parts = {name: as_samples(samples) for name, samples in made.items()}
    return Subject(model, parts, folder, (f"Inputs: {origin}.", *notes))


def _where(model: torch.nn.Module) -> str:
    device = device_of(model)
    return "emulated on the CPU" if device.type == "cpu" else f"run on {device}"


def check(subject: Subject, tolerance: float, kept: Collection[str] = ()) -> Float16Report:
    check_names(subject.model, kept)
    verdicts = {}
    for name, samples in subject.parts.items():
        baseline = run_in_float32(copy_of(subject.model, torch.float32), samples)
        verdict, _ = check_model(subject.model, samples, baseline, tolerance, kept)
        causes = [replace(cause, part=name) for cause in verdict.causes]
        verdicts[name] = replace(verdict, causes=causes, notes=[*subject.notes, *verdict.notes])
    but = f", with {listed(kept)} in float32" if kept else ""
    return Float16Report(
        verdicts, "pytorch", f"PyTorch's .half() as a GPU runs it{but}, {_where(subject.model)}"
    )


def _summary(repair: Repair, repairer: Repairer) -> str:
    result = f"is {percent(repair.after.relative_error)} off in float16, {_where(repair.model)}."
    if not repair.exponents:
        return " ".join([f"No weight was changed: it {result}", *repair.after.notes])
    likeness = f"is within {repair.change:.0e} of the original" if repair.change else "equals the original"
    lines = [
        f"The repair scaled {len(repair.exponents)} of {len(repairer.weights.names)} tensors "
        f"by powers of two: {listed(repair.exponents)}.",
        f"It {likeness} in float32, and {result}",
        *(repair.after.notes or [f"Its largest value is now {repair.peak:,.0f}; float16 ends at 65,504."]),
    ]
    if repairer.unreached:
        lines.append(f"No sample reaches {listed(repairer.unreached)}: they are unchanged, and unchecked.")
    return "\n".join(lines)


def repair(
    subject: Subject,
    tolerance: float,
    target: Path | None,
    kept: Collection[str] = (),
    unused: Collection[str] = (),
) -> tuple[torch.nn.Module, str]:
    """Also says what changed."""
    if isinstance(subject.model, torch.jit.ScriptModule):
        raise InputError("a scripted model hides its modules; repair the one that it was made from")
    check_names(subject.model, kept)
    check_names(subject.model, unused, weights_too=True)
    samples = [sample for part in subject.parts.values() for sample in part]
    repairer = Repairer(subject.model, samples, tolerance, unused)
    result = repairer.repair(kept)
    summary = _summary(result, repairer)
    if target:
        from nbutils.models.pytorch_model import save

        settings = {}
        if getattr(getattr(subject.model, "config", None), "force_upcast", False):
            # Pipelines read it for encoding and for decoding.
            stays = bool(repairer.unreached or unused or kept or result.peak > SAFE_PEAK)
            why = "stays on, as not all of the model" if stays else "is now off, as all of the model"
            summary += f"\nforce_upcast {why} is known to be right in float16 with a margin."
            settings["force_upcast"] = stays
        save(result.model, subject.folder, target, settings)
        summary += "\nfrom_pretrained loads the same weights from the folder."
    return result.model, summary


def command(
    source: str, inputs: Sequence[Path], device: str | None, target: Path | None, tolerance: float
) -> Outcome:
    subject = subject_of(source, list(inputs) or None, target, device)
    outcome = Outcome(check(subject, tolerance))
    if target is None:
        return outcome
    try:
        _, summary = repair(subject, tolerance, target)
    except RepairError as error:
        return replace(outcome, repair=f"Wrote nothing: {error}")
    return replace(outcome, repair=f"Wrote {target}.\n{summary}", repaired_file=target)
