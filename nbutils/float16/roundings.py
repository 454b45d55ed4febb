"""Measures whether the verdict depends on how the last digit of each result happens to be rounded."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from nbutils.float16.report import Verdict
from nbutils.report import percent

_RUNS = 4
_SAFE_MARGIN = 8  # two runs that both stay this many times below the tolerance settle it
_NOISE_PERIOD = 4099  # a prime, so that it meets every channel


def dither(size: int, rng: np.random.Generator) -> np.ndarray:
    """Factors that change some roundings, as another order of a sum does. An exact float16 stays as it is."""
    return np.resize(1 + rng.uniform(-(2.0**-12), 2.0**-12, _NOISE_PERIOD).astype(np.float32) * 0.99, size)


def borderline_range(errors: list[float], tolerance: float) -> str | None:
    """The range of the errors as text, if another run could fall on either side of the tolerance."""
    least, most = min(errors), max(errors)
    # So few runs miss the extremes, so their spread is added to the worst of them.
    if least > tolerance or most + (most - least) <= tolerance:
        return None
    return f"{percent(least)} to {percent(most)}"


def with_other_roundings(verdict: Verdict, run: Callable[[np.random.Generator], float]) -> Verdict:
    """`run` gives the error of a dithered run. A fault that is not rounding needs no such run."""
    errors, tolerance = [verdict.relative_error], verdict.tolerance
    if errors[0] > 4 * tolerance or any(cause.kind != "rounding" for cause in verdict.causes):
        return verdict
    for seed in range(_RUNS):
        errors.append(run(np.random.default_rng(seed)))
        if max(errors) < tolerance / _SAFE_MARGIN:
            return verdict
    if not (spread := borderline_range(errors, tolerance)):
        return verdict
    doubt = f"With last digits rounded in other ways it is {spread} off, so a GPU may be past the tolerance."
    return replace(verdict, doubts=[*verdict.doubts, doubt], may_be_right=True)
