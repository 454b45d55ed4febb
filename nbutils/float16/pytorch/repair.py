"""Rescales a module's weights and checks the result. If that fails, it finds modules to keep in float32."""

import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import fmean

import torch
from nbutils.errors import RepairError
from nbutils.float16.limits import SAME_FUNCTION
from nbutils.float16.options import Options
from nbutils.float16.pytorch.arithmetic import copy_of, half_except, is_inside
from nbutils.float16.pytorch.check import check_model, check_repeatability, run_in_float32, sdpa_advice
from nbutils.float16.pytorch.exponents import Exponents
from nbutils.float16.pytorch.runner import Runner, SampleError
from nbutils.float16.pytorch.solver import limiting_epsilon, solve, value_of
from nbutils.float16.pytorch.weights import Scaling, Weights, fixed_around, nearest_that_ran
from nbutils.float16.report import Verdict
from nbutils.models.compare import compare_outputs, relative_error
from nbutils.models.pytorch_inputs import Sample
from nbutils.report import TOLERANCE, listed, percent

_TRIES = 6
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


def _keep_float32_advice(names: list[str], repair: Attempt) -> str:
    needs_scaling = not repair.before.is_within
    error = (repair.after if needs_scaling else repair.before).relative_error
    left = "" if repair.after.is_within else " at worst, by rounding that is less than bfloat16's"
    lines = [
        f"Keep {listed(names)} in float32, which leaves the model {percent(error)} off{left}:",
        f"kept = {names}",
        *(["model = nbutils.repair_float16(model, inputs, keep_float32=kept)"] if needs_scaling else []),
        "model = nbutils.half_except(model, kept)",
    ]
    return "\n    ".join(lines)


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
            self.found.epsilons = {e: (most - 7, name) for e, (most, name) in self.found.epsilons.items()}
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

    def _widened(self, kept: set[str], verdict: Verdict | None) -> set[str]:
        """Adds the modules at fault, in every layer, or else the parents of those that are kept.

        The model itself is the empty name.
        """
        wider = set(kept)
        for module in {cause.module for cause in verdict.causes} if verdict and verdict.causes else kept:
            inside = {name for name in kept if is_inside(module, [name])}
            for name in {nearest_that_ran(name, self.baseline.ran) or "" for name in inside} or {module}:
                pattern = re.sub(r"(?<=\.)\d+\b|^\d+(?=\\\.)", r"\\d+", re.escape(name))
                wider |= {name, *(other for other in self.baseline.ran if re.fullmatch(pattern, other))}
        return {name for name in wider if not is_inside(name, wider - {name})} or {""}

    def _advice(self, failed: Attempt, kept: set[str]) -> str:
        """Suggests only a set of float32 modules that it has tested."""
        verdict: Verdict | None = failed.after
        given, at_fault = set(kept), set()
        is_rounding = all(cause.kind == "rounding" for cause in failed.after.causes)

        def is_enough(repair: Attempt) -> bool:
            return repair.after.is_within if is_rounding else self._is_usable(repair)

        for _ in range(_TRIES):
            at_fault |= {cause.module for cause in verdict.causes} if verdict else set()
            if "" in (kept := self._widened(kept, verdict)):
                break
            try:
                repair = self.attempt(kept, self.unreached)
            except SampleError:  # other modules use its weights directly
                verdict = None
                continue
            if is_enough(repair):
                # The same modules in the other layers may not need it.
                few = {name for name in kept if name in given or any(is_inside(m, [name]) for m in at_fault)}
                if few != kept and is_enough(narrow := self.attempt(few, self.unreached)):
                    kept, repair = few, narrow
                return _keep_float32_advice(sorted(kept), repair)
            verdict = repair.after
        is_own = any(not cause.module for cause in failed.after.causes)
        hint = ", or move that line into a module of its own and try again" if is_own else ""
        return f"Keeping single modules in float32 did not help. Use model.float() for all of it{hint}."

    def _why(self, failed: Attempt) -> str:
        error = failed.after.relative_error
        stays = f"What is left: {failed.after.result}"
        if not failed.after.causes:
            return f"{stays}."
        cause, own = failed.after.causes[0], "the model's own forward"
        stays += f", from {cause.kind} at {cause.operation} in {cause.module or own}: {cause.detail}."
        if cause.kind == "overflow":
            fixed = fixed_around(self.unreached, self.found, self.baseline.ran)
            norm = limiting_epsilon(self.found, fixed, cause.name)
            if norm is not None:
                return f"{stays} Scaled down, it would be changed by the epsilon in {norm or own}."
        if (
            cause.kind == "rounding"
            and failed.scaling.exponents
            and error < min(failed.before.relative_error, 0.5)
        ):
            enough = math.ceil(error * 120) / 100
            return f"{stays} Rescaling does help: to accept what is left, give a tolerance of {enough}."
        return stays

    def _error_of_whole_outputs(self, model: torch.nn.Module, dtype: torch.dtype) -> float:
        """The mean over the samples. At its worst position, a sensitive model fails in any 16 bits."""
        with suppress(SampleError):
            runs = zip(Runner(model, dtype).all_outputs(self.samples), self.baseline.outputs, strict=True)
            errors = [[relative_error(a[k], b[k]) for k in b if b[k].dtype.kind == "f"] for a, b in runs]
            return fmean(max(of_sample, default=math.inf) for of_sample in errors)
        return math.inf

    def _rounding_left(self, failed: Attempt) -> str | None:
        """Describes it, if it is all that is left and no worse than bfloat16's, unless the user is strict."""
        before, after = ({c.kind for c in one.causes} - {"rounding"} for one in (failed.before, failed.after))
        is_strict = self.options.tolerance < TOLERANCE or self.options.metric
        if after or not before or failed.after.relative_error == math.inf or is_strict:
            return None
        if (
            ours := self._error_of_whole_outputs(half_except(failed.model, failed.kept), torch.float16)
        ) > _MOST_ROUNDING:
            return None
        in_bfloat16 = self._error_of_whole_outputs(copy_of(self.model, torch.bfloat16), torch.bfloat16)
        if not ours <= in_bfloat16 < math.inf:
            return None
        return (
            f"That is past the tolerance of {percent(self.options.tolerance)}, but nothing overflows any "
            f"more. What is left is rounding: whole outputs are {percent(ours)} off on average, and the "
            f"original's are {percent(in_bfloat16)} off in bfloat16."
        )

    def _is_usable(self, repair: Attempt) -> bool:
        return repair.after.is_within or bool(self._rounding_left(repair))

    def finished(self, repair: Attempt) -> Attempt:
        """The repair with its final verdict, or `RepairError` with what to do instead."""
        kept, others = self.options.keep_float32, (self.samples, self.baseline, self.options)
        after = check_repeatability(repair.after, repair.model, *others)
        if after.is_within:
            least, most = min(repair.errors), max(repair.errors)
            if self.held_back and repair.scaling.exponents and most + (most - least) > self.options.tolerance:
                spread = f"{percent(least)} to {percent(most)}"
                after.doubts.append(f"Its inputs are {spread} off, so another may be past the tolerance.")
            model = copy_of(self.model) if repair.model is self.model else repair.model
            return replace(repair, model=model, after=after)
        if note := self._rounding_left(repair):
            return replace(repair, notes=(note, *repair.notes))
        if after.may_be_right and not after.causes:
            raise RepairError(f"no repair can be verified. {after.doubts[-1]}")
        if self.unreached and self._is_usable(self.attempt(kept, {})):
            raise RepairError(
                f"the repair changes values that may flow into weights which no sample reaches: "
                f"{listed(self.unreached)}. Add a sample that runs them, or if you never do, "
                "name them or their modules in unused=[...]"
            )
        [advice] = sdpa_advice(self.model, *others) or [self._advice(repair, set(kept))]
        raise RepairError(f"weights alone cannot repair this model. {self._why(repair)}\n{advice}")


def repair_model(
    model: torch.nn.Module, samples: Sequence[Sample], options: Options, held_back: int
) -> tuple[Attempt, Repairer]:
    """If only the held-back samples fail, the solver gets one of them and tries again."""
    repairer = Repairer(model, samples, options, held_back)
    repair = repairer.attempt(options.keep_float32, repairer.unreached)
    is_only_rounding = repair.scaling.exponents and all(c.kind == "rounding" for c in repair.after.causes)
    failed = [number for number, error in enumerate(repair.errors) if error > options.tolerance]
    if min(failed, default=-1) >= len(samples) - held_back and not is_only_rounding:
        return repair_model(model, samples, options, held_back - 1)
    return repairer.finished(repair), repairer
