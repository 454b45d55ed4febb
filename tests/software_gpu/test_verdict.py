"""Holds the emulation against the plugin."""

import nbutils
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from nbutils import RepairError, check_float16, compare_to_cpu, repair_float16
from nbutils.float16.openvino.runtime_info import SCALE_FACTOR_KEY, keep_in_float32

from tests.float16.cases import CASES, WRONG, converted
from tests.float16.random_graphs import random_graph
from tests.helpers import X, flan_t5, graph

LAST = np.array([-1])


def on_gpu(model, inputs, settings=None):
    report = compare_to_cpu(model, inputs, "GPU", {"GPU": settings or {}})
    assert report.devices == ["GPU.0"]
    return report


@pytest.mark.parametrize("name", CASES)
def test_a_case_is_wrong_as_listed_and_right_once_repaired(name, tmp_path):
    model, inputs = converted(name)
    assert on_gpu(model, inputs).ok == check_float16(model, inputs).ok == (name not in WRONG)
    if name in WRONG:
        assert on_gpu(repair_float16(model, inputs, save_to=tmp_path / "repaired.xml"), inputs).ok


# The later seeds have stamps, a cast with two readers, and a probability at the very end of the range.
@pytest.mark.parametrize("seed", [*range(20), 400, 480, 515, 530, 1048])
def test_a_random_graph_is_never_wrongly_called_right(seed):
    model, inputs = random_graph(seed)
    verdict = check_float16(model, inputs)
    real = on_gpu(model if verdict.ok else repair_float16(model, inputs), inputs)
    assert real.ok
    if verdict.ok:
        assert real.relative_error < 4 * verdict.relative_error + 0.002


def dense(x, weights):
    return ops.matmul(x, np.float32(weights), False, False)


def kept(node):
    keep_in_float32(node)
    return node


FUSED_OPS = {
    "a partial sum": (lambda x: dense(x, [[1000] * 2] * 64 + [[-999] * 2] * 64), np.full((2, 128), 10)),
    "a sum that stalls": (
        lambda x: ops.convolution(x, np.ones((2, 1024, 3, 3), np.float32), [1, 1], [0, 0], [0, 0], [1, 1]),
        np.full((1, 1024, 3, 3), 0.5),
    ),
    "a transposed convolution that stalls": (
        lambda x: ops.convolution_backprop_data(x, np.ones((1024, 2, 3, 3), np.float32), [1, 1]),
        np.full((1, 1024, 3, 3), 0.5),
    ),
    "an inverse": (lambda x: ops.divide(x, ops.abs(x)), [[1e-5, 1]]),
    "merged factors": (
        lambda x: ops.multiply(ops.multiply(x, np.float32(1e3)), np.float32(1e3)),
        [[1e-3, 0]],
    ),
    "a factor moved up": (
        lambda x: ops.multiply(ops.add(x, np.float32(-1e3)), np.float32(100)),
        [[1001, 990]],
    ),
    "a clipped constant": (lambda x: ops.multiply(x, np.float32([[1e6, 1]])), [[0.01, 1]]),
    "squares in a length": (lambda x: ops.reduce_l2(x, LAST, True), np.full((2, 8), 1000)),
    "a norm with no kernel": (
        lambda x: ops.mvn(x, np.array([1]), True, 1e-3, "inside_sqrt"),
        1000 * np.arange(64).reshape(1, 16, 4),
    ),
    "a norm over the channels": (
        lambda x: ops.mvn(x, np.array([1]), True, 1e-3, "inside_sqrt"),
        1000 * np.arange(64).reshape(1, 16, 2, 2),
    ),
    "float32 inside a layer's kernel": (lambda x: kept(ops.exp(dense(x, np.eye(8)))), np.full((2, 8), 15)),
    "SoftPlus in float32": (lambda x: kept(ops.softplus(x)), [[1, 100]]),
    "skipped activations": (lambda x: ops.softmax(ops.exp(ops.tanh(x)), 1), [[-2, -1, 0.5, 1.5]]),
}
MENDED = () if ov.get_version().startswith("2026.4") else ("a norm over the channels", "SoftPlus in float32")


@pytest.mark.parametrize("name", FUSED_OPS)
def test_a_fault_that_no_tensor_of_the_graph_shows(name):
    build, values = FUSED_OPS[name]
    model, inputs = graph(build, np.shape(values)), {"x": np.float32(values)}
    assert on_gpu(model, inputs).ok == check_float16(model, inputs).ok == (name in MENDED)
    assert on_gpu(repair_float16(model, inputs), inputs).ok


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("values", [[1, 4096], [4096, 1], [40000, 40000]])
def test_an_exclusive_running_sum_never_holds_the_whole_sum(values, reverse):
    model = graph(lambda x: ops.cum_sum(x, np.array(1), exclusive=True, reverse=reverse), (1, 2))
    inputs = {"x": np.float32([values])}
    assert on_gpu(model, inputs).relative_error == check_float16(model, inputs).relative_error == 0


@pytest.mark.parametrize(("offset", "right"), [(None, False), ((), False), ((16,), True), ((8, 16), True)])
def test_a_product_squares_the_stored_factor_unless_a_table_was_added(offset, right):
    normal = np.random.default_rng(0).normal

    def gated(x):
        gate, y = (ops.reshape(dense(x, normal(0, 0.3, (16, 16))), np.array([1, 8, 16]), False) for _ in "gy")
        gate = gate if offset is None else ops.add(gate, np.float32(normal(0, 0.3, offset)))
        return ops.mvn(ops.multiply(gate, y), LAST, True, 1e-6, "inside_sqrt")

    model, inputs = graph(gated, (2, 4, 16)), {"x": np.float32(normal(0, 0.3, (2, 4, 16)))}
    model.set_rt_info("384", SCALE_FACTOR_KEY)
    assert on_gpu(model, inputs).ok == check_float16(model, inputs).ok == right


@pytest.mark.parametrize("shape", [(2, 16, 4), (2, 16, 4, 4)])
def test_a_norm_of_zeros_over_the_channels_is_right(shape):
    model = graph(lambda x: ops.mvn(x, np.array([1]), True, 1e-12, "inside_sqrt"), shape)
    inputs = {"x": np.float32(np.random.default_rng(0).normal(size=shape) * [0, 1, 1, 1])}
    assert on_gpu(model, inputs).ok and check_float16(model, inputs).ok


def test_t5s_position_buckets_shift_once_its_shapes_are_fixed():
    question = "Which river flows through Paris, where does it end, and how many bridges cross it on the way?"
    encoder, inputs = flan_t5("encoder", question)  # the fault needs two real tokens that are 16 apart
    assert check_float16(encoder, inputs).relative_error < 0.005
    encoder.reshape({name: [1, 32] for name in inputs})
    verdict = check_float16(encoder, inputs, tolerance=0.01)
    assert verdict.relative_error == pytest.approx(on_gpu(encoder, inputs).relative_error, rel=0.1)
    assert (verdict.causes[0].kind, verdict.causes[0].operation) == ("rounding", "Convert")
    assert on_gpu(repair_float16(encoder, inputs, tolerance=0.01), inputs).relative_error < 0.01


def test_the_advice_of_a_refusal_works():
    x = ops.parameter([1, 8], np.float16, name="x")
    model = ov.Model([ops.sin(ops.multiply(x, np.float16(77.7)))], [x])
    with pytest.raises(RepairError, match="INFERENCE_PRECISION_HINT=f32"):
        repair_float16(model, X)
    assert not on_gpu(model, X).ok
    assert on_gpu(model, X, nbutils.FLOAT32).ok


def test_float32_is_not_advised_where_it_fails_too():
    model = graph(lambda x: ops.sqrt(ops.abs(ops.cum_sum(x, np.array(1)))))
    with pytest.raises(RepairError, match=r"\(plugin\).*run it on the CPU"):
        repair_float16(model, X)
    assert not on_gpu(model, X, nbutils.FLOAT32).ok
