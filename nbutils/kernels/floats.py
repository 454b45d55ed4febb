"""Converts between float32 and 16-bit floats in the numba kernels, because numba has no 16-bit floats.

Floats are passed as their bits, in the integer types of `CARRIERS`. The code is portable LLVM IR.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

CARRIERS = {"float32": np.uint32, "bfloat16": np.uint16, "float16": np.int16}
FLOAT, BYTE, SHORT, WORD = ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32)


def in_lanes(element: Any, like: Any) -> Any:
    """The type `element`, or a vector of it if `like` is a vector."""
    return ir.VectorType(element, like.type.count) if isinstance(like.type, ir.VectorType) else element


def _converts_float16(context: Any) -> bool:
    """Without the instruction, LLVM calls a helper that numba does not link."""
    triple, _, features = context.codegen().magic_tuple()
    return "+f16c" in features or triple.startswith(("arm64", "aarch64"))


def emit_widen(context: Any, builder: Any, carrier: Any, bits: Any) -> Any:
    floats, words = in_lanes(FLOAT, bits), in_lanes(WORD, bits)
    if carrier == types.uint32:
        return builder.bitcast(bits, floats)
    if carrier == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(bits, words), words(16)), floats)
    if _converts_float16(context):
        return builder.fpext(builder.bitcast(bits, in_lanes(ir.HalfType(), bits)), floats)
    # Shift the fields to their float32 positions. A multiplication then corrects the exponent's bias.
    moved = builder.and_(builder.shl(builder.sext(bits, words), words(13)), words(-0x70000001))
    special = builder.icmp_signed("==", builder.and_(moved, words(31 << 23)), words(31 << 23))
    moved = builder.select(special, builder.or_(moved, words(255 << 23)), moved)  # infinity and NaN
    return builder.fmul(builder.bitcast(moved, floats), floats(2.0**112))


@intrinsic
def widen(_typing: Any, bits: Any) -> Any:
    """Converts the bits of any float type to a float32."""
    return types.float32(bits), lambda context, builder, _, given: emit_widen(context, builder, bits, *given)


def _emit_float16_in_software(builder: Any, word: Any) -> Any:
    words, floats = word.type, in_lanes(FLOAT, word)
    size = builder.and_(word, words(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(size, words(13)), words(1))
    normal = builder.lshr(builder.add(size, builder.add(odd, words(0xFFF - (112 << 23)))), words(13))
    # One unit in the last place of 0.5 is float16's smallest step, so the addition does the rounding.
    tiny = builder.bitcast(builder.fadd(builder.bitcast(size, floats), floats(0.5)), words)
    bits = builder.sub(tiny, words(0x3F000000))
    for least, choice in ((113 << 23, normal), (143 << 23, words(0x7C00)), ((255 << 23) + 1, words(0x7E00))):
        bits = builder.select(builder.icmp_signed(">=", size, words(least)), choice, bits)
    return builder.or_(bits, builder.and_(builder.lshr(word, words(16)), words(0x8000)))


def emit_narrow(context: Any, builder: Any, carrier: Any, value: Any) -> Any:
    words, shorts = in_lanes(WORD, value), in_lanes(SHORT, value)
    word = builder.bitcast(value, words)
    if carrier == types.uint32:
        return word
    if carrier == types.uint16:
        odd = builder.and_(builder.lshr(word, words(16)), words(1))
        rounded = builder.add(word, builder.add(odd, words(0x7FFF)))
        return builder.trunc(builder.lshr(rounded, words(16)), shorts)
    if _converts_float16(context):
        return builder.bitcast(builder.fptrunc(value, in_lanes(ir.HalfType(), value)), shorts)
    return builder.trunc(_emit_float16_in_software(builder, word), shorts)


@intrinsic
def narrow(_typing: Any, value: Any, like: Any) -> Any:
    """Rounds a float32 to the float type of the array `like`, ties to even, and returns its bits."""

    def emit(context: Any, builder: Any, _signature: Any, given: Any) -> Any:
        return emit_narrow(context, builder, like.dtype, given[0])

    return like.dtype(types.float32, like), emit
