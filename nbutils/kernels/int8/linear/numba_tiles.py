"""The inner loops, as LLVM IR: numba cannot keep a tile of vectors in registers.

A *step* is 32 inputs. Signed codes are int8, and unsigned ones int4, whose step gives its even inputs first.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

from llvmlite import ir
from nbutils.kernels.floats import FLOAT, WORD
from nbutils.kernels.vectors import INDEX, Array, call, emitted, fused, shuffle, spread
from numba.core import cgutils
from numba.core.registry import cpu_target

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
STEP = 32
# A tile's sums, a vector of each channel and one of x fill the registers: 32 with AVX-512, and else 16.
CHANNELS, ROWS = (4, 6) if LANES == 16 else (2, 5)

_FLOATS, _WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(WORD, LANES)


def _index(builder: Any, array: Array, row: Any, column: Any) -> Any:
    row, column = (INDEX(i) if isinstance(i, int) else i for i in (row, column))
    return builder.add(builder.mul(row, array.shape[1]), column)


def _step_bytes(codes: Array) -> int:
    return STEP if codes.is_signed else STEP // 2


def _weights(builder: Any, codes: Array, at: Any, k: int, scale: Any) -> Any:
    """Floats `k` to `k + LANES` of the step whose codes begin `at`. int8 may leave its scale for later."""
    stored = codes.load(builder.add(at, INDEX(k % _step_bytes(codes))), LANES)
    if codes.is_signed:
        levels = builder.sitofp(stored, _FLOATS)
        return levels if scale is None else builder.fmul(levels, scale)
    nibbles = builder.lshr(builder.zext(stored, _WORDS), _WORDS(4 * (k >= STEP // 2)))
    if LANES == 16:  # a register holds a group's 16 possible weights, and a nibble picks one
        table = builder.fmul(_FLOATS(list(range(-8, 8))), scale)
        return call(builder, "llvm.x86.avx512.permvar.sf.512", _FLOATS, table, nibbles)
    return builder.fmul(
        builder.sitofp(builder.sub(builder.and_(nibbles, _WORDS(15)), _WORDS(8)), _FLOATS), scale
    )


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


@contextmanager
def _steps(builder: Any, scales: Array | None, steps: Any, per_group: Any) -> Iterator[tuple[Any, list[Any]]]:
    """A loop over the steps, which yields each with its group's scale in every channel of the tile."""
    if scales is None:
        with cgutils.for_range(builder, steps) as loop:
            yield loop.index, [None] * CHANNELS
        return
    with cgutils.for_range(builder, scales.shape[1]) as group:
        places = (_index(builder, scales, c, group.index) for c in range(CHANNELS))
        factors = [spread(builder, builder.load(builder.gep(scales.data, [at])), LANES) for at in places]
        first = builder.mul(group.index, per_group)
        stop = _least(builder, builder.add(first, per_group), steps)
        with cgutils.for_range_slice(builder, first, stop, INDEX(1)) as (step, _):
            yield step, factors


def _least(builder: Any, a: Any, b: Any) -> Any:
    return call(builder, "llvm.smin.i64", INDEX, a, b)


def _multiply(builder: Any, rows: int, x: Array, codes: Array, channel: Any, steps: Any) -> list[list[Any]]:
    size, last = _step_bytes(codes), builder.sub(codes.shape[0], INDEX(1))
    starts = [
        _index(builder, codes, _least(builder, builder.add(channel, INDEX(c)), last), 0)
        for c in range(CHANNELS)
    ]
    following = _index(builder, codes, builder.add(channel, INDEX(CHANNELS)), 0)
    sums = [[cgutils.alloca_once_value(builder, _FLOATS(0)) for _ in starts] for _ in range(rows)]
    with steps as (step, scales):
        # The next tile's codes travel from memory while this one's are multiplied.
        codes.prefetch(following, CHANNELS * size, builder.mul(step, INDEX(CHANNELS * size)))
        # A last step that would be short overlaps the one before, where x is zero.
        at = _least(builder, builder.mul(step, INDEX(size)), builder.sub(codes.shape[1], INDEX(size)))
        for k in range(0, STEP, LANES):
            w = [
                _weights(builder, codes, builder.add(s, at), k, f)
                for s, f in zip(starts, scales, strict=True)
            ]
            column = builder.add(builder.mul(step, INDEX(STEP)), INDEX(k))
            inputs = [x.load(_index(builder, x, r, column), LANES) for r in range(rows)]
            for r, c in product(range(rows), range(CHANNELS)):
                builder.store(fused(builder, w[c], inputs[r], builder.load(sums[r][c])), sums[r][c])
    return sums


@emitted()
def multiply_tile(
    builder: Any, x: Array, codes: Array, channel: Any, scales: Array, per_group: Any, out: Array, column: Any
) -> None:
    """Up to ROWS rows of `x` by CHANNELS channels. `scales` is theirs, or empty if they are applied later."""
    steps = builder.udiv(x.shape[1], INDEX(STEP))
    is_scaled = builder.icmp_signed(">", scales.shape[1], INDEX(0))
    for rows, own in product(range(1, ROWS + 1), (scales, None) if codes.is_signed else (scales,)):
        has_rows = builder.icmp_signed("==", x.shape[0], INDEX(rows))
        with builder.if_then(builder.and_(has_rows, is_scaled if own else builder.not_(is_scaled))):
            sums = _multiply(builder, rows, x, codes, channel, _steps(builder, own, steps, per_group))
            for r, row in enumerate(sums):
                out.store(_index(builder, out, r, column), _totals(builder, list(map(builder.load, row))))


@emitted()
def evens_first(builder: Any, row: Array, at: Any) -> None:
    """Puts a step of x in int4's order."""
    step = row.load(at, STEP)
    row.store(at, shuffle(builder, step, step, [*range(0, STEP, 2), *range(1, STEP, 2)]))


@emitted()
def expand_step(builder: Any, codes: Array, at: Any, scale: Any, out: Array, place: Any) -> None:
    """Writes a step's weights as floats, in their own order."""
    codes.prefetch(at, STEP, builder.mul(codes.shape[0], INDEX(8)))  # eight channels on
    parts = [_weights(builder, codes, at, k, spread(builder, scale, LANES)) for k in range(0, STEP, LANES)]
    if not codes.is_signed:
        order = [i // 2 + i % 2 * LANES for i in range(2 * LANES)]
        pairs = zip(parts, parts[len(parts) // 2 :], strict=False)
        parts = [shuffle(builder, even, odd, order) for even, odd in pairs]
    for i, part in enumerate(parts):
        out.store_floats(builder.add(place, INDEX(i * part.type.count)), part)
