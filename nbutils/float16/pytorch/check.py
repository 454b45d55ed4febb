"""The verdict of `.half()`: one run in float32, and one in float16."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from nbutils.float16.limits import FLOAT16_MAX, SAFE_PEAK
from nbutils.float16.pytorch.arithmetic import half_except
from nbutils.float16.pytorch.causes import Blame, Reference, error_of
from nbutils.float16.pytorch.runner import Observer, Run, SampleError
from nbutils.float16.report import ONLY_EMPTY, Cause, Verdict
from nbutils.models.pytorch_inputs import Sample

Outputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class Truth:
    """What the model does in float32."""

    outputs: list[Outputs]
    reference: Reference
    ran: set[str]


def find_truth(throwaway: torch.nn.Module, samples: Sequence[Sample], *observers: Observer) -> Truth:
    """`throwaway` is a copy in float32."""
    reference = Reference()
    run = Run(throwaway, torch.float32, reference, *observers)
    outputs = run.all_outputs(samples)
    if not any(array.size for arrays in outputs for array in arrays.values()):
        raise ValueError(ONLY_EMPTY)
    for number, arrays in enumerate(outputs):
        if broken := [name for name, array in arrays.items() if not math.isfinite(error_of(array, array))]:
            raise ValueError(f"{broken[0]} of sample {number} is not finite even in float32")
    return Truth(outputs, reference, run.ran)


def errors_of(ours: Outputs, theirs: Outputs) -> dict[str, float]:
    return {name: error_of(ours[name], array) if name in ours else math.inf for name, array in theirs.items()}


def _causes_of(failure: SampleError, blame: Blame) -> set[Cause]:
    """For a model that raises after `.half()`."""
    words = str(failure.__cause__)
    if "without overflow" in words:
        name = f"{failure.module or ''}/constant"
        blame.trace[name] = math.inf
        return {
            Cause("overflow", name, failure.module or "", "constant", "a number in its code is past 65,504")
        }
    if blame.latest and not re.search("type|Half", words):
        return blame.latest
    raise SampleError(
        f"{failure}. It runs in float32, so a float32 tensor may meet a float16 one: "
        "cast it with .to(model.dtype), in the sample's function or in the model"
    ) from failure.__cause__


def judge(
    model: torch.nn.Module, samples: Sequence[Sample], truth: Truth, tolerance: float, kept: Collection[str]
) -> tuple[Verdict, Blame]:
    blame = Blame(truth.reference, tolerance)
    run = Run(half_except(model, kept), torch.float16, blame)
    errors: dict[str, float] = {}
    found: set[Cause] = set()
    notes = []
    for number, (sample, expected) in enumerate(zip(samples, truth.outputs, strict=True)):
        try:
            now, causes = errors_of(run.outputs(number, sample), expected), blame.latest
        except SampleError as failure:
            now, causes = errors_of({}, expected), _causes_of(failure, blame)
            notes.append(f"It raises: {str(failure).rstrip('.')}.")
        errors |= {name: max(error, errors.get(name, 0.0)) for name, error in now.items()}
        if not max(now.values()) <= min(tolerance, 1e300):
            found |= causes or ({blame.steepest[1]} if blame.steepest else set())
    order = {name: index for index, name in enumerate(blame.trace)}
    distinct: dict[tuple[str, str, str], Cause] = {}
    for cause in sorted(found, key=lambda cause: (order[cause.name], cause.detail)):
        distinct.setdefault((cause.kind, cause.module, cause.operation), cause)
    peak, module = blame.fullest
    if not found and peak > SAFE_PEAK:
        notes.append(
            f"A tensor reaches {peak:,.0f} in {module}. float16 holds {FLOAT16_MAX / peak:.2g} times that, "
            "so check your largest inputs too."
        )
    unseen = sorted(blame.unseen | {f"the {name} among its outputs" for name in run.closed})
    return Verdict(errors, tolerance, list(distinct.values()), unseen, blame.trace, notes), blame
