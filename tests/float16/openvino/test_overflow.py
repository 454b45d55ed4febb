import nbutils
import nncf
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
import torch
from diffusers import AutoencoderKL
from nbutils import find_overflow
from nbutils.float16.openvino.overflow import module_of
from nbutils.float16.openvino.runtime_info import SCALE_FACTOR_KEY
from nbutils.openvino.models import read_inputs, run_samples
from transformers import SwinConfig, SwinModel

from tests.float16.cases import converted
from tests.helpers import (
    X,
    flan_t5,
    graph,
    healthy_mini,
    on_cpu_in_float32,
    overflowing_model,
    run_in_float32,
)

SENTENCE = "Translate to German: The weather is lovely today."


def times(x, factor, name=None):
    return ops.multiply(x, np.float32(factor), name=name)


def test_the_report_of_a_known_model():
    model = overflowing_model()
    report = find_overflow(model, X)
    assert [(tensor.name, tensor.peak, tensor.depth) for tensor in report.hot] == [("grow", 240_000, 1)]
    assert (report.culprit.operation, report.scale_factor, report.ok) == ("MatMul", 4, False)
    assert "240,000" in str(report)
    assert len(model.get_ops()) == len(overflowing_model().get_ops())


@pytest.mark.parametrize(("peak", "factor"), [(0, 1), (65504, 1), (-65505, 2), (131008, 2), (131009, 4)])
def test_the_edge_of_the_range(peak, factor):
    report = find_overflow(graph(ops.negative), {"x": np.full((1, 8), peak)})
    assert (report.scale_factor, bool(report.hot)) == (factor, factor > 1)


def test_the_worst_of_several_samples_of_any_shape():
    samples = [{"x": np.ones((rows, 8))} for rows in (3, 0, 100, 1)]
    model = graph(lambda x: ops.reduce_sum(times(x, 1000), np.array([0]), name="sum"), shape=(-1, 8))
    assert [(tensor.name, tensor.peak) for tensor in find_overflow(model, samples).hot] == [("sum", 100_000)]


@pytest.mark.parametrize(("stamp", "word"), [("4.0", "enough"), ("2.0", "too small")])
def test_a_stamp_is_judged(stamp, word):
    model = overflowing_model()
    model.set_rt_info(stamp, SCALE_FACTOR_KEY)
    report = find_overflow(model, X)
    assert (report.stamped_factor, report.ok) == (float(stamp), word == "enough")
    assert word in str(report)


@pytest.mark.parametrize("fill", [-3e38, -1e9, -65504, -np.inf])
def test_a_mask_is_no_alarm_but_the_scores_under_it_are(fill):
    def attention(x):
        mask = ops.select(ops.greater(x, np.float32(4)), np.float32(fill), np.float32(0))
        return ops.softmax(ops.add(times(x, -100, "scores"), mask), 1)

    assert not find_overflow(graph(attention), {"x": np.arange(8)[None]}).hot
    assert find_overflow(graph(attention), {"x": 1000 * np.arange(8)[None]}).culprit.name == "scores"


def test_a_mask_may_be_an_input():
    x, mask = (ops.parameter([1, 8], np.float32, name=name) for name in ("x", "mask"))
    model = ov.Model([ops.softmax(ops.add(x, mask), 1)], [x, mask])
    assert not find_overflow(model, X | {"mask": np.float32([[0] * 4 + [-3e38] * 4])}).hot


@pytest.mark.parametrize(
    ("apply", "is_harmless"),
    [(lambda x, mask: ops.divide(ops.add(x, mask), np.float32(8)), True), (ops.subtract, False)],
)
def test_a_mask_may_be_scaled_down_but_not_subtracted(apply, is_harmless):
    x, mask = (ops.parameter([1, 8], np.float32, name=name) for name in ("x", "mask"))
    model = ov.Model([ops.softmax(apply(x, mask), 1)], [x, mask])
    assert (not find_overflow(model, X | {"mask": np.float32([[0] * 4 + [-1e9] * 4])}).hot) == is_harmless


def test_a_very_negative_constant_is_not_always_a_mask():
    report = find_overflow(graph(lambda x: ops.tanh(times(x, -1e5))), X)
    assert [tensor.operation for tensor in report.hot] == ["Constant", "Multiply"]


@pytest.mark.parametrize(
    ("name", "operation"),
    [("large_scores", "Multiply"), ("root_mean_square", "Power"), ("norm_big_eps", "Power")],
)
def test_what_only_looks_like_a_mask_or_a_fused_norm(name, operation):
    assert find_overflow(*converted(name)).culprit.operation == operation


def test_a_clean_scan_says_that_it_is_no_verdict():
    text = str(find_overflow(*converted("std_pool")))
    assert text.startswith("No overflow")
    assert "for a verdict, call check_float16" in text
    assert "check_float16" in text


@pytest.mark.parametrize("name", ["bf16", "f16", "f64", "f8e4m3", "u8", "i4", "i64", "boolean"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_an_input_is_converted_to_its_element_type(name, dtype):
    x = ops.parameter([1, 8], getattr(ov.Type, name), name="x")
    product = ops.matmul(ops.convert(x, np.float32), np.full((8, 2), 9000, np.float32), False, False)
    model, inputs = ov.Model([product], [x]), {"x": np.ones((1, 8), dtype)}
    if dtype != np.int64 and not x.get_element_type().is_real():
        with pytest.raises(ValueError, match="has dtype float"):
            find_overflow(model, inputs)
        return
    assert find_overflow(model, inputs).peak == 72_000
    compiled = nbutils.compile_model(model, "CPU", {"CPU": nbutils.FLOAT32})
    assert run_samples(compiled, read_inputs(model, inputs))[0][0].tolist() == [[72_000] * 2]


@pytest.mark.parametrize(
    ("name", "value"), [("u8", 300), ("u8", -1), ("i4", 9), ("f16", 70_000), ("boolean", 2)]
)
def test_a_value_that_the_input_cannot_hold_is_refused(name, value):
    x = ops.parameter([2], getattr(ov.Type, name), name="x")
    with pytest.raises(ValueError, match=f"holds {value}, which {name} cannot"):
        find_overflow(ov.Model([ops.convert(x, np.float32)], [x]), {"x": np.array([1, value])})


def test_an_infinity_does_not_hide_the_finite_values_beside_it():
    model = graph(lambda x: ops.sigmoid(times(ops.log(x), 30_000, "scaled")))
    assert not find_overflow(model, {"x": np.float32([[0] + [2] * 7])}).hot
    assert find_overflow(model, {"x": np.float32([[0] + [100] * 7])}).culprit.name == "scaled"


def test_the_cool_result_of_a_hot_tensor_is_not_reported():
    report = find_overflow(graph(lambda x: ops.relu(times(x, -1000, "hot"))), X)
    assert [tensor.name for tensor in report.hot] == ["hot"]


def test_compressed_weights():
    report = find_overflow(nncf.compress_weights(overflowing_model()), X)
    assert [tensor.peak for tensor in report.hot] == pytest.approx([240_000], rel=0.01)


def test_state_is_reset_or_kept():
    info = ov.op.util.VariableInfo()
    info.variable_id, info.data_shape, info.data_type = "total", ov.PartialShape([1, 8]), ov.Type.f32
    state, x = ov.op.util.Variable(info), ops.parameter([1, 8], np.float32, name="x")
    total = ops.add(ops.read_value(ops.constant(np.zeros((1, 8), np.float32)), state), times(x, 400))
    model = ov.Model([ops.result(total)], [ops.assign(total, state)], [x])
    assert find_overflow(model, [X, X]).peak == 40_000
    assert find_overflow(model, [X, X], keep_state=True).peak == 80_000


def test_what_is_not_seen_is_said():
    class Branching(torch.nn.Module):
        def forward(self, x):
            if x.sum() > 0:
                x = torch.tanh(x * 1000.0)
            return x

    report = find_overflow(
        ov.convert_model(torch.jit.script(Branching()), input=([1, 8], ov.Type.f32)), {0: X["x"]}
    )
    assert report.unseen == {"If": 1}
    assert "operations inside 1 If" in str(report)


def test_module_names():
    assert module_of("__module.block.6.wo/aten::linear/MatMul") == "block.6.wo"
    assert module_of("/block.6/wo/MatMul") == "block.6.wo"
    assert module_of("MatMul_12") == ""


@pytest.mark.slow
def test_flan_t5s_encoder_overflows_and_its_decoder_does_not():
    encoder, inputs = flan_t5("encoder", SENTENCE)
    report = find_overflow(encoder, inputs)
    assert report.culprit.module == "block.6.layer.1.DenseReluDense.wo"
    assert (report.scale_factor, report.stamped_factor, report.covered) == (8, 8, True)
    step = {
        "input_ids": np.array([[0]]),
        "encoder_hidden_states": run_in_float32(encoder, inputs),
        "encoder_attention_mask": inputs["attention_mask"],
        "beam_idx": np.array([0]),
    }
    report = find_overflow(flan_t5("decoder", SENTENCE)[0], [step, step], keep_state=True)
    assert (report.hot, report.factor_ignored) == ([], True)


@pytest.mark.slow
def test_no_false_alarms_in_swin_or_a_diffusion_decoder():
    """The layers of swin-tiny and sd-vae-ft-mse, with random weights."""
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    examples = {
        SwinModel(SwinConfig()): torch.randn(1, 3, 224, 224),
        AutoencoderKL(**blocks, block_out_channels=(128, 256)).decoder: 5 * torch.randn(1, 4, 16, 16),
    }
    for module, example in examples.items():
        report = find_overflow(ov.convert_model(module.eval(), example_input=example), {0: example})
        assert len(report.tensors) > 40
        assert not report.hot


def test_only_the_overflowing_minis_attention_is_reported(mini):
    for sana, expected in ((nbutils.Sana(healthy_mini()), set()), (mini, {"attn1"})):
        with nbutils.record_inputs(on_cpu_in_float32(sana).pipeline) as recorded:
            sana.generate("a red circle")
        reports = [
            find_overflow(part.model, recorded[name]) for name, part in sana.pipeline.components.items()
        ]
        assert {tensor.module.split(".")[-1] for report in reports for tensor in report.hot} == expected
