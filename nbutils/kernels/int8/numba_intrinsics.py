"""LLVM intrinsics for the quantizer: exact rounding, prefetches and shuffles, which numba lacks."""

from typing import Any

from llvmlite import ir
from nbutils.kernels.floats import BYTE, SHORT, WORD, in_lanes
from nbutils.kernels.int8.scheme import TILE
from nbutils.kernels.vectors import INDEX, Array, broadcast, call, emitted, shuffle, transpose
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 32

_AHEAD = 16384  # bytes: far enough to hide memory's latency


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
def larger(_typing: Any, peak: Any, bits: Any) -> Any:
    """The larger magnitude. Without their sign, floats sort as integers, with infinity and NaN last."""
    return bits(bits, bits), lambda _, builder, __, given: _emit_larger(builder, bits.bitwidth, *given)


round_half_away = emitted(types.int32)(_emit_round)


@emitted(types.int64)
def round_and_scan(
    builder: Any, weight: Array, values: Array, start: Any, count: Any, ahead: Any, divisor: Any
) -> Any:
    """Rounds `count` vectors of `weight` from `start`, and returns the peak of as many from `ahead`."""
    peaks = cgutils.alloca_once_value(builder, ir.VectorType(ir.IntType(weight.bits), LANES)(0))
    divisors = broadcast(builder, divisor, LANES)
    with cgutils.for_range(builder, count) as loop:
        offset = builder.mul(loop.index, INDEX(LANES))
        here, coming = builder.add(start, offset), builder.add(ahead, offset)
        weight.prefetch(coming, LANES, INDEX(_AHEAD))
        peak = _emit_larger(builder, weight.bits, builder.load(peaks), weight.load(coming, LANES))
        builder.store(peak, peaks)
        steps = builder.fdiv(weight.load_floats(here, LANES), divisors)
        values.store(here, builder.trunc(_emit_round(builder, steps), in_lanes(BYTE, steps)))
    name = f"llvm.vector.reduce.umax.v{LANES}i{weight.bits}"
    return builder.zext(call(builder, name, ir.IntType(weight.bits), builder.load(peaks)), INDEX)


@emitted()
def round_four_rows(builder: Any, x: Array, starts: Array, ahead: Any, divisors: Array, words: Array) -> None:
    """Each of `words` gets the unsigned codes of one column of four rows, which begin at `starts` in `x`."""
    bits, firsts = words.bits // 4, starts.load(INDEX(0), 4)
    with cgutils.for_range_slice(builder, INDEX(0), divisors.shape[0], INDEX(16)) as (n, _):
        divisor = divisors.load(n, 16)
        total = in_lanes(WORD, divisor)(sum(2 ** (bits - 1) << bits * place for place in range(4)))
        for place in range(4):
            here = builder.add(builder.extract_element(firsts, WORD(place)), n)
            x.prefetch(here, 16, ahead)
            levels = _emit_round(builder, builder.fdiv(x.load_floats(here, 16), divisor))
            total = builder.add(total, builder.shl(levels, total.type(bits * place)))
        words.store(n, builder.trunc(total, in_lanes(SHORT, total)) if bits == 4 else total)


@emitted()
def store_transposed(builder: Any, words: Array, column: Any, out: Array, places: Array, offset: Any) -> None:
    """Column c of the 16 rows of `words` goes to `out[places[c] + offset]`, for 16 columns from `column`.

    These stores are scattered, so they are non-temporal: `out` must start on a cache line.
    """
    rows = [words.load(words.index(r, column), 16) for r in range(16)]
    found = places.load(column, 16)
    for j, row in enumerate(transpose(builder, rows)):
        out.store(
            builder.add(builder.extract_element(found, WORD(j)), offset), row, stream_align=2 * out.bits
        )


@emitted()
def store_sm80_tile(builder: Any, values: Array, start: Any, out: Array, at: Any) -> None:
    """Packs 64 of `values` into 16 words of `out`: words of 32 bits for int8, and of 16 for int4."""
    bits, levels = out.bits // 4, values.load(start, TILE)
    per_half = 16 // bits
    order = [p - p % (8 * per_half) + p % per_half * 8 + p // per_half % 8 for p in range(TILE)]
    codes = builder.add(levels, levels.type(2 ** (bits - 1)))
    if bits == 8:
        out.store(at, shuffle(builder, codes, codes, order))
    else:
        low, high = (shuffle(builder, codes, codes, order[nibble::2]) for nibble in (0, 1))
        out.store(at, builder.or_(low, builder.shl(high, high.type(4))))
