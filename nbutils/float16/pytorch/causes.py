"""Finds the operations at which a float16 run diverges from float32, and whose error reaches the outputs."""

import math
import traceback
from collections.abc import Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from nbutils.float16.limits import FLOAT16_MAX, SMALLEST_NORMAL
from nbutils.float16.pytorch.arithmetic import HALF_DTYPES, MATRIX_PRODUCTS
from nbutils.float16.pytorch.runner import Location, Observer, Step, peak_of, subsample, typical_of
from nbutils.float16.report import Cause
from nbutils.models.compare import MASK_FILL, relative_error
from nbutils.report import percent

_SINGULAR_AT_ZERO = {"div", "reciprocal", "rsqrt", "log", "log2", "log10"}
_DEVICE_DEPENDENT_SUMS = (
    "cumsum",
    "cumprod",
    "index_add",
    "scatter_add",
    "scatter_red",
    "rnn",
    "lstm",
    "gru",
)
_LIBRARY_FOLDERS = (Path(__file__).parents[2], Path(torch.__file__).parent)
_OWN_CASTS = "the error of its own casts to 16 bits, or of its autocast, which the float32 run has too"
_RECOVERED = 0.1  # of the tolerance; a fault that falls below this has done no harm


def _subsample_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    if theirs[-2] > MASK_FILL and math.isfinite(sum([*ours[-2:].tolist(), *theirs[-2:].tolist()])):
        # Nearly every step has no mask and no infinity, and the general case costs a tenth of a repair.
        gap, size = np.square(np.subtract(ours, theirs, dtype=float)), np.square(theirs, dtype=float)
        parts = slice(-2), slice(-2, None)
        return math.sqrt(max(gap[part].sum() / (size[part].sum() or 1.0) for part in parts))
    # A mask is ignored, because the softmax after it shows any harm.
    is_mask = (theirs < -1e8) & (ours < MASK_FILL) & (theirs[-1] > -1e8)
    ignored = is_mask | ((theirs < MASK_FILL) & (ours == theirs)) | ~np.isfinite(theirs)
    ours, theirs = np.where(ignored, 0, ours), np.where(ignored, 0, theirs)
    return max(relative_error(ours[:-2], theirs[:-2]), relative_error(ours[-2:], theirs[-2:]))


def _source_line(step: Step) -> str:
    """Empty inside one of torch's own layers."""
    for frame in reversed(traceback.extract_stack()):
        if not any(map(Path(frame.filename).is_relative_to, _LIBRARY_FOLDERS)):
            file = Path(frame.filename)
            is_source = file.suffix == ".py" and not file.stem.isdigit()  # a notebook cell's name is a number
            return f" ({file.name}:{frame.lineno})" if is_source else ""
        if frame.name == "_call_impl":
            break
    return ""


def _diagnose(step: Step, ours: np.ndarray, theirs: np.ndarray, error: float) -> tuple[str, str]:
    operands = [operand for operand in step.operands if operand.dtype == torch.float16]
    subsamples, peak = [subsample(operand) for operand in operands], peak_of(theirs)
    is_finite = np.isfinite(ours).all()
    power = step.arguments.get("exponent")
    is_singular = step.operation in _SINGULAR_AT_ZERO or (isinstance(power, int | float) and power < 0)
    if not is_finite and is_singular and operands and not operands[-1].all():
        return "underflow", "it is given a value that float16 has made zero"
    if "softmax" in step.operation and step.operands[0].isneginf().all(step.arguments["dim"]).any():
        return (
            "overflow",
            "the attention mask plus a negative score is minus infinity, in all of a padded row",
        )
    if peak > FLOAT16_MAX * (1 if is_finite else 0.9):  # earlier errors can push it over
        return "overflow", f"it reaches {peak:,.0f}" if peak < 1e12 else f"it reaches {peak:.1e}"
    if any(s[-1] == math.inf or not (is_finite or np.isfinite(s).all()) for s in subsamples):
        return "overflow", "a weight, an input or a mask is past 65,504"
    if min([typical_of(theirs), *map(peak_of, subsamples)]) < SMALLEST_NORMAL:
        return "underflow", f"it works on values below {SMALLEST_NORMAL:.0e}, where float16 loses digits"
    return "rounding", f"small errors grow to {percent(error)}"


def name_of(location: Location) -> str:
    _, module, operation, count = location
    return f"{module or ''}/{operation}#{count}"


class Reference(Observer):
    def __init__(self) -> None:
        self.subsamples: dict[Location, np.ndarray] = {}
        self.uses_16_bits = False

    def step(self, step: Step) -> None:
        if step.subsample is not None:
            self.subsamples[step.location] = step.subsample
            self.uses_16_bits |= step.results[0].dtype in HALF_DTYPES


class CauseFinder(Observer):
    """A wrong tensor passes its causes to the tensors computed from it, until one is right again.

    So an infinity that does no harm, in a mask or under a tanh, is not blamed.
    """

    def __init__(self, reference: Reference, tolerance: float) -> None:
        self._reference, self._tolerance = reference.subsamples, max(tolerance, 0.005)
        self._carried: WeakKeyDictionary[torch.UntypedStorage, set[Cause]] = WeakKeyDictionary()
        self._peaks: WeakKeyDictionary[torch.UntypedStorage, float] = WeakKeyDictionary()
        self._errors: WeakKeyDictionary[torch.UntypedStorage, float] = WeakKeyDictionary()
        self._lasting: set[Cause] = set()
        self.latest: set[Cause] = set()
        self.steepest: tuple[float, Cause] | None = None  # for an error that only builds up
        self.peak = (0.0, "")
        self.trace: dict[str, float] = {}
        self.in_float32: set[Location] = set()
        self.sample_errors: list[float] = []
        self.unseen = {_OWN_CASTS} if reference.uses_16_bits else set()

    def _causes_of(self, tensors: list[torch.Tensor]) -> set[Cause]:
        return {cause for tensor in tensors for cause in self._carried.get(tensor.untyped_storage(), ())}

    def _expected(self, step: Step) -> np.ndarray | None:
        if step.operation != "_to_copy":
            return self._reference.get(step.location)
        return None if self._causes_of(step.operands) else subsample(step.operands[0].float())

    def _compare(self, step: Step, ours: np.ndarray, theirs: np.ndarray, causes: set[Cause]) -> set[Cause]:
        error, name, storage = (
            _subsample_error(ours, theirs),
            name_of(step.location),
            step.results[0].untyped_storage(),
        )
        before = max((self._errors.get(t.untyped_storage(), 0.0) for t in step.operands), default=0.0)
        self._errors[storage] = error = max(error, before) if step.operation == "_to_copy" else error
        self.trace[name] = max(self.trace.get(name, 0.0), error)
        if step.results[0].dtype == torch.float16:
            self._peaks[storage] = peak_of(theirs)
            if step.operation in MATRIX_PRODUCTS:
                self.module_boundary([step.module], step.results)
        if causes:
            if step.operation in _SINGULAR_AT_ZERO:  # an infinity becomes zeros, which a subsample can miss
                self._lasting |= {cause for cause in causes if cause.kind == "overflow"}
            return causes if error > self._tolerance * _RECOVERED else causes & self._lasting
        is_steepest = error - before > (self.steepest[0] if self.steepest else 0)
        if error <= self._tolerance and not is_steepest:
            return causes
        kind, detail = _diagnose(step, ours, theirs, error)
        cause = Cause(kind, name, step.module or "", step.operation, detail + _source_line(step))
        if error > self._tolerance:
            return {cause}
        self.steepest = error - before, cause
        return causes

    def step(self, step: Step) -> None:
        causes = self._causes_of(step.operands)
        if step.subsample is not None:
            if step.results[0].dtype != torch.float16:
                self.in_float32.add(step.location)
            elif step.results[0].is_cpu and any(word in step.operation for word in _DEVICE_DEPENDENT_SUMS):
                self.unseen.add(f"how a GPU rounds inside {step.operation}")
            if (theirs := self._expected(step)) is not None and theirs.shape == step.subsample.shape:
                causes = self._compare(step, step.subsample, theirs, causes)
        self.latest = causes
        for result in step.results:
            storage = result.untyped_storage()
            is_a_part = result.numel() * result.element_size() < storage.nbytes()
            self._carried[storage] = causes | self._carried.get(storage, set()) if is_a_part else causes

    def module_boundary(self, modules: Sequence[str | None], tensors: list[torch.Tensor]) -> None:
        """Peaks count between modules and in products. Others, as in GELU's cube, are often harmless."""
        for tensor in tensors:
            if (peak := self._peaks.get(tensor.untyped_storage(), 0.0)) > self.peak[0]:
                self.peak = peak, modules[-1] or "the model's own forward"

    def returned(self, tensors: list[torch.Tensor]) -> None:
        self.latest = self._causes_of(tensors)
