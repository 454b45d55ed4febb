"""Runs float32 and the emulation side by side, and follows each error back to where it starts."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import openvino as ov
from nbutils.float16.openvino.causes import Suspect
from nbutils.float16.openvino.emulation import MOVING, Emulator, Held
from nbutils.float16.openvino.fused_ops import PRODUCTS
from nbutils.float16.openvino.plugin import NORMS
from nbutils.float16.openvino.rounding import peak_of
from nbutils.float16.openvino.tensor_roles import leading_to_softmax
from nbutils.float16.report import ONLY_EMPTY, Cause, Verdict
from nbutils.openvino.interpreter import WITH_BODY, Step
from nbutils.openvino.models import Sample, port_name, require_finite
from nbutils.report import relative_error

_OPAQUE = {
    *(*WITH_BODY, "LSTMSequence", "GRUSequence", "RNNSequence", "LSTMCell", "GRUCell", "RNNCell", "Einsum"),
    *("DFT", "IDFT", "RDFT", "IRDFT", "STFT", "ISTFT", "GridSample", "LRN", "Inverse", "FakeQuantize"),
    *("DeformableConvolution", "GroupConvolutionBackpropData", "GatedDeltaNet", "GroupQueryAttention"),
}
_REORDERING = ("Reshape", "Transpose", "Squeeze", "Unsqueeze")
# These add no error of their own unless they overflow, so no second fault is looked for in them.
_STEADY = MOVING | {*PRODUCTS, "Add", "Multiply", "Relu", "Swish", "Gelu", "ScaledDotProductAttention"}
_SPREADING_NAN = (_STEADY - {"Concat", "Select", "Pad"}) | {*NORMS, "Divide", "Power", "Sqrt", "ReduceMean"}
_NOISE = 2e-3  # what a few roundings give; growth below it means nothing
_JUMP = 4

_Growth = tuple[float, Cause | None]


@dataclass(frozen=True)
class _Twin:
    """`causes` explain an error past the tolerance. `steepest` is its largest growth, with the step."""

    truth: np.ndarray
    held: Held
    error: float = 0.0
    causes: frozenset[Cause] = frozenset()
    steepest: _Growth = (0.0, None)

    @property
    def is_ruined(self) -> bool:
        """All NaN, as far as a spread of its values shows. Nothing after it need be computed."""
        values = self.held.values
        return self.error == math.inf and bool(np.isnan(values.flat[:: values.size // 4093 + 1]).all())


class _Judge:
    def __init__(self, model: ov.Model, tolerance: float) -> None:
        self.emulator, self.tolerance = Emulator(model), tolerance
        self.before_softmax = leading_to_softmax(self.emulator.model.get_ordered_ops())
        self.trace: dict[str, float] = {}
        self.resized: Cause | None = None
        self.flipped: Cause | None = None  # the first whole number or truth value to come out differently
        self.fullest = 0.0  # the largest share of the range that a tensor takes

    def hold(self, step: Step, values: np.ndarray) -> _Twin:
        return _Twin(values, self.emulator.hold(step, values))

    def apply(self, step: Step, inputs: list[_Twin]) -> list[_Twin]:
        emulator, held, given = self.emulator, [twin.held for twin in inputs], [twin.truth for twin in inputs]
        is_exact = all(twin.truth is twin.held.values for twin in inputs)
        if is_exact and emulator.unpacks(step, held):
            return [_Twin(result.values, result) for result in emulator.apply(step, held)]
        truths = emulator.stepper.compute(step, given)
        has_floats = any(array.dtype.kind == "f" for array in given + truths)
        if is_exact and (not has_floats or step.kind == "RandomUniform"):
            return [_Twin(truth, Held(truth)) for truth in truths]
        results = None
        if not (step.kind in _SPREADING_NAN and any(twin.is_ruined for twin in inputs)):
            with suppress(ValueError):  # float16 has changed a shape or an index
                results = emulator.apply(step, held)
        results = results or [Held(np.broadcast_to(np.float32(np.nan), truth.shape)) for truth in truths]

        suspect = Suspect(emulator, self.before_softmax, step, given, truths)
        if step.kind in _REORDERING and held[0].rounded == results[0].rounded:
            error = max(twin.error for twin in inputs)
        else:
            error = suspect.error([result.values for result in results])
        if error == 0 and truths[0].dtype.kind != "f":
            return [_Twin(truth, Held(truth)) for truth in truths]
        if truths[0].dtype.kind != "f" and not self.flipped and not any(twin.causes for twin in inputs):
            self.flipped = replace(
                suspect.cause("rounding"), detail="a value at a threshold falls on its other side"
            )
        self.trace[step.name] = max(self.trace.get(step.name, 0.0), error)
        if step.kind in (*PRODUCTS, "Add") and (half := results[0].rounded) and error <= self.tolerance:
            peak = truths[0].max(initial=0) if step.outputs[0] in self.before_softmax else peak_of(truths[0])
            self.fullest = max(self.fullest, peak / half.largest)
        if results[0].values.shape == truths[0].shape:
            explanation = self.explain(suspect, inputs, error)
        else:
            causes = frozenset().union(*(twin.causes for twin in inputs))
            self.resized = self.resized or suspect.resized(results[0].values.shape)  # the others follow it
            explanation = causes or frozenset([self.resized]), (0.0, None)
        return [_Twin(*pair, error, *explanation) for pair in zip(truths, results, strict=True)]

    def explain(
        self, suspect: Suspect, inputs: list[_Twin], error: float
    ) -> tuple[frozenset[Cause], _Growth]:
        worst, is_wrong = max(inputs, key=lambda twin: twin.error), error > self.tolerance
        inherited = frozenset().union(*(twin.causes for twin in inputs))
        if is_wrong and inherited:
            later = None
            has_its_shapes = all(twin.held.values.shape == twin.truth.shape for twin in inputs)
            if has_its_shapes and (suspect.step.kind not in _STEADY or suspect.is_too_large()):
                held = [None if twin.error > self.tolerance else twin.held for twin in inputs]
                later = suspect.later_cause(held, self.tolerance)
            return inherited | ({later} if later else set()), worst.steepest
        floor, steepest = min(_NOISE, self.tolerance / 2) or 1e-9, worst.steepest
        growth = error / max(worst.error, floor)
        if growth > _JUMP:
            steepest = growth, suspect.first_cause([twin.held for twin in inputs], error)
        elif growth > max(steepest[0], 1) and not inherited:
            steepest = growth, suspect.cause("rounding")
        return frozenset([steepest[1]] if is_wrong and steepest[1] else []), steepest


def judge(model: ov.Model, samples: list[Sample], tolerance: float, keep_state: bool = False) -> Verdict:
    work = _Judge(model, tolerance)
    steps = work.emulator.stepper.steps
    errors: dict[str, float] = {}
    found: dict[tuple[str, str], Cause] = {}
    compared = 0
    for results in work.emulator.stepper.run(samples, work.apply, work.hold, {} if keep_state else None):
        compared += sum(twin.truth.size for twin in results)
        require_finite(model, [twin.truth for twin in results])
        for port, twin in zip(model.outputs, results, strict=True):
            error = relative_error(twin.held.values, twin.truth)
            errors[port_name(port)] = max(errors.get(port_name(port), 0.0), error)
            if error > tolerance:
                blamed = twin.causes or filter(None, twin.steepest[1:])
                found = {(cause.name, cause.kind): cause for cause in blamed} | found
    if not compared:
        raise ValueError(ONLY_EMPTY)
    # A few wrong indices hardly show in a tensor's error, until a later step magnifies them.
    if work.flipped and any(kind == "rounding" for _, kind in found):
        found[work.flipped.name, "rounding"] = work.flipped
    order = {name: index for index, name in enumerate(steps)}
    opaque = Counter(step.kind for step in steps.values() if step.kind in _OPAQUE)
    unseen = [f"the insides of {count} {operation}" for operation, count in opaque.items()]
    factor = work.emulator.plan.factor
    notes = [f"The scale factor of {factor:g} that the model stores is applied."] * (factor != 1)
    if work.fullest > 1 / 2 and not found:
        notes.append(f"A tensor fills {work.fullest:.0%} of float16's range, so other inputs may overflow.")
    weights = (step.node.get_element_type() for step in steps.values() if step.kind == "Constant")
    if any(weight.bitwidth <= 8 and weight != ov.Type.boolean for weight in weights):
        unseen.append("the int8 activations that some GPUs use with compressed weights")
    causes = sorted(found.values(), key=lambda cause: order[cause.name])
    return Verdict(errors, tolerance, causes, unseen, work.trace, notes)
