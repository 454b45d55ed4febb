"""Runs samples through a temporary copy of a model, and passes each traced operation to observers."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
from nbutils.errors import InputError
from nbutils.float16.pytorch.arithmetic import Arithmetic
from nbutils.models.arguments import argument_names, describe_arguments
from nbutils.models.compare import without_padding
from nbutils.models.pytorch_inputs import Sample, device_of, outputs_of
from nbutils.pytorch.tracing import nested_tensors
from nbutils.torch_internals import schema

Location = tuple[int, str | None, str, int]  # the sample, the module, the operation and its count there
_SUBSAMPLE_SIZE = 256
_IMAGE_FEATURES = {"image_hidden_states", "image_outputs"}  # the second in newer transformers


@lru_cache(256)
def _subsample_indices(shape: torch.Size, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Random, because a regular stride could hit only one channel. MPS has no `take` before torch 2.15."""
    size = shape.numel()
    chosen = (
        np.arange(size)
        if size <= _SUBSAMPLE_SIZE
        else np.random.default_rng(0).integers(size, size=_SUBSAMPLE_SIZE)
    )
    return tuple(torch.tensor(np.array(np.unravel_index(chosen, shape)), device=device))


def subsample(tensor: torch.Tensor) -> np.ndarray:
    """A few of the values, and then the least and the greatest. It stands in for the whole tensor."""
    if not tensor.numel():
        return np.zeros(3, np.float32)
    tensor = torch.atleast_1d(tensor.detach())
    # Reductions are several times as fast in the order of memory.
    stored = tensor.permute(sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis)))
    values = [tensor[_subsample_indices(tensor.shape, tensor.device)], torch.stack(torch.aminmax(stored))]
    return torch.cat(values).float().cpu().numpy()


def peak_of(values: np.ndarray) -> float:
    """Of a subsample, without the lowest float32, which fills masks."""
    return max((abs(value) for value in values[-2:].tolist() if -1e30 < value < math.inf), default=0.0)


def typical_of(values: np.ndarray) -> float:
    """The median size in a subsample, without zeros."""
    sizes = np.sort(np.abs(values[values != 0]))
    return float(sizes[sizes.size // 2]) if sizes.size else math.inf


@dataclass(frozen=True)
class Step:
    """One operation that has run. Its module is None in code that is outside all of them."""

    location: Location
    arguments: dict[str, Any]
    operands: list[torch.Tensor]
    results: list[torch.Tensor]

    @property
    def module(self) -> str | None:
        return self.location[1]

    @property
    def operation(self) -> str:
        return self.location[2]

    @cached_property
    def subsample(self) -> np.ndarray | None:
        """Of the first result. None unless that holds real numbers."""
        has_values = self.results and self.results[0].is_floating_point() and "empty" not in self.operation
        return subsample(self.results[0]) if has_values else None


class Observer:
    def step(self, step: Step) -> None:
        """An operation has run."""

    def module_boundary(self, modules: Sequence[str | None], tensors: list[torch.Tensor]) -> None:
        """These tensors pass between a module and its caller."""

    def returned(self, tensors: list[torch.Tensor]) -> None:
        """A sample has ended with these."""


class SampleError(InputError):
    """The model raised, in `module`."""

    module: str | None = None


@contextmanager
def _repeatable(device: torch.device) -> Iterator[None]:
    """Every run draws the same random numbers, and its float32 is neither autocast nor TF32."""
    others, backends = [] if device.type == "cpu" else [device], torch.backends
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
        backends.mha.set_fastpath_enabled(False)  # it runs a whole layer as one operation
        for kernels in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul):
            undo.callback(setattr, kernels, "fp32_precision", kernels.fp32_precision)
            kernels.fp32_precision = "ieee"
        undo.enter_context(torch.autocast(device.type, enabled=False))
        with torch.no_grad(), torch.random.fork_rng(others, device_type=device.type):
            yield


def _without_image_features(output: Any) -> Any:
    """A vision-language model always returns these hidden states, which scale with its stream."""
    if isinstance(output, Mapping) and output.keys() & _IMAGE_FEATURES:
        return {name: value for name, value in output.items() if name not in _IMAGE_FEATURES}
    return output


class Runner(Arithmetic):
    """It leaves hooks on `model`. `ran` gets the names of the modules that were called."""

    def __init__(self, model: torch.nn.Module, dtype: torch.dtype, *observers: Observer) -> None:
        super().__init__()
        self.model, self.dtype, self.observers = model.eval(), dtype, observers
        self.ran: set[str] = set()
        self.opaque_outputs: set[str] = set()
        self._weights = {t.untyped_storage() for t in nested_tensors([*model.parameters(), *model.buffers()])}
        self._stack: list[str | None] = [None]
        self._latest: str | None = None
        self._calls: list[dict[str, Any]] = []  # the model's own arguments, within one sample
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True, prepend=True)
                module.register_forward_hook(self._leave, always_call=True)

    def _cross(self, values: Any) -> None:
        for observer in self.observers:
            observer.module_boundary(self._stack[-2:], list(nested_tensors(values, caches=False)))

    def _enter(self, name: str, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if not name:
            self._calls.append(dict(zip(argument_names(module), args, strict=False)) | kwargs)
        self._stack.append(name)
        self.ran.add(name)
        self._is_used = True
        self._cross((args, kwargs))

    def _leave(self, _module: torch.nn.Module, _args: Any, output: Any) -> None:
        self._cross(_without_image_features(output))
        self._stack.pop()

    def compute(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._latest = self._stack[-1]
        return super().compute(op, args, kwargs)

    def record(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if op.is_view or (self._is_used and not self.observers):
            return
        operands = list(nested_tensors((args, kwargs)))
        self._is_used = self._is_used or any(t.untyped_storage() in self._weights for t in operands)
        site = (self._latest, op.overloadpacket.__name__.removesuffix("_"))
        self._counts[site] += 1
        arguments = dict(zip((a.name for a in schema(op).arguments), args, strict=False)) | kwargs
        step = Step((self._number, *site, self._counts[site]), arguments, operands, [*nested_tensors(result)])
        for observer in self.observers:
            observer.step(step)

    def outputs(self, number: int, sample: Sample) -> dict[str, np.ndarray]:
        self._number, self._is_used, self._counts = number, False, Counter[tuple[str | None, str]]()
        self._calls.clear()
        try:
            with _repeatable(device_of(self.model)), self:
                returned = _without_image_features(sample(self.model, self.dtype))
        except Exception as error:  # the user's code can raise anything
            words = " ".join(str(error).split())[:300]
            dtype = str(self.dtype).removeprefix("torch.")
            if self.dtype == torch.float32:  # most often, the inputs do not fit
                words = f"{words.rstrip('.')}; {describe_arguments(self.model)}"
            failure = SampleError(f"sample {number} fails in {dtype}, with {type(error).__name__}: {words}")
            failure.module = self._latest
            raise failure from error
        if not self._is_used:
            raise InputError(f"sample {number} must run the model that it is given, as in lambda m: m(x)")
        for observer in self.observers:
            observer.returned(list(nested_tensors(returned, caches=False)))
        arrays, opaque_outputs = outputs_of(returned)
        if all(array.dtype.kind == "U" for array in arrays.values()):
            raise InputError(
                f"sample {number} gives a {type(returned).__name__}; write it as a function that returns "
                "a tensor, or a tuple or dict of them"
            )
        self.opaque_outputs |= opaque_outputs
        given = self._calls[0] if len(self._calls) == 1 else {}
        masks = {
            name: value for name, value in given.items() if name.endswith(("attention_mask", "input_ids"))
        }
        return without_padding(arrays, {name: outputs_of(x)[0].get("output") for name, x in masks.items()})

    def all_outputs(self, samples: Sequence[Sample]) -> list[dict[str, np.ndarray]]:
        return [self.outputs(number, sample) for number, sample in enumerate(samples)]
