"""What numba cannot say in Python: exact rounding, prefetches and shuffles. All of it is portable LLVM IR."""

from typing import Any

from llvmlite import ir
from nbutils.kernels.int8.scheme import TILE
from nbutils.kernels.numba_common import BYTE, FLOAT, SHORT, WORD, emit_prefetch, emit_widen, in_lanes
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 32

_AHEAD = 16384  # bytes: far enough to hide memory's latency


def _pointer(context: Any, builder: Any, kind: Any, array: Any, index: Any, lanes: int) -> Any:
    element = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
    return builder.bitcast(element, ir.VectorType(context.get_data_type(kind.dtype), lanes).as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(WORD, len(order))(order))


def _emit_larger(builder: Any, width: int, peak: Any, bits: Any) -> Any:
    magnitude = builder.and_(bits, bits.type(2 ** (width - 1) - 1))
    return builder.select(builder.icmp_signed(">", magnitude, peak), magnitude, peak)


def _emit_round(builder: Any, steps: Any) -> Any:
    floats, words = steps.type, in_lanes(WORD, steps)
    # Setting the last bit moves a tie, and nothing else, past the half: so ties go away from zero.
    nudged = builder.bitcast(builder.or_(builder.bitcast(steps, words), words(1)), floats)
    # A float32 of this size has no fraction, so the addition rounds, and leaves the integer in the low bits.
    shifted = builder.bitcast(builder.fadd(nudged, floats(1.5 * 2**23)), words)
    return builder.sub(shifted, words(0x4B400000))


@intrinsic
def is_finite(_typing: Any, magnitude: Any) -> Any:
    infinity = {types.uint32: 0x7F800000, types.uint16: 0x7F80, types.int16: 0x7C00}[magnitude]

    def emit(_context: Any, builder: Any, _signature: Any, given: Any) -> Any:
        return builder.icmp_signed("<", given[0], given[0].type(infinity))

    return types.boolean(magnitude), emit


@intrinsic
def larger(_typing: Any, peak: Any, bits: Any) -> Any:
    """The larger magnitude. Without their sign, floats sort as integers, with infinity and NaN last."""
    return bits(bits, bits), lambda _, builder, __, given: _emit_larger(builder, bits.bitwidth, *given)


@intrinsic
def round_half_away(_typing: Any, steps: Any) -> Any:
    return types.int32(types.float32), lambda _, builder, __, given: _emit_round(builder, *given)


@intrinsic
def round_and_scan(
    _typing: Any, weight: Any, values: Any, start: Any, count: Any, ahead: Any, divisor: Any
) -> Any:
    """Rounds `count` vectors of flat `weight` from `start`, and returns the peak of as many from `ahead`."""

    def emit(context: Any, builder: Any, _signature: Any, given: Any) -> Any:
        source, target, first, vectors, first_ahead, by = given
        width = weight.dtype.bitwidth
        peaks = cgutils.alloca_once_value(builder, ir.VectorType(ir.IntType(width), LANES)(0))
        lone = builder.insert_element(ir.VectorType(FLOAT, LANES)(0), by, WORD(0))
        divisors = _shuffle(builder, lone, lone, [0] * LANES)
        with cgutils.for_range(builder, vectors) as loop:
            offset = builder.mul(loop.index, loop.index.type(LANES))
            here = builder.add(first, offset)
            coming = _pointer(context, builder, weight, source, builder.add(first_ahead, offset), LANES)
            for line in range(_AHEAD, _AHEAD + LANES * width // 8, 64):
                emit_prefetch(builder, coming, here.type(line))
            peak = _emit_larger(builder, width, builder.load(peaks), builder.load(coming, align=1))
            builder.store(peak, peaks)
            bits = builder.load(_pointer(context, builder, weight, source, here, LANES), align=1)
            steps = builder.fdiv(emit_widen(context, builder, weight.dtype, bits), divisors)
            levels = builder.trunc(_emit_round(builder, steps), in_lanes(BYTE, steps))
            builder.store(levels, _pointer(context, builder, values, target, here, LANES), align=1)
        found = builder.load(peaks)
        kind = ir.FunctionType(found.type.element, [found.type])
        name = f"llvm.vector.reduce.umax.v{LANES}i{width}"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [found])

    return weight.dtype(weight, values, types.intp, types.intp, types.intp, types.float32), emit


@intrinsic
def round_four_rows(_typing: Any, x: Any, starts: Any, ahead: Any, divisors: Any, words: Any) -> Any:
    """Each of `words` gets the unsigned codes of one column of four rows, which begin at `starts` in `x`."""
    bits = words.dtype.bitwidth // 4

    def emit(context: Any, builder: Any, _signature: Any, given: Any) -> Any:
        source, firsts, bytes_ahead, by, target = given
        count = context.make_array(divisors)(context, builder, by).nitems
        with cgutils.for_range_slice(builder, count.type(0), count, count.type(16)) as (n, _):
            divisor = builder.load(_pointer(context, builder, divisors, by, n, 16), align=1)
            total = in_lanes(WORD, divisor)(sum(2 ** (bits - 1) << bits * place for place in range(4)))
            for place, first in enumerate(cgutils.unpack_tuple(builder, firsts)):
                here = _pointer(context, builder, x, source, builder.add(first, n), 16)
                emit_prefetch(builder, here, bytes_ahead)
                weights = emit_widen(context, builder, x.dtype, builder.load(here, align=1))
                levels = _emit_round(builder, builder.fdiv(weights, divisor))
                total = builder.add(total, builder.shl(levels, total.type(bits * place)))
            word = builder.trunc(total, in_lanes(SHORT, total)) if bits == 4 else total
            builder.store(word, _pointer(context, builder, words, target, n, 16), align=1)

    return types.void(x, starts, types.intp, divisors, words), emit


@intrinsic
def store_transposed(_typing: Any, words: Any, column: Any, out: Any, places: Any, offset: Any) -> Any:
    """Column c of the 16 rows of `words` goes to `out[places[c] + offset]`, for 16 columns from `column`.

    `out` must start on a cache line.
    """

    def emit(context: Any, builder: Any, _signature: Any, given: Any) -> Any:
        source, first, target, table, shift = given
        pitch = builder.extract_value(context.make_array(words)(context, builder, source).shape, 1)
        starts = [builder.add(first, builder.mul(pitch, pitch.type(row))) for row in range(16)]
        rows = [builder.load(_pointer(context, builder, words, source, at, 16), align=1) for at in starts]
        zips = [[half + i // 2 + 16 * (i % 2) for i in range(16)] for half in (0, 8)]
        for _ in range(4):  # four perfect shuffles transpose 16 × 16
            rows = [_shuffle(builder, rows[i], rows[i + 8], order) for i in range(8) for order in zips]
        found = builder.load(_pointer(context, builder, places, table, first, 16), align=1)
        for j, row in enumerate(rows):
            at = builder.add(builder.extract_element(found, WORD(j)), shift)
            place = _pointer(context, builder, out, target, at, 16)
            store = builder.store(row, place, align=2 * out.dtype.bitwidth)
            # These stores are scattered: past the cache, they save reading each line first.
            store.set_metadata("nontemporal", builder.module.add_metadata([WORD(1)]))

    return types.void(words, types.intp, out, places, types.intp), emit


@intrinsic
def store_sm80_tile(_typing: Any, values: Any, start: Any, out: Any, at: Any) -> Any:
    """Packs 64 of `values` into 16 words of `out`: words of 32 bits for int8, and of 16 for int4."""
    bits = out.dtype.bitwidth // 4
    per_half = 16 // bits
    order = [p - p % (8 * per_half) + p % per_half * 8 + p // per_half % 8 for p in range(TILE)]

    def emit(context: Any, builder: Any, _signature: Any, given: Any) -> Any:
        levels = builder.load(_pointer(context, builder, values, given[0], given[1], TILE), align=1)
        codes = builder.add(levels, levels.type(2 ** (bits - 1)))
        if bits == 8:
            tile = _shuffle(builder, codes, codes, order)
        else:
            low, high = (_shuffle(builder, codes, codes, order[nibble::2]) for nibble in (0, 1))
            tile = builder.or_(low, builder.shl(high, high.type(4)))
        target = _pointer(context, builder, out, given[2], given[3], 16)
        builder.store(tile, builder.bitcast(target, tile.type.as_pointer()), align=1)

    return types.void(values, types.intp, out, types.intp), emit
