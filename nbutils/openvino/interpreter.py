"""Runs a graph on the CPU in float32, one operation at a time, so that every tensor can be inspected.

Layers repeat, so few operations are compiled: time grows with the number of nodes, and no faster.
"""

import functools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from nbutils.errors import InputError, last_line
from nbutils.openvino.config import FLOAT32
from nbutils.openvino.devices import core
from nbutils.openvino.graph import Key, constant_keys, key, kind, private_copy
from nbutils.openvino.models import Sample, as_numbers
from openvino.passes import ConstantFolding, Manager

WITH_BODY = ("If", "Loop", "TensorIterator")
_PASS_THROUGH = ("Parameter", "Constant", "ReadValue", "Assign", "Result")
_VIEWS = ("Reshape", "Squeeze", "Unsqueeze")
_MAX_INLINED_SIZE = 8  # axes, shapes and exponents are this short, and are compiled in
_LARGE_TENSOR_BYTES = 2**25  # a kernel with a larger tensor releases its buffers

Value = TypeVar("Value")


@dataclass(frozen=True)
class Step:
    name: str
    kind: str
    node: ov.Node
    inputs: list[Key]
    outputs: list[Key]
    constants: set[Key]  # all of the model's

    @property
    def is_constant(self) -> bool:
        return self.outputs[0] in self.constants and self.kind not in ("Assign", "Result")


@dataclass(frozen=True)
class _Kernel:
    signature: tuple[Any, ...]
    # Emptied on use, or the cache would keep the model and the first tensors alive through its key.
    build: list[Callable[[], ov.Model]] = field(compare=False)


@functools.lru_cache(maxsize=400)
def _compile(kernel: _Kernel) -> Callable[[list[np.ndarray]], list[np.ndarray]]:
    """Compiling takes longer than most operations, so one that needs no kernel gets none."""
    model = kernel.build.pop()()
    if kernel.signature[0] in _VIEWS and len(model.inputs) == 1 and model.output().partial_shape.is_static:
        shape = list(model.output().shape)
        return lambda given: [given[0].reshape(shape)]
    if all(port.partial_shape.is_static and 0 in list(port.shape) for port in model.outputs):
        # The CPU plugin divides by zero as it compiles a Gather from an empty cache.
        empty = [as_numbers(ov.Tensor(port.element_type, port.shape)).copy() for port in model.outputs]
        return lambda _: empty
    folding = Manager()
    folding.register_pass(ConstantFolding())
    folding.run_passes(model)
    ends = [result.input_value(0).node for result in model.get_results()]
    if all(kind(end) == "Constant" for end in ends):
        return lambda _: [as_numbers(end.get_tensor_view()).copy() for end in ends]
    compiled = core().compile_model(model, "CPU", dict(FLOAT32))

    def run(given: list[np.ndarray]) -> list[np.ndarray]:
        request = compiled.create_infer_request()
        tensors = [ov.Tensor(np.require(a, None, ["C", "W"]), shared_memory=bool(a.size)) for a in given]
        request.infer(tensors, share_outputs=True)
        results = list(map(as_numbers, request.output_tensors))
        if max(array.nbytes for array in results + given) > _LARGE_TENSOR_BYTES:
            compiled.release_memory()
        return results

    return run


def _as_float32(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


class Interpreter:
    """`model` needs unique names, as `private_copy` gives."""

    def __init__(self, model: ov.Model) -> None:
        self.model, constants = model, constant_keys(model)
        self._cloned_nodes = {node.friendly_name: node for node in model.clone().get_ops()}
        steps = {}
        for node in model.get_ordered_ops():
            name, outputs = node.friendly_name, [*map(key, node.outputs())]
            steps[name] = Step(name, kind(node), node, [*map(key, node.input_values())], outputs, constants)
        self.steps: dict[str, Step] = {}
        for step in steps.values():
            if not step.is_constant:
                self._schedule(step, steps)
        self._last_use = {source: step.name for step in self.steps.values() for source in step.inputs}

    def _schedule(self, step: Step, steps: dict[str, Step]) -> None:
        """A weight is unpacked just before its first use."""
        for name, _ in step.inputs:
            if name not in self.steps:
                self._schedule(steps[name], steps)
        self.steps[step.name] = step

    def compute(self, step: Step, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Every float is a float32 here, whatever the model declares."""
        if step.kind in _PASS_THROUGH or (
            step.kind == "Convert"
            and arrays[0].dtype == np.float32
            and step.node.get_element_type().is_real()
        ):
            return arrays
        if step.kind == "RandomUniform":  # every run, of any copy of the model, must draw the same numbers
            shape, low, high = arrays
            shares = np.random.default_rng(zlib.crc32(step.name.encode())).random(shape, np.float32)
            return [(low + shares * (high - low)).astype(low.dtype).reshape(shape)]
        is_fixed = [
            array.size <= _MAX_INLINED_SIZE and (array.dtype.kind == "i" or source in step.constants)
            for source, array in zip(step.inputs, arrays, strict=True)
        ]
        pairs = list(zip(arrays, is_fixed, strict=True))
        identity = object() if step.kind in WITH_BODY else repr(step.node.get_attributes())
        signature = [(array.dtype, array.shape, fixed and array.tobytes()) for array, fixed in pairs]
        version = step.node.type_info.version_id
        build = functools.partial(self._single_op_model, step, pairs)
        try:
            run = _compile(_Kernel((step.kind, version, identity, *signature), [build]))
            return [_as_float32(result) for result in run([array for array, fixed in pairs if not fixed])]
        except RuntimeError as error:
            cause = f"{step.kind} {step.name!r}: {last_line(error)}"
            raise InputError(f"the model cannot run on these inputs: {cause}") from None

    def _single_op_model(self, step: Step, pairs: list[tuple[np.ndarray, bool]]) -> ov.Model:
        node = self._cloned_nodes[step.name]
        sources = [
            ops.constant(array.copy()) if fixed else ops.parameter(array.shape, array.dtype)
            for array, fixed in pairs
        ]
        for port, source in zip(node.inputs(), sources, strict=True):
            port.replace_source_output(source.output(0))
        for name in {"destination_type", "output_type"} & {*node.get_attributes()}:
            if step.node.get_output_element_type(0).is_real():
                node.set_attribute(name, "f32")
        if step.kind == "Multinomial":
            node.set_attribute("op_seed", 1)
        node.validate_and_infer_types()
        return ov.Model(node.outputs(), [source for source in sources if kind(source) == "Parameter"])

    def run(
        self,
        samples: list[Sample],
        apply: Callable[[Step, list[Value]], list[Value]],
        wrap: Callable[[Step, np.ndarray], Value],
        states: dict[str, Value] | None = None,
    ) -> Iterator[list[Value]]:
        """Each sample's results. `wrap` makes a value of an array, and `apply` replaces `compute`.

        Every sample starts from the initial state, unless `states` is given to carry it over.
        """
        parameters = [parameter.friendly_name for parameter in self.model.get_parameters()]
        for sample in samples:
            given = dict(zip(parameters, sample.values(), strict=True))
            state = dict(states or {})
            values: dict[Key, Value] = {}
            for step in self.steps.values():
                inputs = [values[source] for source in step.inputs]
                if step.kind == "Parameter":
                    inputs = [wrap(step, _as_float32(given[step.name]))]
                elif step.kind == "Constant":
                    inputs = [wrap(step, _as_float32(as_numbers(step.node.get_tensor_view())))]
                elif step.kind == "ReadValue" and (variable := step.node.get_variable_id()) in state:
                    inputs = [state[variable]]
                elif step.kind == "ReadValue" and not inputs:
                    shape = step.node.get_output_partial_shape(0).get_min_shape()
                    empty = _as_float32(as_numbers(ov.Tensor(step.node.get_element_type(), shape)))
                    inputs = [wrap(step, np.zeros_like(empty))]
                with np.errstate(all="ignore"):
                    results = inputs if step.kind == "Constant" else apply(step, inputs)
                if step.kind == "Assign" and states is not None:
                    states[step.node.get_variable_id()] = results[0]
                for name, value in zip(step.outputs, results, strict=True):
                    if name in self._last_use or step.kind == "Result":
                        values[name] = value
                for source in step.inputs:
                    if self._last_use[source] == step.name:
                        values.pop(source, None)
            yield [values[result.friendly_name, 0] for result in self.model.get_results()]


def in_float32(model: ov.Model, samples: list[Sample], keep_state: bool = False) -> list[list[np.ndarray]]:
    """Each sample's results, in less memory than a compiled model takes."""
    interpreter = Interpreter(private_copy(model))
    runs = interpreter.run(samples, interpreter.compute, lambda _, array: array, {} if keep_state else None)
    return [[array.copy() for array in results] for results in runs]  # a constant is a view of the model
