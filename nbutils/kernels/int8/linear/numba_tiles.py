"""The inner loops of the linear layer, in LLVM IR because numba cannot keep a tile in registers.

A *step* is the inputs of one loop iteration. Signed codes are int8. Unsigned ones are int4, read as bytes,
or as words where a group is long enough for the wider step. Words of 16 bits select `numba_fixed_point`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

from llvmlite import ir
from nbutils.kernels.floats import FLOAT, SHORT, WORD
from nbutils.kernels.int8.linear import numba_fixed_point as fixed_point
from nbutils.kernels.vectors import INDEX, Array, broadcast, call, emitted, fma, shuffle, transpose
from numba.core import cgutils
from numba.core.registry import cpu_target

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
STEP, WIDE_STEP = 32, 8 * LANES
# A tile's sums, its weights and a vector of x fill the registers: 32 with AVX-512, and else 16. Each of its
# channels comes from another *stripe* of the matrix, because several sequential reads are faster than one.
STRIPES, ROWS = (4, 6) if LANES == 16 else (2, 5)
FEW_ROWS = 2  # up to this many rows int8 is memory-bound, so it uses twice as many stripes
# For many rows, a *panel* of floats has PANEL channels and DEPTH inputs, for PANEL_ROWS rows at a time.
PANEL, DEPTH, PANEL_ROWS = (4 if LANES == 16 else 2) * LANES, 512, 6
PITCH = DEPTH + 16  # the extra line puts the rows in different cache sets
_AHEAD = 512  # bytes
# One instruction multiplies *pairs* of bfloat16, which holds any int8 exactly. That is twice as fast on AMD
# processors. No gain is known on Intel processors with AMX, which use their matrix units for many rows.
HAS_PAIRS = "+avx512bf16" in _FEATURES and "+amx-bf16" not in _FEATURES
HAS_FIXED_POINT = LANES == 8 and "+avx2" in _FEATURES
# A tile's *mode* is the number of steps in a group, or one of these, which apply the int8 scale afterwards.
UNSCALED, IN_PAIRS = 0, -1

_FLOATS, _WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(WORD, LANES)
_HALVES = ir.VectorType(SHORT, 2 * LANES)
_INTERLEAVED = [i // 2 + i % 2 * LANES for i in range(2 * LANES)]  # the shuffle order for two vectors


def _step(codes: Array) -> tuple[int, int]:
    """How many inputs a step has, and how many of them share a code."""
    return (WIDE_STEP, codes.bits // 4) if codes.bits > 8 else (STEP, 1 if codes.is_signed else 2)


def _levels(builder: Any, words: Any, nibble: int) -> Any:
    """One mask keeps the nibble, and an exponent at which it counts in ones: the float 2**n + nibble.

    That needs no conversion, and four nibbles share the instructions before it.
    """
    half, shift = divmod(4 * nibble, 16)
    filled = builder.or_(builder.lshr(words, _WORDS(16 * half)), _WORDS(0x7F800000))
    masked = builder.and_(filled, _WORDS(127 + 23 - shift << 23 | 15 << shift))
    return builder.fsub(builder.bitcast(masked, _FLOATS), _FLOATS(2.0 ** (23 - shift) + 8))


def _weights(builder: Any, codes: Array, at: Any, k: int, scale: Any) -> Any:
    """Floats `k` to `k + LANES` of the step whose codes begin `at`. With no `scale`, the integers."""
    step, per_code = _step(codes)
    nibble, code = divmod(k, step // per_code)
    stored = codes.load(builder.add(at, INDEX(code)), LANES)
    if codes.is_signed:
        levels = builder.sitofp(stored, _FLOATS)
        return levels if scale is None else builder.fmul(levels, scale)
    words = builder.zext(stored, _WORDS)
    if LANES == 16:  # a register holds a group's 16 possible weights, and a word's lowest nibble picks one
        table, nibbles = _FLOATS(list(range(-8, 8))), builder.lshr(words, _WORDS(4 * nibble))
        return call(builder, "llvm.x86.avx512.permvar.sf.512", _FLOATS, builder.fmul(table, scale), nibbles)
    levels = _levels(builder, words, nibble)
    return levels if scale is None else builder.fmul(levels, scale)


def _paired(builder: Any, first: Any, second: Any) -> Any:
    """Two vectors of floats as one of bfloat16, which is the upper half of each."""
    first, second = (builder.bitcast(floats, _HALVES) for floats in (first, second))
    return builder.bitcast(shuffle(builder, first, second, range(1, 4 * LANES, 2)), _FLOATS)


def _fma_pairs(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """llvmlite has no type for bfloat16. LLVM still takes the pairs as words."""
    pairs = (builder.bitcast(floats, _WORDS) for floats in (a, b))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, c, *pairs)


def _totals(builder: Any, vectors: list[Any]) -> Any:
    """One vector with the sum of each. Neighbours are added pairwise, so that the shuffles are shared."""
    count = len(vectors)
    while len(vectors) > 1 or vectors[0].type.count > count:
        lanes = vectors[0].type.count * min(2, len(vectors))
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [
            builder.fadd(*(shuffle(builder, *pair, range(i, lanes, 2)) for i in (0, 1))) for pair in pairs
        ]
    return vectors[0]


def _minimum(builder: Any, a: Any, b: Any) -> Any:
    return call(builder, "llvm.smin.i64", INDEX, a, b)


@contextmanager
def _steps(
    builder: Any, steps: Any, channels: list[Any], scales: Array | None, per_group: Any
) -> Iterator[Any]:
    """A loop over the steps, which yields each with its group's scale in every channel."""
    if scales is None:
        with cgutils.for_range(builder, steps) as loop:
            yield loop.index, [None] * len(channels)
        return
    with cgutils.for_range(builder, scales.shape[1]) as group:
        places = (builder.gep(scales.data, [scales.index(n, group.index)]) for n in channels)
        factors = [broadcast(builder, builder.load(place), LANES) for place in places]
        first = builder.mul(group.index, per_group)
        stop = _minimum(builder, builder.add(first, per_group), steps)
        with cgutils.for_range_slice(builder, first, stop, INDEX(1)) as (step, _):
            yield step, factors


def _multiply(
    builder: Any, rows: int, x: Array, codes: Array, channels: list[Any], steps: Any, in_pairs: bool
) -> list[Any]:
    count, per_code = _step(codes)
    span, add = (LANES, _fma_pairs) if in_pairs else (count, fma)  # of a step in x
    size, starts = INDEX(count // per_code), [codes.index(n, 0) for n in channels]
    sums = [[cgutils.alloca_once_value(builder, _FLOATS(0)) for _ in starts] for _ in range(rows)]
    with steps as (step, scales):
        # A last step that would be short overlaps the one before, where x is zero.
        at = _minimum(builder, builder.mul(step, size), builder.sub(codes.shape[1], size))
        places = [builder.add(start, at) for start in starts]
        for place in places:
            codes.prefetch(place, 1, INDEX(_AHEAD), level=1)
        for r, c in product(range(rows), range(len(channels))) if codes.bits == 16 else ():
            given = codes.load(places[c], 16), scales[c], x, x.index(r, builder.mul(step, INDEX(span)))
            builder.store(fixed_point.add_step(builder, *given, builder.load(sums[r][c])), sums[r][c])
        # Without a table, scaling a step's sum takes fewer instructions than scaling each weight.
        after = per_code in (2, 8) and LANES < 16 and rows == 1
        parts = [[cgutils.alloca_once_value(builder, _FLOATS(-0.0)) for _ in starts]] if after else sums
        for k in range(0, span, LANES) if codes.bits != 16 else ():
            pairs = zip(places, scales, strict=True)
            w = [_weights(builder, codes, place, k, None if after else scale) for place, scale in pairs]
            for c, place in enumerate(places if in_pairs else ()):
                w[c] = _paired(builder, w[c], _weights(builder, codes, place, LANES, None))
            column = builder.add(builder.mul(step, INDEX(span)), INDEX(k))
            inputs = [x.load(x.index(r, column), LANES) for r in range(rows)]
            for r, c in product(range(rows), range(len(channels))):
                builder.store(add(builder, w[c], inputs[r], builder.load(parts[r][c])), parts[r][c])
        for part, scale, total in zip(parts[0], scales, sums[0], strict=True) if after else ():
            builder.store(fma(builder, builder.load(part), scale, builder.load(total)), total)
    return [_totals(builder, list(map(builder.load, row))) for row in sums]


@emitted()
def multiply_tile(
    builder: Any, x: Array, codes: Array, first: Any, stripe: Any, scales: Array, mode: Any, out: Array
) -> None:
    """Multiplies up to ROWS rows of `x` by one channel of each stripe."""
    last, steps = builder.sub(codes.shape[0], INDEX(1)), builder.udiv(x.shape[1], INDEX(_step(codes)[0]))
    modes = (1, UNSCALED, IN_PAIRS)[: 2 + HAS_PAIRS if codes.is_signed else 1]
    for rows, known in product(range(1, ROWS + 1), modes):
        has_rows = builder.icmp_signed("==", x.shape[0], INDEX(rows))
        is_known = builder.icmp_signed("==", _minimum(builder, mode, INDEX(1)), INDEX(known))
        with builder.if_then(builder.and_(has_rows, is_known)):
            stripes = 2 * STRIPES if rows <= FEW_ROWS and _step(codes)[1] in (1, 4) else STRIPES
            offsets = (builder.mul(stripe, INDEX(c)) for c in range(stripes))
            channels = [_minimum(builder, builder.add(first, offset), last) for offset in offsets]
            loop = _steps(builder, steps, channels, scales if known > 0 else None, mode)
            totals = _multiply(builder, rows, x, codes, channels, loop, known == IN_PAIRS)
            for r, (c, n) in product(range(rows), enumerate(channels)):
                place = builder.gep(out.data, [out.index(r, n)])
                builder.store(builder.extract_element(totals[r], WORD(c)), place)


@emitted()
def reorder_step(builder: Any, row: Array, at: Any, codes: Array) -> None:
    """Puts a step of x in the order of `_weights`: the first nibble of every code, and then the second."""
    count, per_code = _step(codes)
    step = row.load(at, count)
    row.store(at, shuffle(builder, step, step, sorted(range(count), key=lambda k: k % per_code)))
    if codes.bits == 16:
        fixed_point.round_step(builder, row, at)


@emitted()
def pair_step(builder: Any, row: Array, at: Any) -> None:
    """Moves a step of x, as bfloat16, to the first half of its row."""
    parts = (row.load(builder.add(at, INDEX(k)), LANES) for k in (0, LANES))
    row.store(builder.lshr(at, INDEX(1)), _paired(builder, *parts))


@emitted()
def expand_step(builder: Any, codes: Array, at: Any, scale: Any, out: Array, place: Any) -> None:
    """Writes a step's weights as floats, in their original order."""
    codes.prefetch(at, STEP, builder.mul(codes.shape[0], INDEX(PANEL)))
    parts = [_weights(builder, codes, at, k, broadcast(builder, scale, LANES)) for k in range(0, STEP, LANES)]
    if HAS_PAIRS and out.bits == 16:  # one instruction rounds both
        bits = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, *parts[::-1])
        out.store(place, bits if codes.is_signed else shuffle(builder, bits, bits, _INTERLEAVED))
        return
    if not codes.is_signed:
        pairs = zip(parts, parts[len(parts) // 2 :], strict=False)
        parts = [shuffle(builder, even, odd, _INTERLEAVED) for even, odd in pairs]
    for i, part in enumerate(parts):
        out.store_floats(builder.add(place, INDEX(i * part.type.count)), part)


@emitted()
def transpose_square(builder: Any, block: Array, n: Any, k: Any, panel: Array) -> None:
    lines = [block.load(block.index(builder.add(n, INDEX(i)), k), LANES) for i in range(LANES)]
    for i, line in enumerate(transpose(builder, lines)):
        panel.store(panel.index(builder.add(k, INDEX(i)), n), line)


def _add_panel(builder: Any, x: Array, panel: Array, sums: Array, column: Any, add: Any) -> None:
    cells = list(product(range(PANEL_ROWS), range(0, PANEL, LANES)))
    held = {cell: cgutils.alloca_once_value(builder, _FLOATS(0)) for cell in cells}
    with cgutils.for_range(builder, panel.shape[0]) as (k, _):
        w = {c: panel.load(panel.index(k, c), LANES) for c in range(0, PANEL, LANES)}
        for r, c in cells:
            place = builder.gep(x.data, [builder.add(k, INDEX(r * PITCH))])
            value = broadcast(builder, builder.load(place), LANES)
            builder.store(add(builder, w[c], value, builder.load(held[r, c])), held[r, c])
    for r, c in cells:
        at = sums.index(r, builder.add(column, INDEX(c)))
        sums.store(at, builder.fadd(sums.load(at, LANES), builder.load(held[r, c])))


@emitted()
def add_panel(builder: Any, x: Array, panel: Array, sums: Array, column: Any, in_pairs: Any) -> None:
    """Adds PANEL_ROWS rows of `x`, [rows, PITCH], times `panel`, [inputs, PANEL], to `sums`."""
    with builder.if_else(in_pairs) as branches:
        for branch, add in zip(branches, (_fma_pairs if HAS_PAIRS else fma, fma), strict=True):
            with branch:
                _add_panel(builder, x, panel, sums, column, add)
