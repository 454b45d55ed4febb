"""Gives more bits to the layers that do the most harm, until a model is within the quality limit."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection

from nbutils.checkpoint.plan import Plan, fused_layers
from nbutils.checkpoint.quality import Reference, run_sample
from nbutils.checkpoint.quality_report import QualityReport
from nbutils.checkpoint.source import StoredModel
from nbutils.checkpoint.streamed import load_streamed, original_weights
from nbutils.errors import InputError
from nbutils.models.pytorch_inputs import Sample
from nbutils.store.exporting import ProgressBar

_BLOCK = re.compile(r"(.*?)\.(\d+)\.(.*)")
_MARGIN = 0.95  # each miss costs another round of writing and checking
_LEFT_AT_8_BITS = 1 / 200  # of the harm at 4 bits: the squared ratio of the steps


def _harm(report: QualityReport) -> float:
    """KL divergences add up over layers, and so do squared errors."""
    return sum(min(x, 1e3) ** (1 if name == "kl_divergence" else 2) for name, x in report.figures.items())


def _harm_by_layer(
    reference: Reference, sample: Sample, plan: Plan, saved: StoredModel, part: str
) -> dict[str, float]:
    """Runs the model with one kind of layer, or one block, quantized. A layer's harm is about the product.

    That takes a run for each kind and each block, not for each layer.
    """
    original, model = reference.model, load_streamed(saved, reference.model.device)
    weights, expected = original_weights(original.get_submodule(part)), run_sample(original, sample)
    quantized = {id(weight): model.get_parameter(name) for name, weight in original.named_parameters()}

    def measure(keys: Collection[str]) -> float:
        originals = {key: weights[key].stored for key in keys if key in weights}
        for key in originals:
            weights[key].stored = quantized[id(weights[key])].stored
        actual = run_sample(reference.model, sample)
        for key, original in originals.items():
            weights[key].stored = original
        return _harm(reference.report([reference.compare(actual, expected)])) + 1e-30

    places = {key: hit.groups() if (hit := _BLOCK.match(key)) else (key, "", "") for key in plan.schemes}
    groups: dict[tuple[str, str | None, str | None], list[str]] = defaultdict(list)
    for key, (stack, block, kind) in places.items():
        groups[stack, None, kind].append(key)
        groups[stack, block, None].append(key)
    harm = {group: measure(keys) for group, keys in ProgressBar(groups.items(), desc="Ranking layers")}
    totals: dict[str, float] = defaultdict(float)
    for (stack, _, kind), value in harm.items():
        totals[stack] += value if kind is None else 0
    return {
        key: harm[s, None, kind] * harm[s, block, None] / totals[s]
        for key, (s, block, kind) in places.items()
    }


def raise_bits(
    reference: Reference, plan: Plan, saved: StoredModel, write: Callable[[Plan], StoredModel], part: str
) -> tuple[QualityReport, StoredModel]:
    """Checks `saved`, and has it written again until it passes. Returns the last check, and what passed.

    In a pipeline, `plan` is for the `part` of that name.
    """
    report, comparisons = reference.check(saved)
    if report.status != "bad":
        return report, saved
    harms = [_harm(reference.report([one])) for one in comparisons]
    harm = _harm_by_layer(reference, reference.samples[harms.index(max(harms))], plan, saved, part)
    sizes, fewest = {tensor.name: tensor.nbytes for tensor in plan.source.tensors}, 1
    while report.status == "bad":
        ratios = {name: report.tolerance / x for name, x in report.figures.items() if x > report.tolerance}
        share = min((x if name == "kl_divergence" else x**2 for name, x in ratios.items()), default=0)
        to_remove, chosen = sum(harm[key] for key in plan.schemes) * (1 - _MARGIN * share), list[str]()
        bits = {key: sizes[key] * scheme.bits for key, scheme in plan.schemes.items()}
        ranked = [
            (sum(harm[k] for k in keys) / sum(bits[k] for k in keys), keys) for keys in fused_layers(bits)
        ]
        for _, keys in sorted(ranked, reverse=True):
            for key in keys if to_remove > 0 or len(chosen) < fewest else ():
                chosen.append(key)
                to_remove -= harm[key]
                harm[key] *= _LEFT_AT_8_BITS
        plan, fewest = plan.with_more_bits(chosen), 2 * fewest  # so that poor estimates cost few rounds
        if not plan.schemes:
            raise InputError(
                f"no layer of {plan.source.folder.name} can be quantized within the quality limit, so "
                f"nothing was written; raise the tolerance. {report.verdict()}"
            )
        report, _ = reference.check(saved := write(plan))
    return report, saved
