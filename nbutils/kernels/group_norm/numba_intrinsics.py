"""What numba cannot say in Python: addresses, an atomic counter, sums in registers, and streaming stores."""

import math
from typing import Any

from llvmlite import ir
from nbutils.kernels.numba_common import FLOAT, WORD, emit_narrow, emit_prefetch, emit_widen
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES, DEPTH = 32, 32  # the columns and the rows of a tile
AHEAD = 4096  # bytes: far enough to hide memory's latency


def _place(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])


@intrinsic
def pointer(_typing: Any, address: Any) -> Any:
    """From an integer, or from a pointer of another type."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        convert = builder.inttoptr if isinstance(address, types.Integer) else builder.bitcast
        return convert(given[0], context.get_value_type(signature.return_type))

    return types.voidptr(address), emit


@intrinsic
def claim(_typing: Any, counter: Any) -> Any:
    """Adds one to `counter[0]` atomically, and returns what it was."""

    def emit(context: Any, builder: Any, _signature: Any, given: Any) -> Any:
        place = context.make_array(counter)(context, builder, given[0]).data
        return builder.atomic_rmw("add", place, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), emit


@intrinsic
def fence(_typing: Any) -> Any:
    """Makes the streamed lines visible to other threads."""

    def emit(_context: Any, builder: Any, _signature: Any, _given: Any) -> Any:
        builder.fence("seq_cst")

    return types.void(), emit


@intrinsic
def add_tile(_typing: Any, x: Any, start: Any, width: Any, ahead: Any, sums: Any, column: Any) -> Any:
    """Adds a tile of `x`, whose rows are `width` apart, to `sums`: its pivots, totals and squares by column.

    Within the tile, distances are taken from its first row, in float32. As that row is one of only DEPTH,
    little can cancel. Meanwhile, as many elements are prefetched from `ahead`.
    """

    def emit(context: Any, builder: Any, _signature: Any, given: Any) -> Any:
        source, first, pitch, coming, table, at = given
        floats, doubles = ir.VectorType(FLOAT, LANES), ir.VectorType(ir.DoubleType(), LANES)
        carriers = ir.VectorType(context.get_data_type(x.dtype), LANES)

        def row(index: Any) -> Any:
            place = builder.bitcast(_place(context, builder, x, source, index), carriers.as_pointer())
            return emit_widen(context, builder, x.dtype, builder.load(place, align=1))

        own_pivot = row(first)
        total, square = (cgutils.alloca_once_value(builder, floats(0)) for _ in range(2))
        with cgutils.for_range(builder, pitch.type(DEPTH)) as loop:
            soon = builder.add(coming, builder.mul(loop.index, pitch.type(LANES)))
            for line in range(0, LANES * x.dtype.bitwidth // 8, 64):
                emit_prefetch(builder, _place(context, builder, x, source, soon), pitch.type(line))
            distance = builder.fsub(row(builder.add(first, builder.mul(loop.index, pitch))), own_pivot)
            builder.store(builder.fadd(builder.load(total), distance), total)
            builder.store(_emit_fused(builder, distance, distance, builder.load(square)), square)

        starts = (builder.add(at, builder.mul(pitch, pitch.type(part))) for part in range(3))
        places = [
            builder.bitcast(_place(context, builder, sums, table, s), doubles.as_pointer()) for s in starts
        ]
        pivot, totals, squares = (builder.load(place, align=8) for place in places)
        own_total, own_square = (builder.fpext(builder.load(part), doubles) for part in (total, square))
        gap = builder.fsub(builder.fpext(own_pivot, doubles), pivot)
        moved_total = builder.fadd(own_total, builder.fmul(gap, doubles(DEPTH)))
        moved_square = builder.fadd(own_square, builder.fmul(gap, builder.fadd(own_total, moved_total)))
        builder.store(builder.fadd(totals, moved_total), places[1], align=8)
        builder.store(builder.fadd(squares, moved_square), places[2], align=8)

    return types.void(x, types.intp, types.intp, types.intp, sums, types.intp), emit


def _emit_fused(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return builder.fadd(builder.fmul(a, b, flags=("contract",)), c, flags=("contract",))


def _emit_silu(builder: Any, y: Any) -> Any:
    """The C library's exp is not vectorised, so this takes exp(-y) as 2**n * exp(r), with |r| < 0.35."""
    floats, words, z = y.type, ir.VectorType(WORD, y.type.count), builder.fneg(y)
    for keep, bound in ((">", -87.0), ("<", 89.0)):  # at 89, 2**n is infinite, and the result is zero
        z = builder.select(builder.fcmp_ordered(keep, z, floats(bound)), z, floats(bound))
    magic = floats(1.5 * 2**23 + 127)  # adding it rounds, and leaves n + 127 in the low bits
    shifted = _emit_fused(builder, z, floats(1 / math.log(2)), magic)
    n, r = builder.fsub(shifted, magic), z
    for part in (0.693359375, math.log(2) - 0.693359375):  # the first is short, so its product is exact
        r = _emit_fused(builder, n, floats(-part), r)
    series = floats(1 / 720)
    for power in range(5, -1, -1):
        series = _emit_fused(builder, series, r, floats(1 / math.factorial(power)))
    two_to_n = builder.bitcast(builder.shl(builder.bitcast(shifted, words), words(23)), floats)
    return builder.fdiv(y, _emit_fused(builder, series, two_to_n, floats(1.0)))


def _scaler(lanes: int, streams: bool = False) -> Any:
    @intrinsic
    def scale(_typing: Any, x: Any, out: Any, at: Any, table: Any, column: Any, silu: Any) -> Any:
        """`lanes` results from `at`. `table` is [3, width]: each column's centre, scale and shift.

        A streamed store goes past the cache, which saves reading the line first. It must start on a line.
        """

        def emit(context: Any, builder: Any, _signature: Any, given: Any) -> Any:
            source, target, index, rows, first, with_silu = given
            carriers, floats = (
                ir.VectorType(context.get_data_type(x.dtype), lanes),
                ir.VectorType(FLOAT, lanes),
            )
            here, there = (
                builder.bitcast(_place(context, builder, x, array, index), carriers.as_pointer())
                for array in (source, target)
            )
            for line in range(0, lanes * x.dtype.bitwidth // 8 - 63, 64):
                emit_prefetch(builder, here, index.type(AHEAD + line))
            width = builder.extract_value(context.make_array(table)(context, builder, rows).shape, 1)
            starts = (builder.add(first, builder.mul(width, width.type(part))) for part in range(3))
            places = (_place(context, builder, table, rows, start) for start in starts)
            centre, factor, shift = (
                builder.load(builder.bitcast(p, floats.as_pointer()), align=4) for p in places
            )
            values = emit_widen(context, builder, x.dtype, builder.load(here, align=1))
            y = cgutils.alloca_once(builder, floats)
            builder.store(_emit_fused(builder, builder.fsub(values, centre), factor, shift), y)
            with builder.if_then(with_silu):
                builder.store(_emit_silu(builder, builder.load(y)), y)
            bits = emit_narrow(context, builder, x.dtype, builder.load(y))
            store = builder.store(bits, there, align=64 if streams else 1)
            if streams:
                store.set_metadata("nontemporal", builder.module.add_metadata([WORD(1)]))

        return types.void(x, out, types.intp, table, types.intp, types.boolean), emit

    return scale


scale_one, scale_vector, stream_vector = _scaler(1), _scaler(LANES), _scaler(LANES, streams=True)
