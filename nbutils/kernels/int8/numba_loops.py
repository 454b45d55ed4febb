"""The numba loops that quantize on the CPU. They do not import torch, so the converter starts quickly."""

from functools import partial
from typing import Any

import numpy as np
from nbutils.kernels.floats import narrow, widen
from nbutils.kernels.int8 import numba_intrinsics as llvm
from nbutils.kernels.int8.numba_intrinsics import LANES, larger
from nbutils.kernels.int8.scheme import TILE
from nbutils.kernels.jit import compiled
from numba import njit

_inlined = njit(forceinline=True, error_model="numpy")


@_inlined
def _choose_scale(peak_bits: Any, scale: Any, row: int, group: int, top: Any, may_clip: bool) -> Any:
    """Stores the scale. Returns what to divide by, and whether the result needs clipping."""
    peak = widen(peak_bits)
    peak = peak if np.isfinite(peak) else np.float32(np.inf)
    scale[row, group] = narrow(peak / top, scale)
    if peak == 0:
        return np.float32(1), False
    clips = peak / widen(scale[row, group]) >= top + np.float32(0.5)
    if clips and (scale[row, group] == 0 or not may_clip):
        scale[row, group] += 1
        clips = False
    return widen(scale[row, group]), clips


@_inlined
def _clipped_level(bits: Any, divisor: Any, top: Any) -> Any:
    return llvm.round_half_away(min(max(widen(bits) / divisor, -top), top))


@compiled
def quantize_rows(weight: Any, values: Any, scale: Any, width: int, bits: int, may_clip: bool) -> None:
    """Contiguous `[out, in]` to int8.

    One loop rounds a cached row and finds the peaks of the next row, so arithmetic overlaps with loads.
    """
    outputs, inputs = weight.shape
    source, target, top = weight.reshape(-1), values.reshape(-1), np.float32(2 ** (bits - 1) - 1)
    peaks = np.zeros(scale.shape[1], weight.dtype)
    for group in range(len(peaks)):
        peak, first_row = peaks[group], weight[0, group * width : (group + 1) * width]
        for k in range(len(first_row)):
            peak = larger(peak, first_row[k])
        peaks[group] = peak
    for n in range(outputs):
        ahead = inputs if n + 1 < outputs else 0
        for group in range(len(peaks)):
            divisor, clips = _choose_scale(peaks[group], scale, n, group, top, may_clip)
            start, size = n * inputs + group * width, min(width, inputs - group * width)
            vectors = 0 if clips else size // LANES
            peaks[group] = llvm.round_and_scan(source, target, start, vectors, start + ahead, divisor)
            for k in range(start + vectors * LANES, start + size):
                peaks[group] = larger(peaks[group], source[k + ahead])
                target[k] = _clipped_level(source[k], divisor, top)


@compiled
def pack_rows_sm80(values: Any, out: Any) -> None:
    """Contiguous int8 `[out, in]` to flat words of four values."""
    outputs, inputs = values.shape
    flat, together, tiles = values.reshape(-1), 8 // out.itemsize, inputs // TILE
    for n in range(outputs):
        first = n // together * together * tiles + n % together
        for tile in range(tiles):
            llvm.store_sm80_tile(flat, n * inputs + tile * TILE, out, 16 * (first + tile * together))


@compiled
def pack_rows_sm70(values: Any, out: Any, bits: int) -> None:
    """Int8 `[out, in]` to `[in, words]`, where a 32-bit word holds neighbouring outputs, even ones first."""
    per_word, inputs = 32 // bits, values.shape[1]
    words = np.empty(TILE, np.int32)
    for start in range(0, inputs, TILE):
        count = min(TILE, inputs - start)
        for word in range(out.shape[1]):
            words[:] = 0
            for n in range(per_word):
                row, shift = values[word * per_word + n, start:], n % 2 * 16 + n // 2 * bits
                for k in range(count):
                    words[k] |= (row[k] + (1 << bits - 1)) << shift
            for k in range(count):
                out[start + k, word] = words[k]


@_inlined
def _column_peaks(x: Any, first_row: int, last_row: int, start: int, count: int) -> Any:
    peaks = np.zeros(count, x.dtype)
    for k in range(first_row, last_row, 4):
        a, b, c, d = x[k, start:], x[k + 1, start:], x[k + 2, start:], x[k + 3, start:]
        for n in range(count):
            peaks[n] = larger(larger(larger(larger(peaks[n], a[n]), b[n]), c[n]), d[n])
    return peaks


@compiled
def quantize_columns(
    x: Any,
    start: int,
    count: int,
    out: Any,
    scale: Any,
    width: int,
    bits: int,
    may_clip: bool,
    order: Any,
    signed: bool,
) -> None:
    """`count` columns of contiguous `[in, out]`, transposed into flat words of four values.

    A column's peak is known only after its last row, so each group of rows is read twice.
    A tile's 64 inputs are stored in `order`: as plain int8 if `signed`, and otherwise for sm80.
    `in` and `width` are multiples of 64, and `count` of 16.
    """
    inputs, pitch = x.shape
    flat, field, together = x.reshape(-1), 2 * out.itemsize, 1 if signed else 16 // bits
    top, ahead = np.float32(2 ** (bits - 1) - 1), (order[4] - order[0]) * x.strides[0]
    columns = np.arange(start, start + count)
    places = 16 * (columns // together * together * (inputs // TILE) + columns % together)
    divisors, clips = np.empty(count, np.float32), np.empty(count, np.bool_)
    words = np.empty((16, count + 16), out.dtype)  # padded, so that its rows use different cache sets
    for first in range(0, inputs, width):
        last = min(first + width, inputs)
        peaks = _column_peaks(x, first, last, start, count)
        for n in range(count):
            divisors[n], clips[n] = _choose_scale(peaks[n], scale, start + n, first // width, top, may_clip)
        clipped: Any = np.flatnonzero(clips)
        for k in range(first, last, TILE):
            starts = (k + order) * pitch + start
            for w in range(16):
                four, word = starts[4 * w : 4 * w + 4], words[w]
                llvm.round_four_rows(flat, four, ahead, divisors, word)
                for n in clipped:
                    word[n] = 0
                    for place in range(4):
                        level = _clipped_level(flat[four[place] + n], divisors[n], top)
                        word[n] |= (level + (1 << field - 1)) << field * place
                for n in range(count if signed else 0):
                    word[n] ^= 0x80808080
            for n in range(0, count, 16):
                llvm.store_transposed(words, n, out, places, 16 * together * (k // TILE))


@partial(compiled, fastmath={"reassoc"})
def squared_sums(weight: Any, values: Any, scale: Any, width: int) -> tuple[float, float]:
    """The sums of the squared errors and of the squared weights."""
    errors = weights = 0.0
    for n in range(len(weight)):
        for group in range(scale.shape[1]):
            step = np.float64(widen(scale[n, group]))
            row, levels = weight[n, group * width : (group + 1) * width], values[n, group * width :]
            for k in range(len(row)):
                exact = np.float64(widen(row[k]))
                errors += (exact - levels[k] * step) ** 2
                weights += exact**2
    return errors, weights
