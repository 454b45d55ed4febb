"""Compares a model's outputs with reference outputs. Every tool's verdict rests on this."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from nbutils.errors import InputError

Outputs = Mapping[str, np.ndarray]  # one sample's, by name
Metric = Callable[[np.ndarray, np.ndarray], float]  # the error of an output, given it and its reference
MASK_FILL = -8192  # libraries fill masks with -10,000, -65,504, -1e9 or the lowest float32
_FILLS_PAST_FLOAT16 = np.float32(-(10.0 ** np.arange(6, 31)))
_FEWEST_VALUES = 64  # fewer can be near zero by chance, so they are measured against this many typical ones
# Rounding has a long tail: in Whisper's healthy encoder, the worst position has up to 60 times the error
# that nine in ten stay under. So a single position counts only far above that, or if it is all but lost.
_ABOVE_NOISE, _LOST = 100, 0.9


def _without_masks(actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Masked logits carry no size, and each dtype fills them with its own lowest number."""
    if expected.min(initial=0) < MASK_FILL:
        is_mask = ((expected < -1e30) | np.isin(expected, _FILLS_PAST_FLOAT16)) & (actual < MASK_FILL)
        return np.where(is_mask, 0, actual), np.where(is_mask, 0, expected)
    return actual, expected


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """By the L2 norm. It is infinite for another shape, and where either is not finite."""
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = (array.astype(np.float64) for array in _without_masks(actual, expected))
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return math.inf
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1.0))


def _norms_and_peaks(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Without a copy, since the logits of a long text are large."""
    return np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)), np.maximum(rows.max(1), -rows.min(1))


def _by_row(errors: np.ndarray, sizes: np.ndarray, width: int, least_share: float) -> np.ndarray:
    """A row is measured against its own size, but against no less than that share of a typical row's."""
    least_share = least_share if width >= _FEWEST_VALUES else math.sqrt(_FEWEST_VALUES / width)
    return (errors / np.maximum(sizes, least_share * np.median(sizes[sizes > 0])))[sizes + errors > 0]


def _worst_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest relative error of the whole output, of one sample in its batch, or of one position."""
    if actual.shape != expected.shape or not expected.any():
        return relative_error(actual, expected)
    actual, expected = _without_masks(*np.atleast_2d(actual, expected))
    batch, width, dtype = len(expected), expected.shape[-1], np.result_type(expected, np.float32)
    actual, expected = (array.reshape(-1, width).astype(dtype, copy=False) for array in (actual, expected))
    with np.errstate(all="ignore"):
        (errors, gaps), (sizes, peaks) = _norms_and_peaks(actual - expected), _norms_and_peaks(expected)
    if not (np.isfinite(errors).all() and sizes.any()):
        return relative_error(actual, expected)
    whole = np.linalg.norm(errors) / np.linalg.norm(sizes)
    # Fills, such as -10,000, stand far above the real values and would hide their errors.
    if (peak := peaks.max()) >= 100:
        real = np.where(is_fill := np.abs(expected) > peak / 2, 0, expected).reshape(batch, -1, width)
        if 0 < np.abs(real).max() < peak / 16:
            return max(float(whole), _worst_error(np.where(is_fill, 0, actual).reshape(real.shape), real))
    sample_errors, sample_sizes = (np.linalg.norm(x.reshape(batch, -1), axis=1) for x in (errors, sizes))
    by_sample = _by_row(sample_errors, sample_sizes, expected.size // batch, 0.001)
    by_position = _by_row(errors, sizes, width, 1)
    # A pixel's channels lie in different rows, so single values count too.
    by_value = gaps / np.maximum(peaks, np.median(sizes[sizes > 0]) * math.sqrt(_FEWEST_VALUES / width))
    above_noise = _ABOVE_NOISE * np.percentile(by_position, 90, method="lower")
    outliers = *by_position[by_position > min(above_noise, _LOST)], *by_value[by_value > above_noise]
    return float(max(whole, by_sample.max(), np.median(by_position), *outliers))


def _error(actual: np.ndarray, expected: np.ndarray, metric: Metric | None) -> float:
    """For tokens, indices and flags, it is the share that differ. Bytes count as the pixels of an image."""
    if metric and expected.dtype.kind == "f":
        if not abs(same := float(metric(expected, expected))) < 1e-4:
            raise InputError(f"metric must return an error, which is 0 for equal outputs, not {same:g}")
        error = float(metric(actual, expected)) if (actual < math.inf).all() else math.inf
        return math.inf if math.isnan(error) else abs(error)
    if expected.dtype.kind == "f" or expected.dtype == np.uint8 or actual.shape != expected.shape:
        return _worst_error(actual, expected)
    differs = np.atleast_2d(actual != expected)
    return float(differs.reshape(len(differs), -1).mean(1).max()) if expected.size else 0.0


def compare_outputs(
    actual: Iterable[Outputs], expected: Iterable[Outputs], metric: Metric | None = None
) -> dict[str, float]:
    """Each output's worst error over the samples. It is infinite for an output that is missing."""
    errors: dict[str, float] = {}
    for ours, theirs in zip(actual, expected, strict=True):
        for name, reference in theirs.items():
            error = _error(ours[name], reference, metric) if name in ours else math.inf
            errors[name] = max(error, errors.get(name, 0.0))
    return errors


def changed_shapes(actual: Outputs, expected: Outputs) -> list[str]:
    return [
        f"the length of {name} changes, from the shape {list(theirs.shape)} to {list(actual[name].shape)}"
        for name, theirs in expected.items()
        if name in actual and actual[name].shape != theirs.shape
    ]


def without_padding(outputs: Outputs, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """With zeros at the positions that the attention mask among `inputs` marks as padding."""
    result, has_decoder = dict(outputs), inputs.get("decoder_input_ids") is not None
    for name, values in outputs.items():
        mask = inputs.get(
            "decoder_attention_mask" if has_decoder and "encoder" not in name else "attention_mask"
        )
        if not isinstance(mask, np.ndarray) or mask.ndim != 2 or not np.isin(mask, (0, 1)).all():
            continue
        axis = 2 if values.ndim == 4 else 1  # attention weights and caches have their heads first
        if values.ndim in (2, 3, 4) and (len(values), values.shape[axis]) == mask.shape and mask.any(1).all():
            result[name] = values.copy()
            np.moveaxis(result[name], axis, 1)[mask == 0] = 0
    return result


def require_finite(reference: Outputs) -> None:
    """Minus infinity is allowed, as in masked logits."""
    for name, values in reference.items():
        if values.dtype.kind == "f" and not (values < math.inf).all():
            raise InputError(f"output {name!r} is not finite even in float32; check the inputs")


def require_values(sizes: Iterable[int]) -> None:
    if not any(sizes):
        raise InputError("these inputs give only empty outputs, so there is nothing to compare; give others")
