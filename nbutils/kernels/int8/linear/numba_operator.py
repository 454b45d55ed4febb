"""The loop for few rows as an operator that torch calls through its stable C interface, with no Python.

Between two layers the weights have emptied the caches, so a call through Python takes as long as the product
of a small layer. This operator checks nothing: `numba_backend` puts it into graphs, with checked arguments.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from nbutils.kernels.int8.linear.numba_loops import JOB, MIN_FOR_THREADS, multiply
from nbutils.kernels.jit import JOB_OFFSET, UNFINISHED_THREADS, c_function
from nbutils.kernels.tensors import LIBRARY
from nbutils.kernels.vectors import INDEX, aligned, emitted, pointer
from nbutils.torch_internals import LIBRARY_FILE
from numba import carray, types

# `extra` is the bias, or the experts' ends. The integers are fields of the job, and the index of the code.
LIBRARY.define(
    "_multiply(Tensor(a!) out, Tensor x, Tensor codes, Tensor scale, Tensor extra, int has_bias, "
    "int experts, int outputs, int inputs, int width, int scale_kind, int kind, int code) -> ()"
)
torch.library.register_fake("nbutils::_multiply", lambda *_: None)
_CODES = ("int8", "uint8", "uint16", "uint32")
_WORKERS = (ctypes.c_int64 * len(_CODES))()  # the loops' addresses, which differ in each process
_TORCH = ctypes.CDLL(LIBRARY_FILE)
binding.add_symbol("nbutils_workers", ctypes.addressof(_WORKERS))


def _address(name: str) -> Any:
    return ctypes.cast(getattr(_TORCH, name), ctypes.c_void_p).value


def _external(name: str, count: int) -> Any:
    binding.add_symbol(f"nbutils_{name}", _address(name))
    return types.ExternalFunction(f"nbutils_{name}", types.int32(*[types.int64] * count))


_data, _numel = _external("aoti_torch_get_data_ptr", 2), _external("aoti_torch_get_numel", 2)
_release = _external("aoti_torch_delete_tensor_object", 1)
_parallel, _max_threads = _external("GOMP_parallel", 4), _external("omp_get_max_threads", 0)


@emitted(types.int64)
def _worker(builder: Any, code: Any) -> Any:
    return builder.load(builder.gep(ir.GlobalVariable(builder.module, INDEX, "nbutils_workers"), [code]))


def _boxed(argument: Any) -> None:
    """Torch passes each argument as 64 bits, and the tensors for us to release."""
    stack, block = carray(argument, 13), aligned(JOB_OFFSET // 8 + 32, np.int64)
    job, found = carray(pointer(block.ctypes.data + JOB_OFFSET), 1, JOB)[0], block[-6:]
    for i in range(5):
        _data(stack[i], np.int64(found[i:].ctypes.data))
    _numel(stack[0], np.int64(found[5:].ctypes.data))
    job.out, job.x, job.codes, job.scale, job.ends = found[0], found[1], found[2], found[3], found[4]
    job.bias, job.experts, job.outputs, job.inputs = found[4] * stack[5], stack[6], stack[7], stack[8]
    job.width, job.scale_kind, job.kind, job.rows = stack[9], stack[10], stack[11], found[5] // stack[7]
    job.threads = _max_threads() if found[5] * job.inputs >= MIN_FOR_THREADS else 1
    block[0] = block[1] = 0
    _parallel(_worker(stack[12]), np.int64(block.ctypes.data), job.threads, 0)
    if block[UNFINISHED_THREADS]:  # this function cannot raise, so a loop that failed gives NaN
        carray(pointer(job.out), found[5] * (2 if job.kind else 4), np.uint8)[:] = 255
    for i in range(5):
        _release(stack[i])


@cache
def _register() -> None:
    library, kernel = ctypes.c_void_p(), ctypes.c_void_p(c_function(_boxed, "int64").address)
    _TORCH.aoti_torch_library_init_impl(b"nbutils", b"CPU", b"", 0, ctypes.byref(library))
    _TORCH.aoti_torch_library_impl(library, b"_multiply", kernel)


def prepare(code: str) -> int:
    """Compiles the loop for this type of code, and returns its index."""
    _register()
    _WORKERS[index := _CODES.index(code)] = c_function(multiply, code).address
    return index
