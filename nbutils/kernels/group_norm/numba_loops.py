"""The numba loops that compute GroupNorm on the CPU.

A *span* is the contiguous memory whose statistics belong together: a group when planar, and a sample when
the channels are last. Spans are split into pieces, and each piece is one task for a thread.

Sums are kept in float64, of distances from the group's first value, the pivot. No value is further than
sqrt(n) deviations from its group's mean, so the one-pass variance loses no digit that float32 could hold.
"""

from typing import Any

import numpy as np
from nbutils.kernels.floats import widen
from nbutils.kernels.group_norm import numba_intrinsics as llvm
from nbutils.kernels.group_norm.numba_intrinsics import AHEAD, DEPTH, LANES
from nbutils.kernels.jit import start_job, take_tasks
from nbutils.kernels.vectors import aligned, pointer
from numba import carray, njit

SUM, SCALE = 1, 2
# The first five fields are addresses.
JOB = np.dtype(
    [(name, np.int64) for name in ("x", "out", "weight", "bias", "sums")]
    + [(name, np.int64) for name in ("spans", "size", "piece", "pieces", "channels", "groups", "width")]
    + [(name, np.int64) for name in ("channels_last", "silu", "stream", "steps")]
    + [("eps", np.float64)]
)

# Products may fuse with sums, but nothing is reordered: that would make (x - mean) * scale a cancellation.
_inlined = njit(forceinline=True, error_model="numpy", fastmath={"contract"})
_loop = njit(error_model="numpy", fastmath={"contract"})
f32 = np.float32


@_inlined
def _coefficients(mean: float, inverse: float, weight: Any, bias: Any) -> tuple[Any, Any, Any]:
    """y = (x - centre) * scale + shift. The shift compensates for rounding the mean to float32."""
    centre, scale = f32(mean), inverse * weight
    return centre, f32(scale), f32(bias - (mean - centre) * scale)


@_loop
def _add_rows(x: Any, columns: Any) -> None:
    """`columns` is [3, width]: the pivot of each column, and its running total and sum of squares."""
    width = columns.shape[1]
    block, done = DEPTH * width, 0
    while done + block <= len(x):
        ahead = done + max(block, AHEAD // x.itemsize)
        for column in range(0, width, LANES):
            llvm.add_tile(x, done + column, ahead + column * DEPTH, columns, column)
        done += block
    pivots, totals, squares = columns[0], columns[1], columns[2]
    for start in range(done, len(x), width):
        row = x[start : start + width]
        for i in range(len(row)):
            distance = widen(row[i]) - pivots[i]
            totals[i] += distance
            squares[i] += distance * distance


@_loop
def _scale_rows(x: Any, out: Any, table: Any, silu: int, stream: int) -> None:
    """`table` is [3, width], and repeats along `x`. The width is a multiple of LANES, or all of `x`."""
    width, vector_end, column = table.shape[1], len(x) // LANES * LANES, 0
    if stream and out.ctypes.data % 64 == 0:
        for at in range(0, vector_end, LANES):
            llvm.stream_vector(x, out, at, table, column, silu != 0)
            column = column + LANES if column + LANES < width else 0
    else:
        for at in range(0, vector_end, LANES):
            llvm.scale_vector(x, out, at, table, column, silu != 0)
            column = column + LANES if column + LANES < width else 0
    for at in range(vector_end, len(x)):
        llvm.scale_one(x, out, at, table, column + at - vector_end, silu != 0)


@_loop
def _sum_piece(job: Any, span: Any, piece: Any, columns: Any, sums: Any) -> None:
    """Fills `sums`, [groups in the span, 2]."""
    width = columns.shape[1]
    together = job.channels // job.groups if job.channels_last else width  # neighbouring columns of a group
    for first in range(0, width, together):
        columns[0, first : first + together] = widen(span[first // together % len(sums) * together])
    columns[1:] = sums[:] = 0.0
    _add_rows(piece, columns)
    for first in range(0, width, together):
        group = first // together % len(sums)
        for column in range(first, first + together):
            sums[group, 0] += columns[1, column]
            sums[group, 1] += columns[2, column]


@_inlined
def _group_moments(job: Any, pivot: Any, sums: Any, group: int) -> tuple[float, float]:
    """The mean, and the inverse of the standard deviation. `sums` is [pieces, groups in the span, 2]."""
    total = squares = 0.0
    for part in range(len(sums)):
        total, squares = total + sums[part, group, 0], squares + sums[part, group, 1]
    count = job.size // sums.shape[1]
    offset = total / count
    variance = np.maximum(squares / count - offset * offset, 0.0)
    return np.float64(widen(pivot)) + offset, 1 / np.sqrt(variance + job.eps)


@_loop
def _fill_table(job: Any, span: Any, sums: Any, weight: Any, bias: Any, table: Any) -> None:
    per_group = job.channels // job.groups
    for group in range(job.groups):
        mean, inverse = _group_moments(job, span[group * per_group], sums, group)
        for channel in range(group * per_group, (group + 1) * per_group):
            found = _coefficients(mean, inverse, weight[channel], bias[channel])
            for column in range(channel, table.shape[1], job.channels):
                table[0, column], table[1, column], table[2, column] = found


@_loop
def _scale_planes(
    job: Any, span: Any, out: Any, start: int, sums: Any, weight: Any, bias: Any, table: Any
) -> None:
    """One piece of a planar group. `weight` and `bias` begin at the group's first channel."""
    mean, inverse = _group_moments(job, span[0], sums, 0)
    positions, stop = job.size * job.groups // job.channels, min(job.size, start + job.piece)
    for channel in range(start // positions, -(-stop // positions)):
        run = slice(max(start, channel * positions), min(stop, (channel + 1) * positions))
        centre, scale, shift = _coefficients(mean, inverse, weight[channel], bias[channel])
        for column in range(table.shape[1]):
            table[0, column], table[1, column], table[2, column] = centre, scale, shift
        _scale_rows(span[run], out[run], table, job.silu, job.stream)


def normalize(argument: Any) -> None:
    """Sums or scales pieces until none is left. The type that `argument` points to is the type of x."""
    counters, job = start_job(argument, JOB)
    kind = carray(argument, 1).dtype
    x = carray(pointer(job.x), (job.spans, job.size), kind)
    out = carray(pointer(job.out), (job.spans, job.size), kind)
    weight = carray(pointer(job.weight), job.channels, f32)
    bias = carray(pointer(job.bias), job.channels, f32)
    shape = (job.spans, job.pieces, job.groups if job.channels_last else 1, 2)
    sums = carray(pointer(job.sums), shape, np.float64)
    columns = aligned(3 * job.width, np.float64).reshape(3, job.width)
    table = aligned(3 * job.width, f32).reshape(3, job.width)
    tasks, table_span = job.spans * job.pieces, -1
    for task in take_tasks(counters, tasks):
        # A second pass runs backwards, because the end of the first is still in the cache.
        span, part = divmod(task if job.steps & SUM else tasks - 1 - task, job.pieces)
        piece = slice(part * job.piece, (part + 1) * job.piece)
        if job.steps & SUM:
            _sum_piece(job, x[span], x[span, piece], columns, sums[span, part])
        if job.steps & SCALE and job.channels_last:
            if span != table_span:
                _fill_table(job, x[span], sums[span], weight, bias, table)
            table_span = span
            _scale_rows(x[span, piece], out[span, piece], table, job.silu, job.stream)
        elif job.steps & SCALE:
            first = span % job.groups * (job.channels // job.groups)
            start = part * job.piece
            _scale_planes(job, x[span], out[span], start, sums[span], weight[first:], bias[first:], table)
    llvm.fence()
