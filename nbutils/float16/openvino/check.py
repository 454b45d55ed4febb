"""Checks an OpenVINO model: runs float32 and the float16 emulation together, and traces each error."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import openvino as ov
from nbutils.float16.limits import FLOAT16_MAX
from nbutils.float16.openvino.causes import StepAnalysis
from nbutils.float16.openvino.emulation import MOVING, DeviceTensor, Emulator
from nbutils.float16.openvino.fused_ops import PRODUCTS
from nbutils.float16.openvino.overflow import module_of
from nbutils.float16.openvino.plugin import NORMS
from nbutils.float16.openvino.tensor_roles import leading_to_softmax
from nbutils.float16.options import Options
from nbutils.float16.report import Cause, Verdict, headroom_warning
from nbutils.float16.roundings import with_other_roundings
from nbutils.models.compare import (
    changed_shapes,
    compare_outputs,
    require_finite,
    require_values,
    without_padding,
)
from nbutils.openvino.graph import peak_of
from nbutils.openvino.interpreter import WITH_BODY, Step
from nbutils.openvino.models import Sample, named_outputs

_OPAQUE = {
    *(*WITH_BODY, "LSTMSequence", "GRUSequence", "RNNSequence", "LSTMCell", "GRUCell", "RNNCell", "Einsum"),
    *("DFT", "IDFT", "RDFT", "IRDFT", "STFT", "ISTFT", "GridSample", "LRN", "Inverse", "FakeQuantize"),
    *("DeformableConvolution", "GroupConvolutionBackpropData", "GatedDeltaNet", "GroupQueryAttention"),
}
_REORDERING = ("Reshape", "Transpose", "Squeeze", "Unsqueeze")
# These add no error of their own unless they overflow, so no second fault is looked for in them.
_WELL_CONDITIONED = MOVING | {
    *PRODUCTS,
    "Add",
    "Multiply",
    "Relu",
    "Swish",
    "Gelu",
    "ScaledDotProductAttention",
}
_PROPAGATING_NAN = (_WELL_CONDITIONED - {"Concat", "Select", "Pad"}) | {
    *NORMS,
    "Divide",
    "Power",
    "Sqrt",
    "ReduceMean",
}
_NOISE = 2e-3  # what a few roundings give; growth below it means nothing
_JUMP = 4

_Growth = tuple[float, Cause | None]


@dataclass(frozen=True)
class _TensorPair:
    """`causes` explain an error past the tolerance. `steepest` is its largest growth, with the step."""

    reference: np.ndarray
    emulated: DeviceTensor
    error: float = 0.0
    causes: frozenset[Cause] = frozenset()
    steepest: _Growth = (0.0, None)

    @property
    def is_all_nan(self) -> bool:
        """All NaN, judging by a subsample. Nothing after it need be computed."""
        values = self.emulated.values
        return self.error == math.inf and bool(np.isnan(values.flat[:: values.size // 4093 + 1]).all())


class _Checker:
    def __init__(self, emulator: Emulator, tolerance: float) -> None:
        self.emulator, self.tolerance = emulator, tolerance
        self.before_softmax = leading_to_softmax(self.emulator.model.get_ordered_ops())
        self.trace: dict[str, float] = {}
        self.resized: Cause | None = None
        self.flipped: Cause | None = None  # the first integer or boolean tensor that differs
        self.peak = (0.0, "")  # the largest stored value, and where it is

    def wrap(self, step: Step, values: np.ndarray) -> _TensorPair:
        return _TensorPair(values, self.emulator.wrap(step, values))

    def apply(self, step: Step, inputs: list[_TensorPair]) -> list[_TensorPair]:
        emulator, emulated, given = (
            self.emulator,
            [pair.emulated for pair in inputs],
            [pair.reference for pair in inputs],
        )
        is_exact = all(pair.reference is pair.emulated.values for pair in inputs)
        if is_exact and emulator.unpacks(step, emulated):
            return [_TensorPair(result.values, result) for result in emulator.apply(step, emulated)]
        references = emulator.interpreter.compute(step, given)
        has_floats = any(array.dtype.kind == "f" for array in given + references)
        if is_exact and (not has_floats or step.kind == "RandomUniform"):
            return [_TensorPair(reference, DeviceTensor(reference)) for reference in references]
        results = None
        if not (step.kind in _PROPAGATING_NAN and any(pair.is_all_nan for pair in inputs)):
            with suppress(ValueError):  # float16 has changed a shape or an index
                results = emulator.apply(step, emulated)
        results = results or [
            DeviceTensor(np.broadcast_to(np.float32(np.nan), reference.shape)) for reference in references
        ]

        analysis = StepAnalysis(emulator, self.before_softmax, step, given, references)
        if step.kind in _REORDERING and emulated[0].rounded == results[0].rounded:
            error = max(pair.error for pair in inputs)
        else:
            error = analysis.error([result.values for result in results])
        if error == 0 and references[0].dtype.kind != "f":
            return [_TensorPair(reference, DeviceTensor(reference)) for reference in references]
        if references[0].dtype.kind != "f" and not self.flipped and not any(pair.causes for pair in inputs):
            self.flipped = replace(analysis.cause("rounding"), detail="a value crosses a threshold")
        self.trace[step.name] = max(self.trace.get(step.name, 0.0), error)
        half = results[0].rounded if references[0].dtype.kind == "f" else None
        if step.kind in (*PRODUCTS, "Add") and half and error <= self.tolerance:
            peak = (
                references[0].max(initial=0)
                if step.outputs[0] in self.before_softmax
                else peak_of(references[0])
            )
            self.peak = max(self.peak, (peak * FLOAT16_MAX / half.largest, module_of(step.name) or step.name))
        if results[0].values.shape == references[0].shape:
            explanation = self.explain(analysis, inputs, error)
        else:
            causes = frozenset().union(*(pair.causes for pair in inputs))
            self.resized = self.resized or analysis.resized(results[0].values.shape)  # the others follow it
            explanation = causes or frozenset([self.resized]), (0.0, None)
        return [_TensorPair(*pair, error, *explanation) for pair in zip(references, results, strict=True)]

    def explain(
        self, analysis: StepAnalysis, inputs: list[_TensorPair], error: float
    ) -> tuple[frozenset[Cause], _Growth]:
        worst, is_wrong = max(inputs, key=lambda pair: pair.error), error > self.tolerance
        inherited = frozenset().union(*(pair.causes for pair in inputs))
        if is_wrong and inherited:
            later = None
            has_its_shapes = all(pair.emulated.values.shape == pair.reference.shape for pair in inputs)
            if has_its_shapes and (analysis.step.kind not in _WELL_CONDITIONED or analysis.is_too_large()):
                emulated = [None if pair.error > self.tolerance else pair.emulated for pair in inputs]
                later = analysis.later_cause(emulated, self.tolerance)
            return inherited | ({later} if later else set()), worst.steepest
        floor, steepest = min(_NOISE, self.tolerance / 2) or 1e-9, worst.steepest
        growth = error / max(worst.error, floor)
        if growth > _JUMP:
            steepest = growth, analysis.first_cause([pair.emulated for pair in inputs], error)
        elif growth > max(steepest[0], 1) and not inherited:
            steepest = growth, analysis.cause("rounding")
        return frozenset([steepest[1]] if is_wrong and steepest[1] else []), steepest


def check_model(
    model: ov.Model,
    samples: list[Sample],
    options: Options,
    *,
    other_roundings: bool = True,
    emulator: Emulator | None = None,
) -> Verdict:
    """With `other_roundings`, it also measures whether the verdict depends on the last digits."""
    emulator, tolerance = emulator or Emulator(model), options.tolerance
    checker, interpreter = _Checker(emulator, tolerance), emulator.interpreter

    def outputs(sample: Sample, arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
        return without_padding(named_outputs(model, arrays), sample)

    def dithered_error(rng: np.random.Generator) -> float:
        emulator.rng = rng
        runs = interpreter.run(samples, emulator.apply, emulator.wrap, {} if options.keep_state else None)
        actual = (outputs(sample, [x.values for x in run]) for sample, run in zip(samples, runs, strict=True))
        with suppress(ValueError):  # float16 has changed a shape or an index
            return max(compare_outputs(actual, references, options.metric).values())
        return math.inf

    errors: dict[str, float] = {}
    found: dict[tuple[str, str], Cause] = {}
    references, resized = [], []
    runs = interpreter.run(samples, checker.apply, checker.wrap, {} if options.keep_state else None)
    for sample, results in zip(samples, runs, strict=True):
        actual = outputs(sample, [pair.emulated.values for pair in results])
        require_finite(expected := outputs(sample, [pair.reference for pair in results]))
        references.append(expected)
        resized += [] if options.metric else changed_shapes(actual, expected)
        sample_errors = compare_outputs([actual], [expected], options.metric)
        for (name, error), pair in zip(sample_errors.items(), results, strict=True):
            errors[name] = max(errors.get(name, 0.0), error)
            if error > tolerance:
                responsible = pair.causes or filter(None, pair.steepest[1:])
                found = {(cause.name, cause.kind): cause for cause in responsible} | found
    require_values(array.size for arrays in references for array in arrays.values())
    # A few wrong indices hardly show in a tensor's error, until a later step magnifies them.
    if checker.flipped and any(kind == "rounding" for _, kind in found):
        found[checker.flipped.name, "rounding"] = checker.flipped
    order = {name: index for index, name in enumerate(interpreter.steps)}
    opaque = Counter(step.kind for step in interpreter.steps.values() if step.kind in _OPAQUE)
    unseen = [f"the operations inside {count} {operation}" for operation, count in opaque.items()]
    factor = emulator.plan.factor
    notes = [f"The scale factor of {factor:g} that the model stores is applied."] if factor != 1 else []
    if not found:
        notes += headroom_warning(*checker.peak)
    weights = (step.node.get_element_type() for step in interpreter.steps.values() if step.kind == "Constant")
    if any(weight.bitwidth <= 8 and weight != ov.Type.boolean for weight in weights):
        unseen.append("the int8 activations that some GPUs use with compressed weights")
    causes = sorted(found.values(), key=lambda cause: order[cause.name])
    verdict = Verdict(errors, tolerance, causes, unseen, checker.trace, notes, resized)
    if verdict.is_within and emulator.plan.skipped:  # the plugin's bug is not certain, so it must not help
        emulator.plan = replace(emulator.plan, skipped=set())
        return check_model(model, samples, options, other_roundings=other_roundings, emulator=emulator)
    return with_other_roundings(verdict, dithered_error) if other_roundings else verdict
