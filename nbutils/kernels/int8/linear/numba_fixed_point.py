"""int4 times 16-bit floats with AVX2, which turns int4 into floats too slowly, but multiplies integers fast.

A step of x becomes int16 times a power of two. That is exact for all but the step's smallest values, whose
error is at most 2**-15 of its largest. A step then holds the integers, and one vector each of the sums that
the codes' offset of 8 adds, and of the power of two.
"""

from functools import reduce
from typing import Any

from llvmlite import ir
from nbutils.kernels.floats import FLOAT, SHORT, WORD
from nbutils.kernels.vectors import INDEX, Array, broadcast, call, fma

_SHORTS, _WORDS, _FLOATS = ir.VectorType(SHORT, 16), ir.VectorType(WORD, 8), ir.VectorType(FLOAT, 8)
_STEP, _OFFSETS, _POWER = 64, 32, 40  # in floats


def _load(builder: Any, x: Array, at: Any, offset: int, kind: Any) -> Any:
    return builder.bitcast(x.load(builder.add(at, INDEX(offset)), 8), kind)


def _dot(builder: Any, levels: list[Any], x: Array, at: Any) -> Any:
    inputs = (_load(builder, x, at, 8 * nibble, _SHORTS) for nibble in range(4))
    pairs = zip(levels, inputs, strict=True)
    return reduce(builder.add, [call(builder, "llvm.x86.avx2.pmadd.wd", _WORDS, *pair) for pair in pairs])


def round_step(builder: Any, row: Array, at: Any) -> None:
    step, words = row.load(at, _STEP), ir.VectorType(WORD, _STEP)
    exponents = builder.and_(builder.bitcast(step, words), words(255 << 23))
    largest = call(builder, f"llvm.vector.reduce.umax.v{_STEP}i32", WORD, exponents)
    power = builder.sub(call(builder, "llvm.umax.i32", WORD, largest, WORD(15 << 23)), WORD(14 << 23))
    inverse = broadcast(builder, builder.bitcast(builder.sub(WORD(254 << 23), power), FLOAT), _STEP)
    # A float32 of this size has no fraction, so the addition rounds, and leaves the integer in the low bits.
    rounded = builder.bitcast(fma(builder, step, inverse, step.type(1.5 * 2**23)), words)
    row.store(at, builder.trunc(rounded, ir.VectorType(SHORT, _STEP)))
    row.store(builder.add(at, INDEX(_OFFSETS)), _dot(builder, [_SHORTS(8)] * 4, row, at))
    is_not_finite, nan = builder.icmp_unsigned("==", largest, WORD(255 << 23)), WORD(511 << 22)
    power = builder.select(is_not_finite, nan, power)
    row.store(builder.add(at, INDEX(_POWER)), broadcast(builder, power, 8))


def add_step(builder: Any, codes: Any, scale: Any, x: Array, at: Any, total: Any) -> Any:
    """`codes` is a step of one channel, as 16 words of four nibbles. `at` is the step's place in `x`."""
    levels = [builder.and_(builder.lshr(codes, _SHORTS(4 * nibble)), _SHORTS(15)) for nibble in range(4)]
    sums = builder.sub(_dot(builder, levels, x, at), _load(builder, x, at, _OFFSETS, _WORDS))
    floats = builder.fmul(builder.sitofp(sums, _FLOATS), _load(builder, x, at, _POWER, _FLOATS))
    return fma(builder, floats, scale, total)
