"""Compares a model's outputs with reference outputs. Every tool's verdict rests on this."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from nbutils.errors import InputError

Outputs = Mapping[str, np.ndarray]  # one sample's, by name
MASK_FILL = -8192  # libraries fill masks with -10,000, -65,504, -1e9 or the lowest float32


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """By the L2 norm. It is infinite for another shape, and where either is not finite."""
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    # Masked logits carry no size, and each dtype fills them with its own lowest number.
    counted = ~((expected < -1e30) & (actual < MASK_FILL))
    actual, expected = actual[counted], expected[counted]
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return math.inf
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1.0))


def _error_by_dtype(actual: np.ndarray, expected: np.ndarray) -> float:
    """For tokens, indices and flags, it is the share that differ. Bytes count as the pixels of an image."""
    if expected.dtype.kind == "f" or expected.dtype == np.uint8 or actual.shape != expected.shape:
        return relative_error(actual, expected)
    return float(np.mean(actual != expected)) if expected.size else 0.0


def compare_outputs(actual: Iterable[Outputs], expected: Iterable[Outputs]) -> dict[str, float]:
    """Each output's worst error over the samples. It is infinite for an output that is missing."""
    errors: dict[str, float] = {}
    for ours, theirs in zip(actual, expected, strict=True):
        for name, reference in theirs.items():
            error = _error_by_dtype(ours[name], reference) if name in ours else math.inf
            errors[name] = max(error, errors.get(name, 0.0))
    return errors


def require_finite(reference: Outputs) -> None:
    """Minus infinity is allowed, as in masked logits."""
    for name, values in reference.items():
        if np.isnan(values).any() or np.isposinf(values).any():
            raise InputError(f"output {name!r} is not finite even in float32; check the inputs")


def require_values(sizes: Iterable[int]) -> None:
    if not any(sizes):
        raise InputError("these inputs give only empty outputs, so there is nothing to compare; give others")
