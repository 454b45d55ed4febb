"""`emulate_float16`: runs a model on the CPU with the rounding of OpenVINO's GPU plugin in float16."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov
from nbutils.float16.limits import FLOAT16_MAX
from nbutils.float16.openvino import plugin
from nbutils.float16.openvino.fused_ops import FUSED_OPS, apply_float32_overflow
from nbutils.float16.openvino.rewrites import reorder
from nbutils.float16.openvino.rounding import Half
from nbutils.openvino.graph import MOVING_VALUES, REARRANGING, peak_of, private_copy
from nbutils.openvino.interpreter import Interpreter, Step
from nbutils.openvino.models import ModelSource, read_inputs, read_model
from openvino.utils.data_helpers import OVDict

MOVING = (MOVING_VALUES | {"Concat", "Select", "Pad"}) - {"Convert"}
_HALF = Half()
_MIN_WEIGHT_SIZE = 2**16  # a constant of this size is a weight, which is unpacked once and then rounded


@dataclass(frozen=True)
class DeviceTensor:
    """A tensor as the GPU holds it. `rounded` is None in float32, and for a constant that is not yet read."""

    values: np.ndarray
    rounded: Half | None = None
    is_constant: bool = False


class Emulator:
    """`as_written` leaves out what the plugin fuses or protects, as another runtime may."""

    def __init__(self, model: ov.Model, *, as_written: bool = False) -> None:
        self.model = private_copy(model)
        if not as_written:
            reorder(self.model)
        self.plan = plugin.plain_plan(self.model) if as_written else plugin.plan(self.model)
        self.interpreter = Interpreter(self.model)
        self.rng: np.random.Generator | None = None  # dithers the rounding

    def wrap(self, step: Step, values: np.ndarray) -> DeviceTensor:
        is_half = step.node.get_output_element_type(0) == ov.Type.f16 and step.kind == "Constant"
        return DeviceTensor(values, _HALF if is_half else None, step.kind == "Constant")

    def rounding(self, step: Step) -> Half | None:
        """None for a step that computes in float32."""
        scaled, source = self.plan.scaled, step.inputs[0][0] if step.inputs else ""
        if step.kind == "Result":
            return _HALF if source in scaled and source not in self.plan.float32 else None
        if step.name in self.plan.float32 or step.kind == "ShapeOf":
            return None
        return Half(scaled.get(source if step.kind in plugin.NORMS else step.name, 1.0), rng=self.rng)

    def unpacks(self, step: Step, inputs: list[DeviceTensor]) -> bool:
        return step.is_constant and (
            step.kind in REARRANGING or any(x.values.size >= _MIN_WEIGHT_SIZE for x in inputs)
        )

    def read(self, step: Step, tensor: DeviceTensor, half: Half | None) -> np.ndarray:
        """The input as this step gets it. The plugin clips a constant, where a cast would overflow."""
        values = tensor.values
        if half is None or values.dtype.kind != "f" or tensor.rounded == half:
            return values
        if not tensor.is_constant:
            return half(values)
        # The rows of a large table are rounded after they are gathered.
        if tensor.rounded or (step.kind == "Gather" and values.size >= _MIN_WEIGHT_SIZE):
            return values
        half = half if step.kind == "Add" else _HALF  # a bias is scaled with its layer
        return half(values if peak_of(values) <= FLOAT16_MAX else values.clip(-FLOAT16_MAX, FLOAT16_MAX))

    def compute(self, step: Step, arrays: list[np.ndarray], half: Half | None) -> list[np.ndarray]:
        """The step's results, from inputs that it has read."""
        if step.name in self.plan.skipped:
            return arrays[:1]
        if half and step.kind in FUSED_OPS and arrays[0].dtype.kind == "f" and arrays[0].size:
            return [FUSED_OPS[step.kind](step, arrays, half, lambda x: self.interpreter.compute(step, x)[0])]
        results = self.interpreter.compute(step, arrays)
        if half is None and step.kind in ("SoftPlus", "LogSoftmax"):
            return [apply_float32_overflow(step.kind, arrays[0], results[0])]
        if half is None or (step.kind in MOVING and step.kind != "Gather"):
            return results
        return [half(values) if values.dtype.kind == "f" else values for values in results]

    def apply(self, step: Step, inputs: list[DeviceTensor]) -> list[DeviceTensor]:
        if self.unpacks(step, inputs):
            rounded = inputs[0].rounded if step.kind in REARRANGING else None
            return [
                DeviceTensor(x, rounded, True)
                for x in self.interpreter.compute(step, [x.values for x in inputs])
            ]
        half = self.rounding(step)
        if step.name in self.plan.folded:
            arrays = [self.read(step, tensor, half if tensor.is_constant else None) for tensor in inputs]
            return [DeviceTensor(values) for values in self.interpreter.compute(step, arrays)]
        results = self.compute(step, [self.read(step, tensor, half) for tensor in inputs], half)
        if half is None and step.name in self.plan.cast_back:
            return [
                DeviceTensor(_HALF(x), _HALF) if x.dtype.kind == "f" else DeviceTensor(x) for x in results
            ]
        return [DeviceTensor(values, half) for values in results]


class EmulatedModel:
    """Called as a compiled model is. It keeps the model's state until `reset_state`."""

    def __init__(self, model: ov.Model) -> None:
        self._emulator = Emulator(model)
        self._states: dict[str, DeviceTensor] = {}

    def __call__(self, inputs: Any, **_options: Any) -> OVDict:
        model, interpreter = self._emulator.model, self._emulator.interpreter
        if not isinstance(inputs, Mapping):
            inputs = dict(enumerate(inputs if isinstance(inputs, list | tuple) else [inputs]))
        samples = read_inputs(model, inputs, finite=False)
        [results] = interpreter.run(samples, self._emulator.apply, self._emulator.wrap, self._states)
        return OVDict({port: x.values.copy() for port, x in zip(model.outputs, results, strict=True)})

    def reset_state(self) -> None:
        self._states.clear()

    def __repr__(self) -> str:
        return "An emulation, on the CPU, of OpenVINO's GPU plugin in float16. No GPU runs it."


def emulate_float16(model: ModelSource) -> EmulatedModel:
    """A stand-in for the model compiled for a GPU. It prints that it is one."""
    emulated = EmulatedModel(read_model(model))
    print(emulated)
    return emulated
