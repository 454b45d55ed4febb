"""Rounds float32 arrays to float16 precision quickly, and measures the error of intermediate tensors."""

import functools
import math
from dataclasses import dataclass, field

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from nbutils.float16.limits import FLOAT16_MAX
from nbutils.float16.roundings import dither
from nbutils.models.compare import MASK_FILL
from nbutils.openvino.config import FLOAT32
from nbutils.openvino.devices import core

_BLOCK = 2**16  # several passes over a block stay in the processor's cache


@functools.cache
def _rounder() -> ov.CompiledModel:
    """Adding a larger number pushes a float32's last digits out.

    numpy's cast is ten times as slow, and OpenVINO removes a cast to float16 and back.
    """
    x = ops.parameter([-1, -1], np.float32)
    coarseness, floor, up, down = settings = [ops.parameter([1], np.float32) for _ in range(4)]
    large = ops.clamp(x * coarseness, -(2.0**60), 2.0**60)
    result = (x + large - large + floor - floor) * up * down
    as_one_loop = {**FLOAT32, "SNIPPETS_MODE": "IGNORE_CALLBACK"}  # left alone, free shapes get four
    return core().compile_model(ov.Model([result], [x, *settings]), "CPU", as_one_loop)


@dataclass(frozen=True)
class Half:
    """Rounds to float16 a tensor that is stored divided by `scale`.

    Turning off one end of the range shows whether that end is to blame. With `rng`, it is dithered.
    """

    scale: float = 1.0
    overflows: bool = True
    underflows: bool = True
    rng: np.random.Generator | None = field(default=None, compare=False)

    @property
    def largest(self) -> float:
        return FLOAT16_MAX * self.scale if self.overflows else math.inf

    def __call__(self, values: np.ndarray, additions: float = 1) -> np.ndarray:
        """A sum that is rounded after each of its `additions` keeps fewer digits: their errors add up."""
        coarseness = -(2**13) * math.sqrt(max(1, additions / 2))
        # float32's steps at 0.75 are float16's smallest.
        floor = 0.75 * self.scale * self.underflows * 2 ** math.ceil(math.log2(max(1, additions)) / 2)
        up = 2.0**112 / self.scale if self.overflows else 1  # takes float16's end to float32's
        settings = (coarseness, floor, up, 1 / up)
        if not values.size:
            return values
        flat = np.ravel(values).astype(np.float32, copy=False)
        flat = flat * dither(flat.size, self.rng) if self.rng else flat
        rows = flat.reshape(math.gcd(values.size, 16), -1)  # threads share the rows
        given = [rows, *np.array(settings, np.float32)[:, None]]
        request = _rounder().create_infer_request()
        return request.infer(given, share_inputs=True, share_outputs=True)[0].reshape(np.shape(values))


def _squares(got: np.ndarray, wanted: np.ndarray, may_hold_mask: bool) -> tuple[float, float]:
    difference = got - wanted
    squared_error, total = float(difference @ difference), float(wanted @ wanted)
    if 1e-20 < total < (MASK_FILL**2 if may_hold_mask else 1e30):  # float32 has held the squares
        return squared_error, total
    agree = (got == wanted) & np.isinf(wanted) | np.isnan(wanted)
    if may_hold_mask:
        agree |= np.maximum(got, wanted) <= MASK_FILL
    difference, wanted = (np.where(agree, 0, x).astype(np.float64) for x in (difference, wanted))
    return float(np.square(difference).sum()), float(np.square(wanted).sum())


def error_of(actual: np.ndarray, expected: np.ndarray, *, may_hold_mask: bool = False) -> float:
    """The relative L2 error of an inner tensor, whose infinities and fills count only where they differ."""
    if actual.shape != expected.shape:
        return math.inf
    if actual.size and np.isnan(actual.flat[0]) and not np.isnan(expected.flat[0]):
        return math.inf
    got, wanted = (np.ravel(x).astype(np.float32, copy=False) for x in (actual, expected))
    squared_error = total = 0.0
    for start in range(0, got.size, _BLOCK):
        squares = _squares(got[start : start + _BLOCK], wanted[start : start + _BLOCK], may_hold_mask)
        squared_error, total = squared_error + squares[0], total + squares[1]
        if not math.isfinite(squared_error):
            return math.inf
    return math.sqrt(squared_error / (total or 1.0))
