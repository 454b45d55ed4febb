"""Compares a model's outputs with reference outputs. Every tool's verdict rests on this."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from nbutils.errors import InputError
from nbutils.report import Metric

Outputs = Mapping[str, np.ndarray]  # one sample's, by name
MASK_FILL = -8192  # libraries fill masks with -10,000, -65,504, -1e9 or the lowest float32
_FILLS_PAST_FLOAT16 = np.float32(-(10.0 ** np.arange(6, 31)))
_MIN_FILL = 32
_FEWEST_VALUES = 64  # fewer can be near zero by chance, so they are measured against this many typical ones
# Rounding has a long tail: in Whisper's healthy encoder, the worst position has up to 60 times the error
# that nine in ten stay under. So a single position counts only far above that, or if it has become zeros.
_ABOVE_NOISE, _ALWAYS_COUNTS = 100, 0.9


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


def _by_row(errors: np.ndarray, sizes: np.ndarray, width: int, min_ratio: float) -> np.ndarray:
    """A row is measured against its own size, but at least against `min_ratio` times a typical row's."""
    min_ratio = min_ratio if width >= _FEWEST_VALUES else math.sqrt(_FEWEST_VALUES / width)
    return errors / np.maximum(sizes, min_ratio * np.median(sizes[sizes > 0]))


def _smallest_fill(expected: np.ndarray) -> float:
    """Fills, such as -10,000, stand far above all other values. Infinite if there are none."""
    powers = np.flatnonzero(np.bincount(np.frexp(expected)[1].clip(0).ravel()))
    above_a_gap = powers[1:][(np.diff(powers) > 2) & (powers[1:] > math.log2(_MIN_FILL))]
    return 2.0 ** (above_a_gap[-1] - 1) if above_a_gap.size else math.inf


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
    whole = float(np.linalg.norm(errors) / np.linalg.norm(sizes))
    if peaks.max() >= _MIN_FILL and (fill := _smallest_fill(expected)) < math.inf:
        real = [np.where(np.abs(expected) < fill, x, 0).reshape(batch, -1, width) for x in (actual, expected)]
        if real[1].any():
            return max(whole, _worst_error(*real))
    sample_errors, sample_sizes = (np.linalg.norm(x.reshape(batch, -1), axis=1) for x in (errors, sizes))
    by_sample = _by_row(sample_errors, sample_sizes, expected.size // batch, 0.001)
    by_position = _by_row(errors, sizes, width, 1)
    # A pixel's channels lie in different rows, so single values count too.
    by_value = gaps / np.maximum(peaks, np.median(sizes[sizes > 0]) * math.sqrt(_FEWEST_VALUES / width))
    median, noise = np.percentile(by_position[sizes + errors > 0], (50, 90), method="lower")
    counts = (by_position > min(_ABOVE_NOISE * noise, _ALWAYS_COUNTS)) | ~actual.any(1)
    outliers = *by_position[counts], *by_value[by_value > _ABOVE_NOISE * noise]
    return float(max(whole, by_sample.max(), median, *outliers))


def _by_metric(actual: np.ndarray, expected: np.ndarray, metric: Metric) -> float:
    if (same := metric(expected, expected)) is None or np.ndim(same) or not abs(same) < 1e-4:
        raise InputError(f"metric must return one number, which is 0 for equal outputs, not {same!s:.40}")
    is_finite = (actual < math.inf).all() and (np.isfinite(actual).all() or not np.isfinite(expected).all())
    error = abs(float(metric(actual, expected))) if is_finite else math.inf
    return math.inf if math.isnan(error) else error


def _error(actual: np.ndarray, expected: np.ndarray, metric: Metric | None) -> float:
    """For tokens, indices and flags, it is the share that differ. Bytes count as the pixels of an image."""
    if metric and expected.dtype.kind == "f":
        return _by_metric(actual, expected, metric)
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
        if values.ndim in (3, 4) and (len(values), values.shape[axis]) == mask.shape and mask.any(1).all():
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
