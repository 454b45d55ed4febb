"""The compiled CPU loops. Threads claim ranges of output channels from a shared counter."""

from functools import cache
from typing import Any

import numpy as np
from nbutils.kernels.floats import narrow, widen
from nbutils.kernels.int8.linear import numba_tiles as tiles
from nbutils.kernels.int8.linear.numba_tiles import ROWS, STEP, STRIPES
from nbutils.kernels.vectors import aligned, c_function, claim, pointer
from numba import carray, njit

# numba's disk cache notices changes to this file only. A test keeps this digest of the intrinsics current.
INTRINSICS_DIGEST = "66857ec610a3"

# The float types are told apart while running, so that they share one compilation.
FLOAT32, BFLOAT16, FLOAT16 = range(3)
# Threads are handed one pointer, so the arguments travel in a record. Tensors are there as addresses.
_SHARED = ("codes", "scale", "outputs", "inputs", "width", "scale_kind", "out", "kind")
PRODUCT = np.dtype([(name, np.int64) for name in (*_SHARED, "x", "bias", "rows", "threads")])
BLOCK = np.dtype([(name, np.int64) for name in (*_SHARED, "top", "bottom", "left", "right")])
_PIECE = 2**20  # bytes of codes, for one row of x
_X_BYTES = 2**19  # of x at a time: it is read again for every tile, so it must stay in the second cache

_loop = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
f32 = np.float32


@_loop
def _widen_all(bits: Any, floats: Any) -> None:
    for i in range(len(bits)):
        floats[i] = widen(bits[i])


@_loop
def _narrow_all(floats: Any, bits: Any) -> None:
    for i in range(len(bits)):
        bits[i] = narrow(floats[i], bits)


@_loop
def _read(address: int, kind: int, first: int, count: int, floats: Any) -> None:
    if kind == FLOAT32:
        _widen_all(carray(pointer(address + 4 * first), count, np.uint32), floats)
    elif kind == BFLOAT16:
        _widen_all(carray(pointer(address + 2 * first), count, np.uint16), floats)
    else:
        _widen_all(carray(pointer(address + 2 * first), count, np.int16), floats)


@_loop
def _write(address: int, kind: int, first: int, count: int, floats: Any) -> None:
    if kind == FLOAT32:
        _narrow_all(floats, carray(pointer(address + 4 * first), count, np.uint32))
    elif kind == BFLOAT16:
        _narrow_all(floats, carray(pointer(address + 2 * first), count, np.uint16))
    else:
        _narrow_all(floats, carray(pointer(address + 2 * first), count, np.int16))


@_loop
def _lay_out(job: Any, row: int, x: Any, per_byte: int) -> None:
    """A row of x as float32, in the order in which the steps meet it."""
    _read(job.x, job.kind, row * job.inputs, job.inputs, x)
    if job.inputs % STEP:
        last, overlap = job.inputs // STEP * STEP, -job.inputs % STEP // per_byte * per_byte
        for k in range(last + STEP - 1, last - 1, -1):
            x[k] = x[k - overlap] if last <= k - overlap < job.inputs else 0
    for at in range(0, job.inputs if per_byte == 2 else 0, STEP):
        tiles.evens_first(x, at)


@_loop
def _multiply_piece(job: Any, codes: Any, x: Any, row: int, start: int, sums: Any, spare: Any) -> None:
    count, groups = min(sums.shape[1], job.outputs - start), -(-job.inputs // job.width)
    scaled_last = groups == 1 and codes.shape[1] == job.inputs
    scales = carray(pointer(spare.ctypes.data), (count, 0 if scaled_last else groups), f32)
    _read(job.scale, job.scale_kind, start * groups, scales.size, spare)
    per_group, passes, own = -(-job.width // STEP), -(-len(x) // ROWS), codes[start : start + count]
    stripe = -(-count // STRIPES[min(len(x), ROWS) - 1])
    for n in range(stripe):
        for i in range(passes):  # even, so that every pass has as many stripes
            top, bottom = i * len(x) // passes, (i + 1) * len(x) // passes
            tiles.multiply_tile(x[top:bottom], own, n, stripe, scales, per_group, sums[top:])
    factors, bias = spare[:count], spare[count:]
    for n in range(count):
        factors[n], bias[n] = 1, 0
    if scaled_last:
        _read(job.scale, job.scale_kind, start, count, factors)
    if job.bias:
        _read(job.bias, job.kind, start, count, bias)
    for r in range(len(x)):
        totals = sums[r]
        for n in range(count):
            totals[n] = totals[n] * factors[n] + bias[n]
        _write(job.out, job.kind, (row + r) * job.outputs + start, count, totals)


@njit(inline="always")  # a record cannot be returned by reference
def _job(argument: Any, record: Any) -> Any:
    """`argument` points to a counter, and a record 64 bytes after it. Its type is that of the codes."""
    return carray(pointer(carray(argument, 1).ctypes.data + 64), 1, record)[0]


@_loop
def _unpack(argument: Any, job: Any) -> Any:
    start = carray(argument, 1)
    per_byte = 1 if np.iinfo(start.dtype).min else 2
    codes = carray(pointer(job.codes), (job.outputs, -(-job.inputs // per_byte)), start.dtype)
    return carray(pointer(start.ctypes.data), 1, np.int64), codes, per_byte


def multiply(argument: Any) -> None:
    """Turns each weight into a float in a register, and multiplies it there."""
    job = _job(argument, PRODUCT)
    counter, codes, per_byte = _unpack(argument, job)
    pitch = -(-job.inputs // STEP) * STEP + 16  # the extra line puts the rows in different cache sets
    turns = max(-(-codes.size * job.rows // (job.threads * _PIECE)), 1)
    piece = -(-job.outputs // (8 * job.threads * turns)) * 8  # channels that a thread claims
    blocks = -(-job.rows // max(ROWS, _X_BYTES // (4 * pitch * ROWS) * ROWS))
    height, pieces = -(-job.rows // blocks), -(-job.outputs // piece)
    memory = aligned(height * (pitch + piece) + piece * (2 + job.inputs // job.width), f32, 4)
    sums = carray(pointer(memory[height * pitch :].ctypes.data), (height, piece), f32)
    laid_out = -1
    while True:
        task = claim(counter)
        if task >= -(-job.rows // height) * pieces:
            return
        row = task // pieces * height
        x = carray(pointer(memory.ctypes.data), (min(height, job.rows - row), pitch), f32)
        for r in range(len(x) if row != laid_out else 0):
            _lay_out(job, row + r, x[r], per_byte)
        laid_out, spare = row, memory[height * (pitch + piece) :]
        _multiply_piece(job, codes, x, row, task % pieces * piece, sums, spare)


@njit(inline="always")  # a block's rows are so short that a call would count
def _expand_row(job: Any, codes: Any, per_byte: int, scales: Any, out: Any) -> None:
    first, stop = job.left, (job.left // job.width + 1) * job.width
    for scale in scales:
        stop = min(stop, job.right)
        whole = first + (stop - first) // STEP * STEP * (first % per_byte == 0)
        for k in range(first, whole, STEP):
            tiles.expand_step(codes, k >> per_byte - 1, scale, out, k - job.left)
        for k in range(whole, stop):
            level = np.int64(codes[k]) if per_byte == 1 else (np.int64(codes[k >> 1]) >> k % 2 * 4 & 15) - 8
            out[k - job.left] = narrow(f32(level) * scale, out)
        first, stop = stop, stop + job.width


def expand(argument: Any) -> None:
    """Writes a block of the weights to `out`, as float32 or bfloat16."""
    job = _job(argument, BLOCK)
    counter, codes, per_byte = _unpack(argument, job)
    groups, group, count = -(-job.inputs // job.width), job.left // job.width, job.right - job.left
    scales = np.empty(-(-job.right // job.width) - group, f32)
    while True:
        start = job.top + claim(counter) * 64
        if start >= job.bottom:
            return
        for n in range(start, min(start + 64, job.bottom)):
            _read(job.scale, job.scale_kind, n * groups + group, len(scales), scales)
            if job.kind == FLOAT32:
                words = carray(pointer(job.out + 4 * (n - job.top) * count), count, np.uint32)
                _expand_row(job, codes[n], per_byte, scales, words)
            else:
                halves = carray(pointer(job.out + 2 * (n - job.top) * count), count, np.uint16)
                _expand_row(job, codes[n], per_byte, scales, halves)


@cache
def worker(function: Any, bits: int) -> int:
    """The address of `multiply` or `expand` as a C function, which numba never unloads."""
    return c_function(function, np.int8 if bits == 8 else np.uint8).address
