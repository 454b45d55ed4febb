"""Finds why one operation is wrong in float16, by running it again without overflow or underflow."""

import math
from dataclasses import dataclass, replace

import numpy as np
from nbutils.float16.limits import FLOAT16_MAX, SMALLEST_NORMAL
from nbutils.float16.openvino.emulation import MOVING, DeviceTensor, Emulator
from nbutils.float16.openvino.overflow import module_of
from nbutils.float16.openvino.rounding import Half, error_of
from nbutils.float16.report import Cause
from nbutils.openvino.graph import Key, finite_peak
from nbutils.openvino.interpreter import Step


def _largest(arrays: list[np.ndarray]) -> float:
    return max((finite_peak(array) for array in arrays if array.dtype.kind == "f"), default=0.0)


@dataclass(frozen=True)
class StepAnalysis:
    """A step with its true inputs and results. `before_softmax` are the tensors that may hold a mask."""

    emulator: Emulator
    before_softmax: set[Key]
    step: Step
    inputs: list[np.ndarray]
    results: list[np.ndarray]

    def error(self, results: list[np.ndarray]) -> float:
        masks = self.step.outputs if self.step.kind == "Select" else self.before_softmax
        return max(
            0.0 if got is wanted else error_of(got, wanted, may_hold_mask=name in masks)
            for name, got, wanted in zip(self.step.outputs, results, self.results, strict=True)
        )

    def is_too_large(self) -> bool:
        half, result = self.emulator.rounding(self.step), self.results[0]
        if half is None or result.dtype.kind != "f" or self.step.kind in MOVING:
            return False
        may_hold_mask = self.step.outputs[0] in self.before_softmax
        return (result.max(initial=0) if may_hold_mask else finite_peak(result)) > half.largest

    def _retry(self, arrays: list[np.ndarray], half: Half) -> float:
        in_float32 = self.emulator.rounding(self.step) is None
        try:
            results = self.emulator.compute(self.step, arrays, None if in_float32 else half)
        except ValueError:
            return math.inf
        is_cast_back = in_float32 and self.step.name in self.emulator.plan.cast_back
        return self.error(list(map(half, results)) if is_cast_back else results)

    def first_cause(self, emulated: list[DeviceTensor], error: float) -> Cause:
        """For a step whose inputs are still good."""
        half = self.emulator.rounding(self.step)
        return self._explain([self.emulator.read(self.step, tensor, half) for tensor in emulated], error)

    def later_cause(self, emulated: list[DeviceTensor | None], tolerance: float) -> Cause | None:
        """A wrong input, given as None, is replaced by the true one: a second fault may hide behind it."""
        half, arrays, names = self.emulator.rounding(self.step), [], self.step.inputs or self.step.outputs
        for name, tensor, reference in zip(names, emulated, self.inputs, strict=True):
            if (
                tensor is None
                and name not in self.before_softmax
                and _largest([reference]) > (half or Half()).largest
            ):
                return None
            given = tensor or DeviceTensor(reference, is_constant=True)
            arrays.append(self.emulator.read(self.step, given, half))
        error = self._retry(arrays, half or Half())
        return self._explain(arrays, error) if error > tolerance else None

    def _explain(self, arrays: list[np.ndarray], error: float) -> Cause:
        half = self.emulator.rounding(self.step) or Half()
        ends = (
            ("overflow", replace(half, overflows=False), lambda size: size > FLOAT16_MAX),
            ("underflow", replace(half, underflows=False), lambda size: size < SMALLEST_NORMAL * half.scale),
        )
        for kind, relaxed, is_beyond in ends:
            restored = [
                np.where(is_beyond(np.abs(reference)) | ~np.isfinite(array), reference, array)
                if array.dtype.kind == "f" and array.shape == reference.shape
                else array
                for array, reference in zip(arrays, self.inputs, strict=True)
            ]
            if self._retry(restored, relaxed) < min(error / 2, 10):
                return self.cause(kind)
        if error == math.inf and self.step.kind in ("SoftPlus", "LogSoftmax"):  # in float32, too
            return self.cause("overflow" if self.step.kind == "SoftPlus" else "underflow")
        return self.cause("overflow" if self.is_too_large() else "rounding")

    def resized(self, shape: tuple[int, ...]) -> Cause:
        detail = f"its result gets the shape {list(shape)}, not {list(self.results[0].shape)}"
        return replace(self.cause("rounding"), detail=detail)

    def cause(self, kind: str) -> Cause:
        given, result = _largest(self.inputs), _largest(self.results)
        size = max(given, result)
        if self.step.name in self.emulator.plan.skipped:
            kind, detail = "plugin", "the GPU plugin skips two activations that follow a cast or a CumSum"
        elif kind == "underflow":
            detail = "it needs values too small for float16, which loses digits below 6e-05"
        elif kind == "rounding":
            spacing = 2.0 ** (math.frexp(size)[1] - 11)
            detail = f"its values reach {size:,.5g}, where float16 moves in steps of {spacing:.2g}"
        elif size > FLOAT16_MAX:
            which, size = ("result", result) if result > FLOAT16_MAX else ("input", given)
            detail = f"its {which} reaches {size:{',.0f' if size < 1e12 else '.1e'}}, past float16's 65,504"
        else:
            detail = f"inputs of up to {given:,.5g} overflow inside it"
        return Cause(kind, self.step.name, module_of(self.step.name), self.step.kind, detail)
