"""The numba loops of the quantized linear layer. Each task is a range of output channels."""

from typing import Any

import numpy as np
from nbutils.kernels.floats import narrow, widen
from nbutils.kernels.int8.linear import numba_tiles as tiles
from nbutils.kernels.int8.linear.numba_tiles import DEPTH, PANEL, PANEL_ROWS, ROWS, STEP, STRIPES
from nbutils.kernels.jit import start_job, take_tasks
from nbutils.kernels.vectors import aligned, pointer
from numba import carray, njit

# The float type is checked at run time, so that all three share one compilation.
FLOAT32, BFLOAT16, FLOAT16 = range(3)
# A job holds each tensor as its address. With experts, `outputs` counts those of one, and `ends` is int32.
_OF_WEIGHT = ("codes", "scale", "outputs", "inputs", "width", "scale_kind", "experts", "ends")
JOB = np.dtype([(name, np.int64) for name in (*_OF_WEIGHT, "out", "kind", "x", "bias", "rows", "threads")])
MIN_FOR_THREADS = 2**17  # multiplications
MANY_ROWS = 96  # from this many rows, dequantizing once is cheaper than for every tile
MANY_BFLOAT16_ROWS = 48  # the same, where the processor multiplies bfloat16. The weights are rounded to it
_HEIGHT, _SUMS = 256, 2**17  # rows and sums for each panel, sized to stay in the L2 cache
_PIECE = 2**20  # bytes of codes, for one row of x
_X_BYTES = 2**19  # of x at a time: it is read again for every tile, so it must stay in the L2 cache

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
def _copy(source: Any, target: Any) -> None:
    for i in range(len(source)):
        target[i] = source[i]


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
def _step(codes: Any) -> tuple[int, int]:
    """The inputs in a step and in a code, as `numba_tiles._step` gives them."""
    if codes.itemsize > 1:
        return tiles.WIDE_STEP, 2 * codes.itemsize
    return STEP, 1 if np.iinfo(codes.dtype).min else 2


@_loop
def _mode(job: Any, codes: Any) -> int:
    step, per_code = _step(codes)
    if per_code > 1 or job.width < job.inputs:
        return -(-job.width // step)
    in_pairs = tiles.HAS_PAIRS and job.kind == BFLOAT16 and job.rows > tiles.FEW_ROWS
    return tiles.IN_PAIRS if in_pairs else tiles.UNSCALED


@_loop
def _prepare_row(job: Any, row: int, x: Any, codes: Any) -> None:
    """Copies a row of x as float32 or as pairs of bfloat16, in the order in which the steps read it."""
    step, per_code = _step(codes)
    _read(job.x, job.kind, row * job.inputs, job.inputs, x)
    if job.inputs % step:
        last, overlap = job.inputs // step * step, -job.inputs % step // per_code * per_code
        for k in range(last + step - 1, last - 1, -1):
            x[k] = x[k - overlap] if last <= k - overlap < job.inputs else 0
    for at in range(0, job.inputs if per_code > 1 else 0, step):
        tiles.reorder_step(x, at, codes)
    for at in range(0, job.inputs if _mode(job, codes) == tiles.IN_PAIRS else 0, step):
        tiles.pair_step(x, at)


@_loop
def _finish(job: Any, sums: Any, row: int, start: int, count: int, scratch: Any) -> None:
    if job.bias:
        _read(job.bias, job.kind, start, count, scratch)
    for r in range(len(sums)):
        for n in range(count if job.bias else 0):
            sums[r, n] += scratch[n]
        _write(job.out, job.kind, (row + r) * job.outputs + start, count, sums[r])


@_loop
def _multiply_piece(job: Any, codes: Any, x: Any, row: int, start: int, sums: Any, scratch: Any) -> None:
    """`start` is the first channel, counted over all experts."""
    count, mode = min(sums.shape[1], job.outputs - start % job.outputs), _mode(job, codes)
    groups = -(-job.inputs // job.width) if mode > 0 else 0
    scales = carray(pointer(scratch.ctypes.data), (count, groups), f32)
    _read(job.scale, job.scale_kind, start * groups, scales.size, scratch)
    passes, own = -(-len(x) // ROWS), codes[start : start + count]
    stripe = -(-count // (2 * STRIPES if len(x) <= tiles.FEW_ROWS and _step(codes)[1] in (1, 4) else STRIPES))
    for n in range(stripe):
        for i in range(passes):  # equal sizes, so the last pass has more than FEW_ROWS rows
            top, bottom = i * len(x) // passes, (i + 1) * len(x) // passes
            tiles.multiply_tile(x[top:bottom], own, n, stripe, scales, mode, sums[top:])
    if not groups:
        _read(job.scale, job.scale_kind, start, count, scratch)
        for r in range(len(x)):
            for n in range(count):
                sums[r, n] *= scratch[n]
    _finish(job, sums[: len(x)], row, start % job.outputs, count, scratch)


@_loop
def _codes(argument: Any, job: Any) -> Any:
    """The type that `argument` points to is the type of the codes."""
    like, channels = carray(argument, 1), job.outputs * max(job.experts, 1)
    return carray(pointer(job.codes), (channels, -(-job.inputs // _step(like)[1])), like.dtype)


@_loop
def _rows_of(job: Any, block: int, height: int) -> tuple[int, int, int]:
    """A block's first row, the end of its rows, and its first channel. An expert's rows are one block."""
    if not job.experts:
        return block * height, min((block + 1) * height, job.rows), 0
    ends = carray(pointer(job.ends), job.experts, np.int32)
    return max(ends[block - 1], 0) if block else 0, min(ends[block], job.rows), block * job.outputs


def multiply(argument: Any) -> None:
    """For few rows: dequantizes each weight in a register, and multiplies it there."""
    counters, job = start_job(argument, JOB)
    codes = _codes(argument, job)
    step = _step(codes)[0]
    pitch = -(-job.inputs // step) * step + 16  # the extra line puts the rows in different cache sets
    work = codes.nbytes // job.experts if job.experts else codes.nbytes * job.rows
    turns = max(-(-work // (job.threads * _PIECE)), 1)
    # The channels of one task. Stripes of an odd count fall in different cache sets.
    piece = -(-job.outputs // (8 * job.threads * turns)) * 8 | 8
    row_bytes = pitch * (2 if _mode(job, codes) == tiles.IN_PAIRS else 4)
    blocks = 1 if job.experts else -(-job.rows // max(ROWS, _X_BYTES // (row_bytes * ROWS) * ROWS))
    height, pieces = -(-job.rows // blocks), -(-job.outputs // piece)
    memory = aligned(height * (pitch + piece) + piece * (2 + job.inputs // job.width), f32)
    sums = carray(pointer(memory[height * pitch :].ctypes.data), (height, piece), f32)
    prepared_row = -1
    for task in take_tasks(counters, (job.experts or -(-job.rows // height)) * pieces):
        row, end, first = _rows_of(job, task // pieces, height)
        if row < end:
            x = carray(pointer(memory.ctypes.data), (end - row, pitch), f32)
            for r in range(len(x) if row != prepared_row else 0):
                _prepare_row(job, row + r, x[r], codes)
            prepared_row, scratch = row, memory[height * (pitch + piece) :]
            _multiply_piece(job, codes, x, row, first + task % pieces * piece, sums, scratch)


@_loop
def _expand(job: Any, codes: Any, top: int, left: int, right: int, scales: Any, out: Any) -> None:
    """Dequantizes the channels from `top` and the inputs from `left` to `right` into `out`, as bits."""
    per_byte, groups, group = _step(codes)[1], -(-job.inputs // job.width), left // job.width
    count = -(-right // job.width) - group
    for n in range(min(len(out), job.outputs - top)):
        _read(job.scale, job.scale_kind, (top + n) * groups + group, count, scales)
        own, line, first = codes[top + n], out[n], left
        for i in range(count):
            stop = min((group + i + 1) * job.width, right)
            vector_end = first + (stop - first) // STEP * STEP * (first % per_byte == 0)
            for k in range(first, vector_end, STEP):
                tiles.expand_step(own, k >> per_byte - 1, scales[i], line, k - left)
            for k in range(vector_end, stop):
                level = np.int64(own[k]) if per_byte == 1 else (np.int64(own[k >> 1]) >> k % 2 * 4 & 15) - 8
                line[k - left] = narrow(f32(level) * scales[i], line)
            first = stop


@_loop
def _zeros(rows: int, columns: int) -> Any:
    memory = aligned(rows * columns, f32)
    for i in range(len(memory)):
        memory[i] = 0
    return memory.reshape((rows, columns))


@_loop
def _add_panels(job: Any, codes: Any, row: int, start: int, sums: Any, scratch: Any) -> None:
    rows, count = min(len(sums), job.rows - row), min(sums.shape[1], job.outputs - start)
    x, block, panel = _zeros(len(sums), tiles.PITCH), _zeros(PANEL, tiles.PITCH), _zeros(DEPTH, PANEL)
    # With pairs, each float32 slot holds two inputs.
    in_pairs = tiles.HAS_PAIRS and job.kind == BFLOAT16 and job.rows >= MANY_BFLOAT16_ROWS
    for left in range(0, job.inputs, DEPTH << in_pairs):
        right = min(left + (DEPTH << in_pairs), job.inputs)
        depth = (right - left + in_pairs) >> in_pairs
        for r in range(rows):
            first = (row + r) * job.inputs + left
            if in_pairs:
                x[r, depth - 1] = 0  # an odd count fills only half of the last slot
                _copy(carray(pointer(job.x + 2 * first), right - left, np.uint16), x[r].view(np.uint16))
            else:
                _read(job.x, job.kind, first, depth, x[r])
        for column in range(0, count, PANEL):
            if in_pairs:
                _expand(job, codes, start + column, left, right, scratch, block.view(np.uint16))
            else:
                _expand(job, codes, start + column, left, right, scratch, block.view(np.uint32))
            for n in range(0, PANEL, tiles.LANES):
                for k in range(0, depth, tiles.LANES):
                    tiles.transpose_square(block, n, k, panel)
            for r in range(0, rows, PANEL_ROWS):
                tiles.add_panel(x[r:], panel[:depth], sums[r:], column, in_pairs)
    _finish(job, sums[:rows], row, start, count, scratch)


def multiply_many(argument: Any) -> None:
    """For many rows: dequantizes a panel of weights once, into the cache, and uses it for all rows."""
    counters, job = start_job(argument, JOB)
    codes = _codes(argument, job)
    height = -(-job.rows // (-(-job.rows // _HEIGHT) * PANEL_ROWS)) * PANEL_ROWS
    turns = -(-job.outputs * height // (job.threads * _SUMS))
    piece = -(-job.outputs // (PANEL * job.threads * turns)) * PANEL
    pieces, scratch = -(-job.outputs // piece), np.empty(piece + 2 * DEPTH, f32)
    for task in take_tasks(counters, -(-job.rows // height) * pieces):
        row, start = task // pieces * height, task % pieces * piece
        _add_panels(job, codes, row, start, _zeros(height, piece), scratch)


def to_bfloat16(argument: Any) -> None:
    """Dequantizes the weights into `out`."""
    counters, job = start_job(argument, JOB)
    codes = _codes(argument, job)
    out, scales = carray(pointer(job.out), (job.outputs, job.inputs), np.uint16), np.empty(job.inputs, f32)
    for task in take_tasks(counters, -(-job.outputs // PANEL)):
        top = task * PANEL
        _expand(job, codes, top, 0, job.inputs, scales, out[top : top + PANEL])
