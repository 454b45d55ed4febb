"""Vector loads, stores, shuffles and prefetches for the numba kernels, in portable LLVM IR."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
from llvmlite import ir
from nbutils.kernels.floats import BYTE, WORD, emit_narrow, emit_widen
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

INDEX = ir.IntType(64)


@register_jitable(forceinline=True, error_model="numpy")
def aligned(count: int, dtype: Any) -> np.ndarray:
    """Memory aligned to a cache line. NumPy asks Linux for huge pages, which torch does not by default."""
    memory = np.empty(count + 64, dtype)
    skip = (64 - np.int64(memory.ctypes.data % 64)) // memory.itemsize
    return memory[skip : skip + count]


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a × b + c, in one instruction where the processor has it."""
    return builder.fadd(builder.fmul(a, b, flags=("contract",)), c, flags=("contract",))


def shuffle(builder: Any, first: Any, second: Any, order: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(WORD, len(order))(list(order)))


def broadcast(builder: Any, value: Any, lanes: int) -> Any:
    lone = builder.insert_element(ir.VectorType(value.type, lanes)(0), value, WORD(0))
    return shuffle(builder, lone, lone, [0] * lanes)


def transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Transposes a square of vectors with log2(size) perfect shuffles."""
    size, half = len(rows), len(rows) // 2
    orders = [[first + i // 2 + size * (i % 2) for i in range(size)] for first in (0, half)]
    for _ in range(size.bit_length() - 1):
        rows = [shuffle(builder, rows[i], rows[i + half], order) for i in range(half) for order in orders]
    return rows


class Array:
    """A contiguous array during code generation. It takes flat indices, whatever its shape."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self._context, self._builder, self._dtype = context, builder, kind.dtype
        array = context.make_array(kind)(context, builder, value)
        self.data, self.shape = array.data, cgutils.unpack_tuple(builder, array.shape)
        self.bits: int = kind.dtype.bitwidth
        self.is_signed: bool = getattr(kind.dtype, "signed", True)

    def index(self, row: Any, column: Any) -> Any:
        """The flat index in a matrix. Each argument is a Python integer or an LLVM value."""
        row, column = (INDEX(i) if isinstance(i, int) else i for i in (row, column))
        return self._builder.add(self._builder.mul(row, self.shape[1]), column)

    def _place(self, index: Any, kind: Any) -> Any:
        return self._builder.bitcast(self._builder.gep(self.data, [index]), kind.as_pointer())

    def load(self, index: Any, lanes: int) -> Any:
        vector = ir.VectorType(self._context.get_data_type(self._dtype), lanes)
        return self._builder.load(self._place(index, vector), align=1)

    def load_floats(self, index: Any, lanes: int) -> Any:
        return emit_widen(self._context, self._builder, self._dtype, self.load(index, lanes))

    def store(self, index: Any, vector: Any, stream_align: int = 0) -> None:
        """With `stream_align`, the store is non-temporal: it bypasses the cache, and must be aligned."""
        store = self._builder.store(vector, self._place(index, vector.type), align=stream_align or 1)
        if stream_align:
            store.set_metadata("nontemporal", self._builder.module.add_metadata([WORD(1)]))

    def store_floats(self, index: Any, floats: Any, stream_align: int = 0) -> None:
        self.store(index, emit_narrow(self._context, self._builder, self._dtype, floats), stream_align)

    def prefetch(self, index: Any, lanes: int, bytes_ahead: Any, level: int = 2) -> None:
        """Prefetches the cache lines of `lanes` elements. An address beyond the array is harmless."""
        first = self._builder.gep(self._place(index, BYTE), [bytes_ahead])
        for line in range(0, lanes * self.bits // 8, 64):
            place = self._builder.gep(first, [INDEX(line)])
            call(self._builder, "llvm.prefetch.p0", ir.VoidType(), place, WORD(0), WORD(4 - level), WORD(1))


def emitted(returns: Any = types.void) -> Callable[[Any], Any]:
    """Lets a compiled loop call `function(builder, ...)`. Arrays arrive as `Array`, and integers as INDEX."""

    def decorate(function: Any) -> Any:
        @wraps(function)
        def typed(_typing: Any, *kinds: Any) -> Any:
            def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
                given = (
                    Array(context, builder, kind, value) if isinstance(kind, types.Array) else value
                    for kind, value in zip(kinds, values, strict=True)
                )
                return function(builder, *given)

            widened = (types.int64 if isinstance(kind, types.Integer) else kind for kind in kinds)
            return returns(*widened), emit

        return intrinsic(typed)

    return decorate


@emitted(types.voidptr)
def pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, cgutils.voidptr_t)


@emitted(types.int64)
def atomic_add(builder: Any, counters: Array, index: Any, amount: Any) -> Any:
    """Returns the value before the addition."""
    return builder.atomic_rmw("add", builder.gep(counters.data, [index]), amount, "monotonic")
