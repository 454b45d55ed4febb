import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import nbutils
import pytest
import torch
from hypothesis import given, settings, strategies as st
from nbutils.kernels.int8.linear import numba_backend, reference
from nbutils.kernels.int8.linear.numba_tiles import HAS_PAIRS
from torch.utils._python_dispatch import TorchDispatchMode

from tests.devices import GPUS
from tests.helpers import python
from tests.kernels.int8.backends import DTYPES, Backend, every_dtype, random_matrix

NUMBA = Backend("numba", "cpu")
COMPILED = [NUMBA, *(Backend("triton", device) for device in GPUS)]
SCHEMES = [(8, None), (8, 32), (8, 7), (4, None), (4, 64), (4, 32), (4, 7), (4, 1000)]


def product(backend, x, weight, bias=None):
    weight = replace(weight, values=weight.values.to(backend.device), scale=weight.scale.to(backend.device))
    bias = None if bias is None else bias.to(backend.device)
    return nbutils.quantized_linear(x.to(backend.device), weight, bias, backend=backend.name).cpu()


def assert_right(found, x, weight, bias=None):
    """Within float32's error in the sum, and one rounding of the result."""
    floats = weight.dequantize(torch.float64)
    exact = torch.nn.functional.linear(x.double(), floats, None if bias is None else bias.double())
    weights_round = (
        x.dtype is torch.bfloat16 and numba_backend._HAS_AMX | HAS_PAIRS and x[..., 0].numel() >= 48
    )
    allowed = (2**-8 if weights_round else 2e-6) * (x.double().abs() @ floats.abs().T)
    allowed += exact.abs() * torch.finfo(x.dtype).eps * 0.51 + 1e-7
    assert (found.shape, found.dtype) == (exact.shape, x.dtype)
    assert ((found.double() - exact).abs() <= allowed).all()


def check(backend, rows, outputs, inputs, bits, group_size, dtype, scale_dtype=None, biased=True):
    floats = random_matrix(outputs, inputs, scale_dtype or dtype) + 0.3
    weight = nbutils.quantize(floats, bits=bits, group_size=group_size, backend="torch")
    x = random_matrix(rows, inputs, dtype, seed=1) + 0.5
    bias = random_matrix(1, outputs, dtype, seed=2)[0] if biased else None
    assert_right(product(backend, x, weight, bias), x, weight, bias)


@every_dtype
@pytest.mark.parametrize(("bits", "group_size"), SCHEMES)
def test_equals_the_float64_product(backend, bits, group_size, dtype):
    for rows in (1, 7, 100):
        check(backend, rows, 19, 101, bits, group_size, dtype)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.integers(1, 20) | st.integers(90, 110),
    st.integers(1, 300),
    st.integers(1, 1300),
    st.sampled_from([8, 4]),
    st.sampled_from([None, None, 32, 64, 96, 128, 1, 33, 500]),
    st.sampled_from(DTYPES),
    st.sampled_from(DTYPES),
    st.booleans(),
)
def test_any_shape(rows, outputs, inputs, bits, group_size, dtype, scale_dtype, biased):
    check(NUMBA, rows, outputs, inputs, bits, group_size, dtype, scale_dtype, biased)


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(40, 37, 11008), (530, 2500, 300), (1, 9000, 64), (1, 37, 11008)]
)
@pytest.mark.parametrize(("bits", "group_size"), [(8, None), (4, 128)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("compiled", COMPILED, ids=lambda backend: backend.name)
def test_work_of_many_blocks(compiled, rows, outputs, inputs, bits, group_size, dtype):
    check(compiled, rows, outputs, inputs, bits, group_size, dtype)


@pytest.mark.parametrize(("bits", "group_size"), SCHEMES)
@pytest.mark.parametrize("rows", [5, 2051])
@pytest.mark.parametrize("compiled", COMPILED, ids=lambda backend: backend.name)
def test_bfloat16_meets_each_weight_once(compiled, bits, group_size, rows):
    """Exact, since a sum's tolerance could hide one lost input of an odd count."""
    weight = nbutils.quantize(random_matrix(70, 2051, torch.bfloat16), bits=bits, group_size=group_size)
    x = torch.eye(2051, dtype=torch.bfloat16)[-rows:]
    assert product(compiled, x, weight).equal(weight.dequantize().T[-rows:])


@pytest.mark.parametrize(("bits", "group_size"), SCHEMES)
def test_blocks_of_bfloat16_for_a_cpu_with_amx(monkeypatch, bits, group_size):
    monkeypatch.setattr(numba_backend, "_HAS_AMX", True)
    weight = nbutils.quantize(random_matrix(130, 900, torch.bfloat16), bits=bits, group_size=group_size)
    x = random_matrix(64, 900, torch.bfloat16)
    expected = torch.nn.functional.linear(x, weight.dequantize())
    torch.testing.assert_close(nbutils.quantized_linear(x, weight), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [1, 3, 100])
def test_sums_are_float32(backend, dtype, rows):
    """In 16 bits, the sum of the integers would stall or overflow."""
    weight = nbutils.quantize(torch.full((2, 4096), 127 / 2**12))
    assert (product(backend, torch.ones(rows, 4096, dtype=dtype), weight) == 127).all()


def test_any_leading_shape_and_stride(backend):
    weight, whole = nbutils.quantize(random_matrix(9, 40)), random_matrix(120, 80, seed=1)
    bias = whole[:9, 0]
    views = whole[0, :40], whole[:6, ::2].view(2, 1, 3, 40), whole[:40].T, whole[3, 1:41].expand(2, 5, 40)
    for x in (*views, whole[:0, :40], whole[:2, None, :40][:, :0], (whole[:2, :40] * 1j).conj().imag):
        assert_right(product(backend, x, weight, bias), x, weight, bias)


@pytest.mark.parametrize(("outputs", "inputs"), [(0, 40), (3, 0)])
def test_empty_weights(backend, outputs, inputs):
    weight, bias = nbutils.quantize(torch.ones(outputs, inputs)), torch.ones(outputs)
    assert product(backend, torch.ones(2, inputs), weight, bias).equal(bias.expand(2, -1))


@every_dtype
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("rows", [3, 100])
def test_nan_and_infinity_stay_in_their_rows(backend, dtype, bits, rows):
    weight, x = nbutils.quantize(torch.ones(5, 45), bits=bits), torch.ones(rows, 45, dtype=dtype)
    x[0, 44], x[1, 20] = torch.nan, torch.inf
    found = product(backend, x, weight)
    assert found[0].isnan().all() and found[1].isposinf().all() and found[2:].isfinite().all()


def test_gradients_of_x_and_the_bias(backend):
    weight = nbutils.quantize(random_matrix(21, 70), bits=4, group_size=32)
    x, bias = random_matrix(5, 70).requires_grad_(), torch.ones(21, requires_grad=True)
    results = product(backend, x, weight, bias), torch.nn.functional.linear(x, weight.dequantize(), bias)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().mean(), (x, bias)) for y in results))


def test_torchs_transforms_see_the_product():
    weight, x = nbutils.quantize(random_matrix(6, 40)), random_matrix(3, 40)

    def layer(x):
        return nbutils.quantized_linear(x, weight)

    for changed in (torch.vmap(layer), torch.compile(layer, backend="eager")):
        assert_right(changed(x), x, weight)
    torch.testing.assert_close(torch.func.jacrev(layer)(x[0]), weight.dequantize())
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, 2 * x)
        assert_right(torch.autograd.forward_ad.unpack_dual(layer(dual)).tangent, 2 * x, weight)


@pytest.mark.parametrize("rows", [1, 100])
def test_autocast_changes_nothing(backend, rows):
    weight, x = nbutils.quantize(random_matrix(6, 40)), random_matrix(rows, 40)
    with torch.autocast(backend.device, torch.bfloat16):
        found = product(backend, x, weight)
    assert_right(found, x, weight)


class Largest(TorchDispatchMode):
    floats = 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.floats = max(self.floats, result.numel())
        return result


@pytest.mark.parametrize("name", ["torch", "numba"])
@pytest.mark.parametrize("rows", [1, 100])
def test_holds_no_whole_float_copy(name, rows):
    weight, x = nbutils.quantize(random_matrix(600, 500)), random_matrix(rows, 500).requires_grad_()
    kept = []
    with Largest() as largest, torch.autograd.graph.saved_tensors_hooks(kept.append, id):
        nbutils.quantized_linear(x, weight, backend=name).backward(torch.ones(rows, 600))
    assert 0 < largest.floats <= 600 * 500 // 2 and not kept


@pytest.mark.parametrize(
    ("rows", "bits", "group_size", "expected"),
    [
        (1, 8, None, ("multiply", "int8")),
        (16, 4, 32, ("multiply", "uint8")),
        (1, 4, 128, ("multiply", "uint32")),
        (128, 8, None, ("multiply_many", "int8")),
    ],
)
def test_the_default_on_a_cpu_is_the_fitting_loop(monkeypatch, rows, bits, group_size, expected):
    ran = []
    monkeypatch.setattr(numba_backend, "_run", lambda loop, code, *_: ran.append((loop.__name__, code)))
    weight = nbutils.quantize(random_matrix(6, 512), bits=bits, group_size=group_size)
    nbutils.quantized_linear(random_matrix(rows, 512), weight)
    assert ran == [expected]


@pytest.mark.parametrize("bits", [8, 4])
def test_edits_and_copies_of_a_used_weight(bits):
    weight, x = nbutils.quantize(random_matrix(6, 40), bits=bits), random_matrix(1, 40)
    before = nbutils.quantized_linear(x, weight)
    copies = copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))
    for one in (weight, *copies):
        assert nbutils.quantized_linear(x, one).equal(before)
        one.values.neg_()
        assert nbutils.quantized_linear(x, one).equal(-before)


def test_edits_in_inference_mode_are_seen():
    with torch.inference_mode():
        made, x = nbutils.quantize(random_matrix(6, 40), bits=4), random_matrix(1, 40)
        for weight in (made, replace(made, values=made.values.clone())):
            before = nbutils.quantized_linear(x, weight)
            weight.values.neg_()
            assert nbutils.quantized_linear(x, weight).equal(-before)


@every_dtype
@pytest.mark.parametrize(("bits", "group_size"), [(8, None), (4, 32), (4, 128)])
def test_compiled_and_exported_graphs_keep_the_kernel(dtype, bits, group_size, monkeypatch):
    weight, bias = (
        nbutils.quantize(random_matrix(600, 256), bits=bits, group_size=group_size),
        torch.ones(600),
    )
    operands = weight._packed().codes, weight.scale, group_size, bias, None, None

    class Layer(torch.nn.Module):
        def forward(self, x):
            return nbutils.quantized_linear(x, weight, bias), torch.ops.nbutils.quantized_linear(x, *operands)

    monkeypatch.delattr(reference, "linear")
    torch.compiler.reset()
    for rows in (1, 3, 100):
        x = random_matrix(256, rows, dtype).T
        compiled = torch.compile(Layer(), backend="aot_eager", fullgraph=True)
        for found in (*compiled(x), *(torch.export.export(Layer(), (x,)).module()(x) if rows == 3 else ())):
            assert_right(found, x, weight, bias)
    x = random_matrix(3, 256).requires_grad_()
    [gradient] = torch.autograd.grad(compiled(x)[0].sum(), x)
    torch.testing.assert_close(gradient, weight.dequantize().sum(0).expand(3, -1), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("rows", [9, 120])
@pytest.mark.parametrize(("bits", "group_size"), [(8, None), (4, 64), (4, 7)])
def test_each_expert_gets_its_rows(backend, rows, bits, group_size):
    floats, x = random_matrix(4 * 19, 128), random_matrix(rows, 128, seed=1)
    weight, ends = (
        nbutils.quantize(floats, bits=bits, group_size=group_size),
        torch.tensor([1, 1, 8, rows - 1]),
    )
    given = [tensor.to(backend.device) for tensor in (x, weight._packed().codes, weight.scale, ends)]
    found = torch.ops.nbutils.quantized_linear(*given[:3], group_size, None, given[3], backend.name).cpu()
    for expert, (start, stop) in enumerate(pairwise([0, *ends])):
        own = nbutils.quantize(floats.split(19)[expert], bits=bits, group_size=group_size)
        assert_right(found[start:stop], x[start:stop], own)
    assert not found[-1].any()


def test_threads_may_call_at_once():
    weight, rows = nbutils.quantize(random_matrix(700, 512)), random_matrix(64, 512).split(1)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda x: nbutils.quantized_linear(x, weight), rows))
    assert torch.cat(found).equal(torch.cat([nbutils.quantized_linear(x, weight) for x in rows]))


def test_without_torchs_openmp(monkeypatch):
    monkeypatch.setattr("nbutils.kernels.threads.openmp_parallel", lambda: None)
    for rows in (2, 100):
        check(NUMBA, rows, 700, 512, 8, None, torch.float32)


def test_another_device_goes_through_torch():
    weight = nbutils.quantize(random_matrix(6, 40), bits=4)
    weight = replace(weight, values=weight.values.to("meta"), scale=weight.scale.to("meta"))
    found = nbutils.quantized_linear(torch.ones(2, 40, device="meta"), weight)
    assert found.is_meta and found.shape == (2, 6)


WEIGHT = nbutils.quantize(torch.ones(6, 40), backend="torch")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(2, 41)}, ValueError, r"x is \[2, 41\].* 40 inputs"),
        ({"x": torch.tensor(1.0)}, ValueError, r"x is \[\]"),
        ({"x": torch.ones(40).double()}, ValueError, "not torch.float64"),
        ({"x": torch.ones(2, 40).to_sparse()}, ValueError, "dense"),
        ({"x": [1.0] * 40}, TypeError, "not list"),
        ({"x": torch.ones(40, device="meta")}, ValueError, "x is on meta, but the weight is on cpu"),
        ({"weight": torch.ones(6, 40)}, TypeError, "result of nbutils.quantize"),
        ({"weight": replace(WEIGHT, scale=torch.ones(5, 1))}, ValueError, r"a scale \[6, 1\]"),
        ({"weight": replace(WEIGHT, values=torch.ones(6, 40))}, ValueError, "torch.int8"),
        ({"bias": torch.ones(5)}, ValueError, r"bias must be \[6\]"),
        ({"backend": "cuda"}, ValueError, "backend must be"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        nbutils.quantized_linear(**{"x": torch.ones(40), "weight": WEIGHT} | changes)


ON_ANOTHER_CPU = """
import os
from nbutils.kernels import threads
from nbutils.kernels.jit import c_function
from tests.kernels.int8.test_linear import DTYPES, NUMBA, SCHEMES, check, torch
made = []
threads.c_function = lambda *given: made.append(c_function(*given)) or made[-1]
for scheme in SCHEMES:
    for rows, dtype in zip((1, 7, 100), DTYPES[::-1]):
        check(NUMBA, rows, 19, 101, *scheme, dtype)
for rows in (1, 2, 7) if "avx2" in os.environ["NUMBA_CPU_FEATURES"] else ():
    check(NUMBA, rows, 19, 200, 4, 64, torch.bfloat16)
print(made[0]._library.get_asm_str())
"""


@pytest.mark.slow
@pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="needs a CPU with AVX2")
@pytest.mark.parametrize(
    ("cpu", "features", "instruction"),
    [("haswell", "+avx,+avx2,+fma,+f16c", r"vfmadd\d+ps.*ymm"), ("generic", "", r"\smulps.*xmm")],
)
def test_older_cpus_get_a_right_and_vectorised_loop(tmp_path, cpu, features, instruction):
    env = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    result = python("-c", ON_ANOTHER_CPU, env=env)
    assert result.returncode == 0, result.stderr[-3000:]
    assert len(re.findall(instruction, result.stdout)) > 100 and "zmm" not in result.stdout
