"""The verdict of `.half()`: one run in float32, and one in float16."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from nbutils.errors import InputError
from nbutils.float16.limits import FLOAT16_MAX, SAFE_PEAK
from nbutils.float16.pytorch.arithmetic import half_except
from nbutils.float16.pytorch.causes import CauseFinder, Reference, error_of
from nbutils.float16.pytorch.runner import Observer, Runner, SampleError
from nbutils.float16.report import ONLY_EMPTY, Cause, Verdict
from nbutils.models.pytorch_inputs import Sample

Outputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class Float32Run:
    """What the model does in float32."""

    outputs: list[Outputs]
    reference: Reference
    ran: set[str]


def run_in_float32(
    float32_copy: torch.nn.Module, samples: Sequence[Sample], *observers: Observer
) -> Float32Run:
    """`float32_copy` is a copy in float32."""
    reference = Reference()
    run = Runner(float32_copy, torch.float32, reference, *observers)
    outputs = run.all_outputs(samples)
    if not any(array.size for arrays in outputs for array in arrays.values()):
        raise InputError(ONLY_EMPTY)
    for number, arrays in enumerate(outputs):
        if broken := [name for name, array in arrays.items() if not math.isfinite(error_of(array, array))]:
            raise InputError(f"{broken[0]} of sample {number} is not finite even in float32")
    return Float32Run(outputs, reference, run.ran)


def errors_of(ours: Outputs, theirs: Outputs) -> dict[str, float]:
    return {name: error_of(ours[name], array) if name in ours else math.inf for name, array in theirs.items()}


def _causes_of(failure: SampleError, finder: CauseFinder) -> set[Cause]:
    """For a model that raises after `.half()`."""
    words = str(failure.__cause__)
    if "without overflow" in words:
        name = f"{failure.module or ''}/constant"
        finder.trace[name] = math.inf
        return {
            Cause("overflow", name, failure.module or "", "constant", "a number in its code is past 65,504")
        }
    if finder.latest and not re.search("type|Half", words):
        return finder.latest
    raise SampleError(
        f"{failure}. It runs in float32, so a float32 tensor may meet a float16 one: "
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
            now, causes = errors_of(run.outputs(number, sample), expected), finder.latest
        except SampleError as failure:
            now, causes = errors_of({}, expected), _causes_of(failure, finder)
            notes.append(f"It raises: {str(failure).rstrip('.')}.")
        errors |= {name: max(error, errors.get(name, 0.0)) for name, error in now.items()}
        if not max(now.values()) <= min(tolerance, 1e300):
            found |= causes or ({finder.steepest[1]} if finder.steepest else set())
    order = {name: index for index, name in enumerate(finder.trace)}
    distinct: dict[tuple[str, str, str], Cause] = {}
    for cause in sorted(found, key=lambda cause: (order[cause.name], cause.detail)):
        distinct.setdefault((cause.kind, cause.module, cause.operation), cause)
    peak, module = finder.peak
    if not found and peak > SAFE_PEAK:
        notes.append(
            f"A tensor reaches {peak:,.0f} in {module}. float16 holds {FLOAT16_MAX / peak:.2g} times that, "
            "so check your largest inputs too."
        )
    unseen = sorted(finder.unseen | {f"the {name} among its outputs" for name in run.opaque_outputs})
    return Verdict(errors, tolerance, list(distinct.values()), unseen, finder.trace, notes), finder
