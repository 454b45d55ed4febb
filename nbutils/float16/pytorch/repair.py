"""Rescales a module's weights and checks the result. If that fails, it finds modules to keep in float32."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from nbutils.errors import RepairError
from nbutils.float16.limits import SAME_FUNCTION
from nbutils.float16.pytorch.arithmetic import copy_of, is_inside
from nbutils.float16.pytorch.check import check_model, run_in_float32
from nbutils.float16.pytorch.exponents import Exponents
from nbutils.float16.pytorch.runner import SampleError
from nbutils.float16.pytorch.solver import limiting_epsilon, solve
from nbutils.float16.pytorch.weights import Weights, fixed_around, nearest_that_ran
from nbutils.float16.report import Verdict
from nbutils.models.compare import compare_outputs
from nbutils.models.pytorch_inputs import Sample
from nbutils.report import listed, percent

_TRIES = 6


@dataclass(frozen=True)
class Attempt:
    """`exponents` holds the changed weights by name: each was divided by 2 to that power."""

    model: torch.nn.Module
    before: Verdict
    after: Verdict
    exponents: dict[str, int]
    peak: float
    change: float = 0.0  # in float32

    @property
    def works(self) -> bool:
        return self.after.ok and self.change <= SAME_FUNCTION


def _lines_that_keep(names: list[str], repair: Attempt) -> str:
    error = (repair.before if repair.before.ok else repair.after).relative_error
    lines = [
        f"Keep {listed(names)} in float32, which leaves it {percent(error)} off:",
        f"kept = {names}",
        *(
            ["model = nbutils.repair_float16(model, inputs, keep_float32=kept)"]
            if not repair.before.ok
            else []
        ),
        "model = nbutils.half_except(model, kept)",
    ]
    return "\n    ".join(lines)


class Repairer:
    def __init__(
        self, model: torch.nn.Module, samples: Sequence[Sample], tolerance: float, unused: Collection[str]
    ) -> None:
        self.model, self.samples, self.tolerance = model, samples, tolerance
        self.weights, float32_copy = Weights(model), copy_of(model, torch.float32)
        self.found = Exponents(self.weights.within(float32_copy))
        self.baseline = run_in_float32(float32_copy, samples, self.found)
        self.unreached = self.weights.unreached(self.found, self.baseline.ran, unused)

    def attempt(self, kept: Collection[str], unreached: dict[str, int]) -> Attempt:
        before, finder = check_model(self.model, self.samples, self.baseline, self.tolerance, kept)
        fixed = fixed_around(unreached, self.found, self.baseline.ran)
        lift = any(cause.kind == "underflow" for cause in before.causes)
        exponents = solve(self.found, len(self.weights.names), fixed, finder.in_float32, lift=lift)
        if any(exponents):
            model = self.weights.scaled(exponents)
            baseline = run_in_float32(copy_of(model, torch.float32, share=True), self.samples)
            change = max(compare_outputs(baseline.outputs, self.baseline.outputs).values())
            # Its own tensors show where it goes wrong, but only the original's outputs say whether it does.
            baseline.outputs[:] = self.baseline.outputs
            after, left = check_model(model, self.samples, baseline, self.tolerance, kept)
            changed = {names[0]: e for names, e in zip(self.weights.names, exponents, strict=True) if e}
            repair = Attempt(model, before, after, changed, left.peak[0], change)
            if repair.works or (not before.ok and change <= SAME_FUNCTION):
                return repair
        return Attempt(copy_of(self.model), before, before, {}, finder.peak[0])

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
        for _ in range(_TRIES):
            if "" in (kept := self._widened(kept, verdict)):
                break
            try:
                repair = self.attempt(kept, self.unreached)
            except SampleError:  # other modules use its weights directly
                verdict = None
                continue
            if repair.works:
                return _lines_that_keep(sorted(kept), repair)
            verdict = repair.after
        is_own = any(not cause.module for cause in failed.after.causes)
        hint = ", or move that line into a module of its own and try again" if is_own else ""
        return f"Keeping single modules in float32 did not help. Use model.float() for all of it{hint}."

    def _why(self, failed: Attempt) -> str:
        error = failed.after.relative_error
        stays = f"It stays {percent(error)}{' off' if math.isfinite(error) else ''}"
        if not failed.after.causes:
            return f"{stays}."
        cause, own = failed.after.causes[0], "the model's own forward"
        stays += f", from {cause.kind} at {cause.operation} in {cause.module or own}: {cause.detail}."
        if cause.kind == "overflow":
            fixed = fixed_around(self.unreached, self.found, self.baseline.ran)
            norm = limiting_epsilon(self.found, len(self.weights.names), fixed, cause.name)
            if norm is not None:
                return f"{stays} Scaled down, it would be changed by the epsilon in {norm or own}."
        if cause.kind == "rounding" and failed.exponents and error < min(failed.before.relative_error, 0.5):
            enough = math.ceil(error * 120) / 100
            return f"{stays} Rescaling does help: to accept what is left, give a tolerance of {enough}."
        return stays

    def repair(self, kept: Collection[str]) -> Attempt:
        if (repair := self.attempt(kept, self.unreached)).works:
            return repair
        if self.unreached and self.attempt(kept, {}).works:
            raise RepairError(
                f"the repair changes values that may flow into weights which no sample reaches: "
                f"{listed(self.unreached)}. Add a sample that runs them, or if you never do, "
                "name them or their modules in unused=[...]"
            )
        advice = self._advice(repair, set(kept))
        raise RepairError(f"weights alone cannot repair this model. {self._why(repair)}\n{advice}")
