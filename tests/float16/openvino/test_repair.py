import nbutils
import nncf
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from hypothesis import assume, given, settings, strategies as st
from nbutils import RepairError, find_overflow, repair_overflow
from nbutils.float16.openvino.runtime_info import SCALE_FACTOR_KEY
from nbutils.models.compare import relative_error

from tests.helpers import (
    X,
    Y,
    convolution_stack,
    flan_t5,
    overflowing_model,
    picture_like,
    python,
    rms_norm,
    run_in_float32,
)

LAST = np.array([-1])


def difference(model, other, inputs):
    return relative_error(run_in_float32(other, inputs), run_in_float32(model, inputs))


def test_the_repair_is_a_new_model_with_the_same_names_and_no_stamp():
    model = overflowing_model()
    model.output().set_names({"answer"})
    model.set_rt_info("8.0", SCALE_FACTOR_KEY)
    model.set_rt_info("f16", [SCALE_FACTOR_KEY[0], "KV_CACHE_PRECISION"])
    repaired = repair_overflow(model, X)
    assert find_overflow(repaired, X).peak <= 8192
    assert nbutils.compile_model(repaired, "CPU", {"CPU": nbutils.FLOAT32})(X)["answer"] == pytest.approx(Y)
    assert not repaired.has_rt_info(SCALE_FACTOR_KEY)
    assert repaired.get_rt_info([SCALE_FACTOR_KEY[0], "KV_CACHE_PRECISION"]).astype(str) == "f16"
    untouched = find_overflow(model, X)
    assert (untouched.peak, untouched.stamped_factor, model.output().names) == (240_000, 8, {"answer"})


def test_a_model_with_headroom_comes_back_unchanged(tmp_path):
    model = convolution_stack(gain=100)
    model.set_rt_info("8.0", SCALE_FACTOR_KEY)
    for name, saved in (("a", model), ("b", repair_overflow(model, picture_like(0)))):
        ov.save_model(saved, tmp_path / f"{name}.xml")
    for suffix in (".xml", ".bin"):
        assert (tmp_path / f"a{suffix}").read_bytes() == (tmp_path / f"b{suffix}").read_bytes()


def test_a_model_near_the_limit_gains_headroom():
    inputs = {"x": X["x"] / 4}
    assert find_overflow(overflowing_model(), inputs).peak == 60_000
    assert find_overflow(repair_overflow(overflowing_model(), inputs), inputs).peak <= 8192


@pytest.mark.parametrize(
    ("after", "node"),
    [
        (lambda hot: ops.tanh(ops.swish(hot, name="act")), "Swish 'act'"),
        (lambda hot: ops.result(hot, name="out"), "Result 'out'"),
        (lambda hot: ops.tanh(ops.exp(ops.multiply(hot, np.float32(2e-4)), name="e")), "Exp 'e'"),
    ],
)
def test_what_cannot_be_repaired_is_refused_with_the_node_and_the_fallback(after, node):
    x = ops.parameter([1, 8], np.float32, name="x")
    model = ov.Model(after(ops.multiply(x, np.float32(1000))).outputs(), [x])
    with pytest.raises(RepairError, match=f"{node}.*repair_float16.*f32"):
        repair_overflow(model, X)


@pytest.mark.parametrize("gain", [1e5, 1e9])
@pytest.mark.parametrize("norm", ["layer", "group"])
def test_a_rescaled_norm_is_exact_for_small_inputs_that_were_not_scanned(norm, gain):
    rng, x = np.random.default_rng(0), ops.parameter([4, 8], np.float32, name="x")
    grown = ops.matmul(x, weights(rng, gain), False, False)
    normed = (
        ops.mvn(grown, LAST, True, 1e-5, "inside_sqrt")
        if norm == "layer"
        else ops.group_normalization(
            ops.unsqueeze(grown, LAST), np.ones(8, np.float32), np.zeros(8, np.float32), 2, 1e-5
        )
    )
    model = ov.Model([normed], [x])
    repaired = repair_overflow(model, {"x": weights(rng, 3, (4, 8))})
    for size in (1e-6, 1e-3 / gain):
        assert difference(model, repaired, {"x": weights(rng, size, (4, 8))}) < 1e-5
    assert nbutils.check_float16(repaired, {"x": np.zeros((4, 8))}).ok


def test_a_hot_input_is_refused():
    with pytest.raises(RepairError, match="input 'x' itself"):
        repair_overflow(overflowing_model(), {"x": X["x"] * 1000})


def test_the_saved_repair_runs_without_nbutils(tmp_path):
    model, inputs = convolution_stack(gain=2**17), picture_like(1)
    ov.save_model(repair_overflow(model, picture_like(0)), tmp_path / "repaired.xml")
    np.save(tmp_path / "x.npy", inputs["x"])
    code = (
        "import sys, numpy as np, openvino as ov; model, x, y = sys.argv[1:];"
        "np.save(y, ov.compile_model(model, 'AUTO:CPU')(np.load(x))[0])"
    )
    assert (
        python("-c", code, *(tmp_path / name for name in ("repaired.xml", "x.npy", "y.npy"))).returncode == 0
    )
    assert relative_error(np.load(tmp_path / "y.npy"), run_in_float32(model, inputs)) < 0.02


@pytest.mark.slow
def test_flan_t5_keeps_its_function_and_compresses_before_or_after():
    encoder, scanned = flan_t5("encoder", "Translate to German: The weather is lovely today.")
    unseen = flan_t5("encoder", "Which river flows through Paris?")[1]
    repaired = repair_overflow(encoder, scanned)
    assert difference(encoder, repaired, unseen) < 1e-5
    compressed = nncf.compress_weights(encoder.clone())
    for both in (nncf.compress_weights(repaired), repair_overflow(compressed, scanned)):
        assert not find_overflow(both, unseen).hot
        assert difference(encoder, both, unseen) < 1.5 * difference(encoder, compressed, unseen)


def weights(rng, gain, shape=(8, 8)):
    return np.float32(rng.normal(0, gain / 3, shape))


# Each takes the latest tensor, an earlier one, a random generator and a gain. All are [4, 8].
STEPS = {
    "linear": lambda x, _, rng, gain: ops.add(
        ops.matmul(x, weights(rng, gain), False, False), weights(rng, 9, 8)
    ),
    "shrink": lambda x, _, rng, gain: ops.matmul(x, weights(rng, 1 / gain), False, False),
    "divide": lambda x, _, rng, gain: ops.divide(x, np.float32(1 / gain)),
    "residual": lambda x, other, *_: ops.add(x, other),
    "gate": lambda x, other, *_: ops.multiply(x, other),
    "ratio": lambda x, other, *_: ops.divide(x, ops.add(ops.abs(other), np.float32(1))),
    "maximum": lambda x, other, *_: ops.maximum(x, other),
    "select": lambda x, other, *_: ops.select(ops.greater(x, other), x, ops.negative(other)),
    "join": lambda x, other, *_: ops.gather(ops.concat([x, other], 0), np.array([0, 1, 6, 7]), np.array(0)),
    "attend": lambda x, other, *_: ops.matmul(ops.matmul(x, other, False, True), other, False, False),
    "relu": lambda x, *_: ops.relu(x),
    "clamp": lambda x, *_: ops.clamp(x, -50_000, 50_000),
    "root": lambda x, *_: ops.sqrt(ops.abs(x)),
    "square": lambda x, *_: ops.power(x, np.float32(2)),
    "running sum": lambda x, *_: ops.cum_sum(x, np.array(1)),
    "silu": lambda x, *_: ops.swish(x),
    "rms": lambda x, *_: rms_norm(x),
    "layer norm": lambda x, *_: ops.mvn(x, LAST, True, 1e-5, "inside_sqrt"),
}


@pytest.mark.slow
@settings(derandomize=True, database=None, max_examples=40, deadline=None)
@given(
    steps=st.lists(
        st.tuples(st.sampled_from(list(STEPS)), st.sampled_from([1, 30, 1000])), min_size=1, max_size=5
    ),
    seed=st.integers(0, 100),
)
def test_a_random_graph_keeps_its_function_and_fits_or_is_refused_for_cause(steps, seed):
    rng = np.random.default_rng(seed)
    tensors = [ops.parameter([4, 8], np.float32, name="x")]
    for step, gain in [("linear", 300), *steps]:
        tensors.append(STEPS[step](tensors[-1], tensors[rng.integers(len(tensors))], rng, gain))
    model, inputs = ov.Model([rms_norm(tensors[-1])], tensors[:1]), {"x": weights(rng, 300, (4, 8))}
    assume(np.isfinite(run_in_float32(model, inputs)).all())
    before = find_overflow(model, inputs)
    assume(before.peak < 1e12)  # its square would strain float32 itself
    try:
        repaired = repair_overflow(model, inputs)
    except RepairError as error:
        assert before.hot
        assert "Swish" in str(error) or "float16 cannot express" in str(error)
    else:
        assert not find_overflow(repaired, inputs).hot
        assert difference(model, repaired, inputs) < 1e-5
