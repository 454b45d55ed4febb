"""Checks a PyTorch model after `.half()`, by comparing a float16 run with a float32 run."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from nbutils.float16.pytorch.arithmetic import half_except
from nbutils.float16.pytorch.causes import CauseFinder, Reference
from nbutils.float16.pytorch.runner import Observer, Runner, SampleError
from nbutils.float16.report import Cause, Verdict, headroom_warning
from nbutils.models.compare import compare_outputs, require_finite, require_values
from nbutils.models.pytorch_inputs import Sample
from nbutils.report import is_within


@dataclass(frozen=True)
class Float32Run:
    """What the model does in float32."""

    outputs: list[dict[str, np.ndarray]]
    reference: Reference
    ran: set[str]


def run_in_float32(copy: torch.nn.Module, samples: Sequence[Sample], *observers: Observer) -> Float32Run:
    reference = Reference()
    run = Runner(copy, torch.float32, reference, *observers)
    outputs = run.all_outputs(samples)
    require_values(array.size for arrays in outputs for array in arrays.values())
    for arrays in outputs:
        require_finite(arrays)
    return Float32Run(outputs, reference, run.ran)


def _causes_of(failure: SampleError, finder: CauseFinder) -> set[Cause]:
    """For a model that raises after `.half()`."""
    words = str(failure.__cause__)
    if "without overflow" in words:
        name = f"{failure.module or ''}/constant"
        finder.trace[name] = math.inf
        return {
            Cause("overflow", name, failure.module or "", "constant", "its code has a number past 65,504")
        }
    if finder.latest and not re.search("type|Half", words):
        return finder.latest
    raise SampleError(
        f"{failure}. It runs in float32, so a float32 tensor may be used with a float16 one: "
        "cast it with .to(model.dtype), in the sample's function or in the model"
    ) from failure.__cause__


def check_model(
    model: torch.nn.Module,
    samples: Sequence[Sample],
    baseline: Float32Run,
    tolerance: float,
    kept: Collection[str],
) -> tuple[Verdict, CauseFinder]:
    finder = CauseFinder(baseline.reference, tolerance)
    run = Runner(half_except(model, kept), torch.float16, finder)
    errors: dict[str, float] = {}
    found: set[Cause] = set()
    notes = []
    for number, (sample, expected) in enumerate(zip(samples, baseline.outputs, strict=True)):
        try:
            now, causes = compare_outputs([run.outputs(number, sample)], [expected]), finder.latest
        except SampleError as failure:
            now, causes = compare_outputs([{}], [expected]), _causes_of(failure, finder)
            notes.append(f"It raises: {str(failure).rstrip('.')}.")
        errors |= {name: max(error, errors.get(name, 0.0)) for name, error in now.items()}
        if not is_within(max(now.values()), tolerance):
            found |= causes or ({finder.steepest[1]} if finder.steepest else set())
    order = {name: index for index, name in enumerate(finder.trace)}
    distinct: dict[tuple[str, str, str], Cause] = {}
    for cause in sorted(found, key=lambda cause: (order[cause.name], cause.detail)):
        distinct.setdefault((cause.kind, cause.module, cause.operation), cause)
    if not found:
        notes += headroom_warning(*finder.peak)
    unseen = sorted(finder.unseen | {f"the {name} among its outputs" for name in run.opaque_outputs})
    return Verdict(errors, tolerance, list(distinct.values()), unseen, finder.trace, notes), finder
