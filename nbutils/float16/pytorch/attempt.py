"""Rescales a module's weights and checks the result."""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean

import torch
from nbutils.float16.limits import SAME_FUNCTION
from nbutils.float16.options import Options
from nbutils.float16.pytorch.arithmetic import copy_of, half_except
from nbutils.float16.pytorch.check import check_model, run_in_float32
from nbutils.float16.pytorch.exponents import Exponents
from nbutils.float16.pytorch.runner import Runner, SampleError
from nbutils.float16.pytorch.solver import solve, value_of
from nbutils.float16.pytorch.weights import Scaling, Weights, fixed_around
from nbutils.float16.report import Verdict
from nbutils.models.compare import compare_outputs, relative_error
from nbutils.models.pytorch_inputs import Sample
from nbutils.report import TOLERANCE, listed, percent

_TIGHTER = 7  # powers of two, by which an epsilon must be smaller on a second try
_MOST_ROUNDING = 0.3  # of a whole output. Past it, being as good as bfloat16 is no use


@dataclass(frozen=True)
class Attempt:
    """`errors` has one for each sample, which is infinite if scaling would change it in float32."""

    model: torch.nn.Module
    kept: Collection[str]
    before: Verdict
    after: Verdict
    peak: float
    errors: list[float]
    scaling: Scaling = field(default_factory=Scaling)
    change: float = 0.0
    notes: tuple[str, ...] = ()


class Repairer:
    """The solver does not see the last `held_back` samples."""

    def __init__(
        self, model: torch.nn.Module, samples: Sequence[Sample], options: Options, held_back: int
    ) -> None:
        self.model, self.samples, self.options, self.held_back = model, samples, options, held_back
        self.weights, float32_copy = Weights(model), copy_of(model, torch.float32)
        self.found = Exponents(
            self.weights.within(float32_copy), self.weights.epsilons, len(samples) - held_back
        )
        self.baseline = run_in_float32(float32_copy, samples, self.found)
        self.unreached = self.weights.unreached(self.found, self.baseline.ran, options.unused)
        self.visible = self.weights.user_visible_modules()
        self._is_tightened = False

    def _what_differs(self, solution: list[int]) -> tuple[str, ...]:
        modules: dict[str, list[str]] = {}
        for name, kind in self.visible.items():
            if any(value_of(exponent, solution) for exponent in self.found.passed[name]):
                modules.setdefault(kind, []).append(name)
        return tuple(
            f"Its {kind} are now scaled by powers of two, in {listed(names, 2)}."
            for kind, names in modules.items()
        )

    def attempt(self, kept: Collection[str], unreached: dict[str, int]) -> Attempt:
        options = replace(self.options, keep_float32=kept)
        before, finder = check_model(self.model, self.samples, self.baseline, options)
        solution = solve(
            self.found,
            fixed_around(unreached, self.found, self.baseline.ran),
            finder.in_float32,
            visible={exponent for name in self.visible for exponent in self.found.passed[name] if exponent},
            in_config={((variable, 1.0),) for variable in self.weights.epsilons},
            lift=any(cause.kind == "underflow" for cause in before.causes),
        )
        unchanged = Attempt(self.model, kept, before, before, finder.peak[0], finder.sample_errors)
        if not any(solution):
            return unchanged
        model, scaling = self.weights.scaled(self.found, solution)
        baseline = run_in_float32(copy_of(model, torch.float32, share=True), self.samples)
        pairs = zip(baseline.outputs, self.baseline.outputs, strict=True)
        changes = [max(compare_outputs([ours], [theirs]).values()) for ours, theirs in pairs]
        if max(changes) > SAME_FUNCTION:
            if self._is_tightened:
                errors = [math.inf if change > SAME_FUNCTION else 0 for change in changes]
                return unchanged if before.is_within else replace(unchanged, errors=errors)
            # The effects of the epsilons add up, over many layers.
            self.found.epsilons = {
                e: (most - _TIGHTER, name) for e, (most, name) in self.found.epsilons.items()
            }
            self._is_tightened = True
            return self.attempt(kept, unreached)
        # Its own tensors show where it goes wrong, but the original's outputs say whether it does.
        after, left = check_model(
            model, self.samples, replace(baseline, outputs=self.baseline.outputs), options
        )
        if before.is_within and not after.is_within:
            return unchanged
        repair = Attempt(model, kept, before, after, left.peak[0], left.sample_errors, scaling, max(changes))
        return replace(repair, notes=self._what_differs(solution))

    def _error_of_whole_outputs(self, model: torch.nn.Module, dtype: torch.dtype) -> float:
        """The mean over the samples. At its worst position, a sensitive model fails in any 16 bits."""
        with suppress(SampleError):
            runs = zip(Runner(model, dtype).all_outputs(self.samples), self.baseline.outputs, strict=True)
            errors = [[relative_error(a[k], b[k]) for k in b if b[k].dtype.kind == "f"] for a, b in runs]
            return fmean(max(of_sample, default=math.inf) for of_sample in errors)
        return math.inf

    @cached_property
    def _bfloat16_error(self) -> float:
        return self._error_of_whole_outputs(copy_of(self.model, torch.bfloat16), torch.bfloat16)

    def acceptable_rounding(self, failed: Attempt) -> str | None:
        """A note for the summary, if only rounding is left and it is no worse than bfloat16's."""
        before, after = ({c.kind for c in one.causes} - {"rounding"} for one in (failed.before, failed.after))
        is_strict = self.options.tolerance < TOLERANCE or self.options.metric
        if after or not before or failed.after.relative_error == math.inf or is_strict:
            return None
        ours = self._error_of_whole_outputs(half_except(failed.model, failed.kept), torch.float16)
        in_bfloat16 = self._bfloat16_error
        if ours > min(in_bfloat16, _MOST_ROUNDING) or in_bfloat16 == math.inf:
            return None
        return (
            f"That is past the tolerance of {percent(self.options.tolerance)}, but nothing overflows any "
            f"more. What is left is rounding: whole outputs are {percent(ours)} off on average, and the "
            f"original's are {percent(in_bfloat16)} off in bfloat16."
        )

    def is_usable(self, repair: Attempt) -> bool:
        return repair.after.is_within or bool(self.acceptable_rounding(repair))
