from concurrent.futures import ThreadPoolExecutor

import nbutils
import numpy as np
import psutil
import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies as st
from nbutils.kernels.int8 import dispatch

from tests.helpers import python
from tests.kernels.int8.backends import DTYPES, every_dtype, every_finite_number, random_matrix


def assert_right(result, weight):
    """Within half a step in float64, no coarser than it must be, and the reference's bytes."""
    top, info = 2 ** (result.bits - 1) - 1, torch.finfo(weight.dtype)
    groups = weight.double().split(result.group_size or weight.shape[1], dim=1)
    ideal = torch.stack([group.abs().amax(dim=1) for group in groups], dim=1) / top
    assert ((result.scale.double() - ideal).abs() <= info.eps * ideal.clamp(min=info.tiny)).all()
    step = torch.cat(
        [result.scale[:, [i]].double().expand_as(group) for i, group in enumerate(groups)], dim=1
    )
    assert ((result.values * step - weight.double()).abs() <= step * 0.50001).all()
    assert result.values.int().abs().max() <= top

    options = {"bits": result.bits, "group_size": result.group_size}
    expected = nbutils.quantize(weight.contiguous(), backend="torch", **options)
    assert torch.equal(result.values, expected.values) and torch.equal(result.scale, expected.scale)
    assert (result.values.dtype, result.scale.dtype) == (torch.int8, weight.dtype)
    assert result.values.is_contiguous() and result.scale.is_contiguous()


VIEWS = {
    "contiguous": lambda w: w,
    "transposed": lambda w: w.T.contiguous().T,
    "every other": lambda w: w.repeat_interleave(2, 0).repeat_interleave(3, 1)[::2, ::3],
    "cropped": lambda w: torch.nn.functional.pad(w, (1, 2, 1, 0))[1:, 1:-2],
    "expanded": lambda w: w[:1].expand_as(w),
}


@settings(
    max_examples=120,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    rows=st.sampled_from([1, 3, 16, 17, 48]),
    columns=st.sampled_from([1, 7, 33, 64, 100, 192, 257]),
    dtype=st.sampled_from(DTYPES),
    bits=st.sampled_from([8, 4]),
    group_size=st.sampled_from([None, 5, 32, 64, 128, 10**12]),
    size=st.sampled_from([1e-6, 1e-3, 1, 1e4]),
    view=st.sampled_from(list(VIEWS)),
)
def test_any_shape_and_stride(backend, rows, columns, dtype, bits, group_size, size, view):
    weight = VIEWS[view]((random_matrix(rows, columns) * size).to(dtype))
    before = weight.clone()
    assert_right(backend.quantize(weight, bits=bits, group_size=group_size), weight)
    assert torch.equal(weight, before)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("view", ["contiguous", "transposed"])
@every_dtype
def test_every_magnitude(backend, dtype, view, bits):
    """From scales that underflow to the largest finite weight."""
    if dtype == torch.float32:
        tiniest = torch.arange(2**12, dtype=torch.int32).view(dtype)
        numbers = torch.cat([tiniest, every_finite_number(torch.bfloat16).float() * 1.003])
    else:
        numbers = every_finite_number(dtype)
    weight = VIEWS[view](numbers[len(numbers) % 1024 :].reshape(-1, 64))
    for rows in (weight, VIEWS[view](numbers[:1024].reshape(-1, 64))):
        result = backend.quantize(rows, bits=bits)
        assert_right(result, rows)
        assert result.dequantize().isfinite().all()


def test_ties_go_away_from_zero(backend):
    below_half = np.nextafter(np.float32(0.5), np.float32(0)).item()
    below_tie = np.nextafter(np.float32(2.5), np.float32(0)).item()
    row = [127, 0.5, 1.5, 2.5, -0.5, -126.5, below_half, below_tie] * 5
    assert backend.quantize(torch.tensor([row])).values.tolist() == [[127, 1, 2, 3, -1, -127, 0, 2] * 5]


@every_dtype
def test_zero_rows_stay_zero(backend, dtype):
    weight = random_matrix(3, 70, dtype)
    weight[1] = 0
    result = backend.quantize(weight, group_size=32)
    assert not result.values[1].any() and not result.scale[1].any() and not result.dequantize()[1].any()


def test_a_scale_that_underflows_loses_nothing(backend):
    weight = (random_matrix(2, 64) * 1e-6).half()
    assert not (weight.abs().amax(dim=1) / 127).any()
    assert torch.equal(backend.quantize(weight).dequantize(), weight)


def test_dequantize_takes_a_partial_group_and_a_dtype():
    weight = torch.tensor([[7.0, -2, 0.25, 1.75, 14]], dtype=torch.bfloat16)
    result = nbutils.quantize(weight, bits=4, group_size=2)
    assert result.scale.tolist() == [[1, 0.25, 2]]
    assert torch.equal(result.dequantize(), weight) and result.dequantize().dtype == torch.bfloat16
    assert result.dequantize(torch.float64).dtype == torch.float64
    assert repr(result) == "Quantized([1, 5], int4 in groups of 2, by numba on cpu)"


@pytest.mark.parametrize("group_size", [None, 4])
@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0, 0)])
def test_empty(backend, shape, group_size):
    result = backend.quantize(torch.empty(shape), group_size=group_size)
    assert result.values.shape == result.dequantize().shape == shape


def test_a_parameter_gives_results_with_no_graph(backend):
    weight = torch.nn.Parameter(random_matrix(4, 40))
    result = backend.quantize(weight)
    assert not result.scale.requires_grad and not result.dequantize().requires_grad
    assert_right(result, weight.detach())


@pytest.mark.parametrize("view", ["contiguous", "transposed"])
@pytest.mark.parametrize("bad", ["nan", "inf", "-inf"])
@every_dtype
def test_nan_and_infinity_are_located(backend, dtype, bad, view):
    weight = random_matrix(32, 192, dtype)
    weight[17, 130] = weight[30, 2] = float(bad)
    for group_size in (None, 64, 131):
        with pytest.raises(ValueError, match=rf"weight\[17, 130\] is {bad}"):
            backend.quantize(VIEWS[view](weight), group_size=group_size)


@pytest.mark.parametrize(
    ("weight", "options", "error", "cause"),
    [
        (np.ones((2, 2)), {}, TypeError, "not ndarray"),
        (torch.ones(2, 2).double(), {}, ValueError, "not torch.float64"),
        (torch.ones(2, 2, 2), {}, ValueError, r"\[2, 2, 2\]"),
        (torch.ones(2, 2, device="meta"), {}, ValueError, "on meta"),
        (torch.ones(2, 2).to_sparse(), {}, ValueError, "sparse"),
        (torch.ones(2, 2), {"bits": 3}, ValueError, "8 or 4, not 3"),
        *((torch.ones(2, 2), {"group_size": size}, ValueError, f"not {size}") for size in (0, -1, 1.5, True)),
        (torch.ones(2, 2), {"backend": "cuda"}, ValueError, "'numba'.*not 'cuda'"),
        (torch.ones(2, 2), {"backend": ""}, ValueError, "not ''"),
    ],
)
def test_bad_input_names_its_cause(weight, options, error, cause):
    with pytest.raises(error, match=cause):
        nbutils.quantize(weight, **options)


def test_an_explicit_backend_is_obeyed_or_refused():
    with pytest.raises(ValueError, match="needs a CPU tensor"):
        dispatch.load("numba", torch.device("cuda"))
    code = """if True:
        import sys, nbutils, torch
        sys.modules["numba"] = None
        for backend in (None, "numba", "triton"):
            try:
                print(nbutils.quantize(torch.ones(1, 1), backend=backend).backend)
            except (ValueError, ModuleNotFoundError) as error:
                print(error)
        print("openvino" in sys.modules)
    """
    chosen, numba, triton, openvino = python("-c", code, env={"TRITON_INTERPRET": "0"}).stdout.splitlines()
    assert (chosen, openvino) == ("torch", "False")
    assert '".[int8]"' in numba and "backend 'triton' needs" in triton


def test_threads_inside_and_out():
    weights = [
        VIEWS[view](random_matrix(2064, 2112, torch.bfloat16, seed)) for seed, view in enumerate(VIEWS)
    ]
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with ThreadPoolExecutor(5) as pool:
            results = list(pool.map(nbutils.quantize, weights))
    finally:
        torch.set_num_threads(threads)
    for result, weight in zip(results, weights, strict=True):
        assert result.backend == "numba"
        assert_right(result, weight)


@pytest.mark.slow
@pytest.mark.skipif(psutil.virtual_memory().available < 8e9, reason="this needs 8 GB of free memory")
@pytest.mark.parametrize("transposed", [False, True])
def test_more_than_two_to_the_31_elements(transposed):
    side = 46400
    weight = torch.from_numpy(np.zeros((side, side), np.float16))  # untouched pages take no memory
    weight = weight.T if transposed else weight
    weight[-2:, -256:] = random_matrix(2, 256, torch.float16)
    result, expected = nbutils.quantize(weight), nbutils.quantize(weight[-2:], backend="torch")
    assert weight[:-2].numel() > 2**31
    assert torch.equal(result.values[-2:], expected.values) and torch.equal(result.scale[-2:], expected.scale)
    assert result.values[:-2].count_nonzero() == 0


def test_offsets_past_two_to_the_31(backend):
    memory = torch.from_numpy(np.zeros(2**31 + 64, np.float16)).to(backend.device)
    weight = memory.as_strided((3, 64), (2**30, 1))
    weight.copy_(random_matrix(3, 64, torch.float16))
    for view in (weight, weight.T):
        assert_right(backend.quantize(view), view.cpu())


@pytest.mark.slow
def test_numba_compiles_once_and_needs_no_float16_instruction(tmp_path):
    code = """if True:
        import nbutils, torch
        from nbutils.kernels.int8.numba_loops import quantize_rows
        from tests.kernels.int8.backends import every_finite_number
        weight = every_finite_number(torch.float16).reshape(-1, 62)
        ours, expected = nbutils.quantize(weight), nbutils.quantize(weight, backend="torch")
        assert torch.equal(ours.values, expected.values) and torch.equal(ours.scale, expected.scale)
        weight[3, 4] = torch.inf
        try:
            nbutils.quantize(weight)
        except ValueError:
            print(len(quantize_rows.stats.cache_hits))
    """
    env = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "generic"}
    assert [python("-c", code, env=env).stdout.strip() for _ in range(2)] == ["0", "1"]


@pytest.mark.slow
def test_numba_runs_with_nowhere_to_cache():
    code = "import nbutils, torch; print(nbutils.quantize(torch.ones(1, 1)).backend)"
    env = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    assert python("-c", code, env=env).stdout.strip() == "numba"
