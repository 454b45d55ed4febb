"""LLVM intrinsics for GroupNorm: sums in registers, SiLU and non-temporal stores, which numba lacks."""

import math
from typing import Any

from llvmlite import ir
from nbutils.kernels.floats import FLOAT, WORD
from nbutils.kernels.vectors import INDEX, Array, emitted, fma
from numba.core import cgutils

LANES, DEPTH = 32, 32  # the columns and the rows of a tile
AHEAD = 4096  # bytes: far enough to hide memory's latency


@emitted()
def fence(builder: Any) -> None:
    """Makes the non-temporal stores visible to other threads."""
    builder.fence("seq_cst")


@emitted()
def add_tile(builder: Any, x: Array, start: Any, ahead: Any, sums: Array, column: Any) -> None:
    """Adds a tile of `x` to `sums`, which is as wide as a row of `x`: pivots, totals and squares by column.

    Within the tile, distances are taken from its first row, in float32. As that row is one of only DEPTH,
    cancellation is small. Meanwhile, as many elements are prefetched from `ahead`.
    """
    floats, doubles = ir.VectorType(FLOAT, LANES), ir.VectorType(ir.DoubleType(), LANES)
    own_pivot = x.load_floats(start, LANES)
    total, square = (cgutils.alloca_once_value(builder, floats(0)) for _ in range(2))
    with cgutils.for_range(builder, INDEX(DEPTH)) as loop:
        x.prefetch(builder.add(ahead, builder.mul(loop.index, INDEX(LANES))), LANES, INDEX(0))
        row = x.load_floats(builder.add(start, builder.mul(loop.index, sums.shape[1])), LANES)
        distance = builder.fsub(row, own_pivot)
        builder.store(builder.fadd(builder.load(total), distance), total)
        builder.store(fma(builder, distance, distance, builder.load(square)), square)

    places = [sums.index(row, column) for row in range(3)]
    pivot, totals, squares = (sums.load(place, LANES) for place in places)
    own_total, own_square = (builder.fpext(builder.load(part), doubles) for part in (total, square))
    gap = builder.fsub(builder.fpext(own_pivot, doubles), pivot)
    moved_total = builder.fadd(own_total, builder.fmul(gap, doubles(DEPTH)))
    moved_square = builder.fadd(own_square, builder.fmul(gap, builder.fadd(own_total, moved_total)))
    sums.store(places[1], builder.fadd(totals, moved_total))
    sums.store(places[2], builder.fadd(squares, moved_square))


def _emit_silu(builder: Any, y: Any) -> Any:
    """The C library's exp is not vectorised, so this takes exp(-y) as 2**n * exp(r), with |r| < 0.35."""
    floats, words, z = y.type, ir.VectorType(WORD, y.type.count), builder.fneg(y)
    for keep, bound in ((">", -87.0), ("<", 89.0)):  # at 89, 2**n is infinite, and the result is zero
        z = builder.select(builder.fcmp_ordered(keep, z, floats(bound)), z, floats(bound))
    magic = floats(1.5 * 2**23 + 127)  # adding it rounds, and leaves n + 127 in the low bits
    shifted = fma(builder, z, floats(1 / math.log(2)), magic)
    n, r = builder.fsub(shifted, magic), z
    for part in (0.693359375, math.log(2) - 0.693359375):  # the first is short, so its product is exact
        r = fma(builder, n, floats(-part), r)
    series = floats(1 / 720)
    for power in range(5, -1, -1):
        series = fma(builder, series, r, floats(1 / math.factorial(power)))
    two_to_n = builder.bitcast(builder.shl(builder.bitcast(shifted, words), words(23)), floats)
    return builder.fdiv(y, fma(builder, series, two_to_n, floats(1.0)))


def _scaler(lanes: int, stream_align: int = 0) -> Any:
    @emitted()
    def scale(builder: Any, x: Array, out: Array, at: Any, table: Array, column: Any, silu: Any) -> None:
        """`lanes` results from `at`. `table` is [3, width]: each column's centre, scale and shift."""
        x.prefetch(at, lanes, INDEX(AHEAD))
        centre, factor, shift = (table.load(table.index(row, column), lanes) for row in range(3))
        y = cgutils.alloca_once(builder, centre.type)
        builder.store(fma(builder, builder.fsub(x.load_floats(at, lanes), centre), factor, shift), y)
        with builder.if_then(silu):
            builder.store(_emit_silu(builder, builder.load(y)), y)
        out.store_floats(at, builder.load(y), stream_align)

    return scale


scale_one, scale_vector, stream_vector = _scaler(1), _scaler(LANES), _scaler(LANES, stream_align=64)
