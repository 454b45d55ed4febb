"""Quantizes a CPU tensor with the numba loops, on as many threads as torch uses."""

from collections.abc import Callable

import numpy as np
import torch
from nbutils.kernels.floats import CARRIERS
from nbutils.kernels.int8 import numba_loops as loops
from nbutils.kernels.int8.layouts import arrange
from nbutils.kernels.int8.reference import scale_dtype
from nbutils.kernels.int8.scheme import TILE, Scheme
from nbutils.kernels.tensors import as_integers, dtype_name
from nbutils.kernels.threads import run_tasks, thread_count
from nbutils.kernels.vectors import aligned

_MIN_PER_THREAD = 2**21  # elements
_BLOCK = 2**21  # elements that are copied or packed at a time, while they are in the cache
_STRIP = 4096  # columns at a time: wide, because long sequential reads are faster


def _bits_of(tensor: torch.Tensor) -> np.ndarray:
    return as_integers(tensor).numpy().view(CARRIERS[dtype_name(tensor)])


def _in_threads(work: Callable[[int, int], None], weight: torch.Tensor, max_channels: int) -> None:
    """Calls `work(start, stop)` on equal ranges of output channels, which start at multiples of 16."""
    outputs = len(weight)
    threads = thread_count(min(weight.numel() // _MIN_PER_THREAD, outputs // 16))
    tasks = -(-outputs // (max_channels * threads)) * threads
    step = -(-outputs // (16 * tasks)) * 16
    run_tasks(lambda start: work(start, min(start + step, outputs)), range(0, outputs, step), threads)


def _words(out: np.ndarray, bits: int) -> np.ndarray:
    return out.reshape(-1).view(np.int32 if bits == 8 else np.int16)


def _by_rows(weight: torch.Tensor, out: np.ndarray, scale: np.ndarray, scheme: Scheme) -> None:
    source, (outputs, inputs), bits = _bits_of(weight), weight.shape, scheme.bits

    def work(start: int, stop: int) -> None:
        rows = np.ascontiguousarray(source[start:stop])
        values = out[start:stop] if scheme.layout == "plain" else np.empty(rows.shape, np.int8)
        loops.quantize_rows(rows, values, scale[start:stop], scheme.width(inputs), bits, scheme.may_clip)
        if scheme.layout == "sm80":
            loops.pack_rows_sm80(values, _words(out[start * bits // 8 : stop * bits // 8], bits))
        elif scheme.layout == "sm70":
            _pack_sm70(values, out, start, bits)

    needs_no_copy = scheme.layout == "plain" and weight.is_contiguous()
    _in_threads(work, weight, outputs if needs_no_copy else max(1, _BLOCK // inputs))


def _pack_sm70(values: np.ndarray, out: np.ndarray, start: int, bits: int) -> None:
    words = out.reshape(values.shape[1], -1).view(np.int32)
    loops.pack_rows_sm70(values, words[:, start * bits // 32 : (start + len(values)) * bits // 32], bits)


def _by_columns(weight: torch.Tensor, out: np.ndarray, scale: np.ndarray, scheme: Scheme) -> None:
    x, width, signed = _bits_of(weight.T), scheme.width(weight.shape[1]), scheme.layout != "sm80"
    order = torch.arange(TILE, device="cpu")
    if not signed:
        order = arrange(order.expand(4, TILE), scheme.bits, "sm80")[:TILE]
    values = aligned(weight.numel(), np.int8).reshape(weight.shape) if scheme.layout == "sm70" else out
    words = _words(values, 8 if signed else scheme.bits)

    def work(start: int, stop: int) -> None:
        loops.quantize_columns(
            x, start, stop - start, words, scale, width, scheme.bits, scheme.may_clip, order.numpy(), signed
        )
        if scheme.layout == "sm70":
            _pack_sm70(values[start:stop], out, start, scheme.bits)

    _in_threads(work, weight, _STRIP)


def quantize(weight: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    outputs, inputs = weight.shape
    out = aligned(scheme.stored_rows(outputs) * inputs, np.int8).reshape(-1, inputs)
    scale = weight.new_empty(outputs, scheme.groups(inputs), dtype=scale_dtype(weight, scheme))
    has_full_tiles = outputs % 16 == 0 and inputs % TILE == 0 and scheme.width(inputs) % TILE == 0
    run = _by_columns if has_full_tiles and weight.T.is_contiguous() else _by_rows
    run(weight, out, _bits_of(scale), scheme)
    return torch.from_numpy(out), scale
