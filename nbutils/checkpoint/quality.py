"""`check_quantized`: runs a quantized model and its original from their files, and compares the outputs."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nbutils.checkpoint import denoising
from nbutils.checkpoint.file_weight import FileWeight
from nbutils.checkpoint.load import open_quantized
from nbutils.checkpoint.quality_report import TOLERANCE, QualityReport
from nbutils.checkpoint.samples import check_samples, continues_text, read_given
from nbutils.checkpoint.source import ORIGINALS, StoredLayer, StoredModel, read_model
from nbutils.checkpoint.streamed import choose_device, load_streamed, repeatable
from nbutils.checkpoint.token_statistics import token_sums
from nbutils.errors import InputError, InputTypeError, last_line
from nbutils.models.arguments import argument_names, describe_arguments
from nbutils.models.compare import compare_outputs, require_finite, require_values, without_padding
from nbutils.models.folder import open_model
from nbutils.models.input_source import InputSource
from nbutils.models.pytorch_inputs import Sample, outputs_of
from nbutils.report import Metric, check_tolerance
from nbutils.store.exporting import ProgressBar

Run = tuple[dict[str, np.ndarray], dict[str, np.ndarray]]  # a model's outputs, and the inputs that it got
Comparison = tuple[dict[str, float], Mapping[str, float]]  # a sample's errors, and its `token_sums`


def _arrays(values: Any) -> dict[str, np.ndarray]:
    arrays, _ = outputs_of(values, share_memory=True)  # logits are too large to copy
    return {name.removeprefix("output."): array for name, array in arrays.items()}


def run_sample(model: Any, sample: Sample) -> Run:
    inputs: dict[str, np.ndarray] = {}

    def record(_model: Any, args: Any, kwargs: Any) -> None:
        given = dict(zip(argument_names(model), args, strict=False), **kwargs)
        inputs.update(_arrays({key: given[key] for key in given if key.endswith(("_ids", "_mask"))}))

    with repeatable(model.device), model.register_forward_pre_hook(record, with_kwargs=True):
        return _arrays(sample(model, torch.float32)), inputs


@dataclass(frozen=True)
class Reference:
    """The original model, and how others are compared with it."""

    original: StoredModel
    model: Any
    samples: Sequence[Sample]
    source: InputSource
    metric: Metric | None
    tolerance: float

    def compare(self, actual: Run, expected: Run) -> Comparison:
        (ours, _), (theirs, inputs) = actual, expected
        config, sums, errors = self.model.config, {}, {}
        if "logits" in theirs and (self.model.can_generate() or self.model.get_output_embeddings()):
            image_token = getattr(config, "image_token_id", None)
            sums = token_sums(
                ours["logits"], theirs["logits"], inputs, image_token, self.model.can_generate()
            )
        if sums and continues_text(self.model) and not self.metric:  # `compare_outputs` would copy them often
            errors["logits"] = math.sqrt(sums["squared_error"] / (sums["squared_size"] or 1))
            theirs = {name: theirs[name] for name in theirs if name != "logits"}
        ours, theirs = (without_padding({k: x[k] for k in theirs if k in x}, inputs) for x in (ours, theirs))
        return errors | compare_outputs([ours], [theirs], self.metric), sums

    def report(self, comparisons: Sequence[Comparison]) -> QualityReport:
        errors: dict[str, float] = {}
        sums: Counter[str] = Counter()
        for sample_errors, sample_sums in comparisons:
            errors |= {name: max(error, errors.get(name, 0)) for name, error in sample_errors.items()}
            sums.update(sample_sums)
        figures: dict[str, Any] = {"judged_by": ("relative_error",)}
        if count := int(sums["tokens"]):
            judged_by = ("kl_divergence", *(() if continues_text(self.model) else figures["judged_by"]))
            figures = {"judged_by": judged_by, "tokens": count, "kl_divergence": max(0, sums["kl"] / count)}
            figures["same_top_token"] = sums["same"] / count
        for side in ("original", "quantized") if sums["targets"] else ():
            figures[f"{side}_perplexity"] = math.exp(min(sums[f"{side}_loss"] / sums["targets"], 700))
        figures |= {"judged_by": ("metric",)} if self.metric else {}
        return QualityReport(
            self.tolerance, errors, inputs=self.source, device=str(self.model.device), **figures
        )

    def check(self, checkpoint: StoredModel) -> tuple[QualityReport, list[Comparison]]:
        model = load_streamed(checkpoint, self.model.device)
        ours, theirs = ({k: x.shape for k, x in m.state_dict().items()} for m in (model, self.model))
        if differing := sorted(ours.items() ^ theirs.items()):
            raise InputError(
                f"{checkpoint.folder.name} was not made from this original: they differ in the name or the "
                f"shape of {differing[0][0]}"
            )
        comparisons = [
            self.compare(run_sample(model, sample), run_sample(self.model, sample))
            for sample in ProgressBar(self.samples, desc="Checking", unit="sample")
        ]
        weights = {name: x for name, x in model.named_parameters() if isinstance(x, FileWeight)}
        ran = {name: x.was_read for name, x in weights.items() if isinstance(x.stored, StoredLayer)}
        if ran and not any(ran.values()):
            return QualityReport(self.tolerance, reason="the inputs reach no quantized layer"), comparisons
        not_run = tuple(name for name in ran if not ran[name])
        return replace(self.report(comparisons), layers_not_run=not_run), comparisons


def make_reference(
    original: StoredModel, inputs: Any, metric: Metric | None, tolerance: float, device: str | torch.device
) -> Reference | QualityReport:
    """The report says why nothing can be checked. The user's own inputs raise an error instead."""
    given, place, model = read_given(inputs), choose_device(device), None
    if metric is not None and not callable(metric):
        raise InputTypeError(f"metric must be a function of an output and its reference, not {metric!r}")
    try:
        model = load_streamed(original, place)
        with repeatable(place):
            is_pipeline, path = original.folder.is_pipeline, original.folder.path
            samples, source = (
                denoising.check_samples(given) if is_pipeline else check_samples(model, path, given)
            )
        for sample in samples if given[1] else samples[:1]:
            outputs, _ = run_sample(model, sample)
            require_values(array.size for array in outputs.values())
            require_finite(outputs)
    except Exception as error:  # each architecture rejects inputs in its own way
        cause = last_line(error).rstrip(".")
        if model is not None and not isinstance(error, InputError):
            whose = "your" if any(given) else "the generated"
            arguments = describe_arguments(getattr(model, "pipeline", model))
            cause = f"the original fails on {whose} inputs ({cause}); {arguments}"
        if any(given):
            raise InputError(cause) from None
        return QualityReport(tolerance, reason=cause)
    return Reference(original, model, samples, source, metric, tolerance)


def check_quantized(
    original: str | Path,
    quantized: str | Path,
    inputs: Any = None,
    *,
    metric: Metric | None = None,
    tolerance: float = TOLERANCE,
    device: str | torch.device = "auto",
) -> QualityReport:
    """Compares the output of `convert_checkpoint` with its source. Each is a folder or a hub id.

    `inputs` is text, a text file, or model inputs. `tolerance` limits the KL divergence of a language model,
    the relative error of any other, or else `metric(actual, expected)`.
    """
    check_tolerance(tolerance)
    source = read_model(
        open_model(original, tool := "The check, as the original,", ORIGINALS), tool, ORIGINALS
    )
    checkpoint = open_quantized(quantized, "The check")
    reference = make_reference(source, inputs, metric, tolerance, device)
    return reference.check(checkpoint)[0] if isinstance(reference, Reference) else reference
