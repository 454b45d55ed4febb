"""Faults that a check could hide, and sound models that it could blame, in both back ends."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
import torch
from nbutils import check_float16, repair_float16

from tests.float16.pytorch.models import Lines, linear, sample
from tests.float16.random_graphs import random_graph
from tests.helpers import graph

both = pytest.mark.parametrize("runtime", ["pytorch", "openvino"])


def check(runtime, module, inputs, **options):
    if runtime == "openvino":
        module = ov.convert_model(module, example_input=inputs, input={k: v.shape for k, v in inputs.items()})
    return check_float16(module, inputs, **options)


def unit_length(x):
    return x / (x * x).sum(-1, keepdim=True).sqrt()


@both
def test_one_token_that_becomes_zeros(runtime):
    x, model = (
        torch.randn(2, 4096, 16, generator=torch.Generator().manual_seed(0)),
        Lines(lambda _, x: unit_length(x)),
    )
    assert check(runtime, model, {"x": x}).ok
    x[:, 0] *= 1000
    report = check(runtime, model, {"x": x})
    assert (report.status, report.causes[0].kind) == ("wrong", "overflow")


@both
@pytest.mark.parametrize("fill", [-1e3, -1e4])
def test_a_mask_fill_hides_nothing(runtime, fill):
    model = Lines(lambda _, x: unit_length(x).masked_fill(torch.arange(16) > 13, fill))
    assert check(runtime, model, {"x": sample()}).ok
    assert check(runtime, model, {"x": 1000 * sample()}).causes[0].kind == "overflow"


class Masked(torch.nn.Module):
    def forward(self, x, attention_mask):
        return unit_length(x) * attention_mask.sum(1)[:, None, None]


@both
def test_only_padded_positions_are_left_out(runtime):
    x, mask = sample().view(2, 16, 16), torch.ones(2, 16, dtype=torch.long)
    x[0, 0] *= 1000
    assert check(runtime, Masked(), {"x": x, "attention_mask": mask}).status == "wrong"
    mask[0, 0] = 0
    assert check(runtime, Masked(), {"x": x, "attention_mask": mask}).ok


@pytest.mark.parametrize("convert", [lambda y: y.sum().item(), torch.Tensor.tolist, torch.Tensor.numpy])
def test_python_numbers_lists_and_arrays_count(convert):
    model = Lines(lambda _, x: {"tensor": x, "other": convert(x * x)})
    assert check_float16(model, sample()).ok
    assert check_float16(model, 1000 * sample()).status == "wrong"


def test_other_kinds_of_output_are_no_alarm():
    def outputs(_, x):
        return tuple(x.flatten().tolist()), torch.complex(x.float(), x.float()).conj(), x.dtype, "text", None

    assert check_float16(Lines(outputs), sample() * 1.1).ok


@both
def test_closeness_to_the_tolerance_is_measured(runtime):
    torch.manual_seed(0)
    chain, inputs = (
        Lines(lambda m, x: m.layers(x), layers=torch.nn.Sequential(linear(), linear())),
        {"x": sample()},
    )
    error = check(runtime, chain, inputs).relative_error
    statuses = [check(runtime, chain, inputs, tolerance=factor * error).status for factor in (0.3, 1.001, 2)]
    assert statuses == ["wrong", "inconclusive", "right"]


@both
def test_a_changed_length_is_named_and_a_metric_can_accept_it(runtime):
    model = Lines(lambda _, x: x[x > 2048])  # float16 rounds 2048.5 down
    inputs = {"x": torch.tensor([2048.5, *range(2100, 2200)])}
    report = check(runtime, model, inputs)
    assert report.status == "wrong" and "NaN" not in str(report)
    assert "changes, from the shape [101] to [100]" in str(report)
    assert check(runtime, model, inputs, metric=lambda ours, theirs: ours.mean() / theirs.mean() - 1).ok


@both
def test_a_metric_cannot_accept_nan_or_be_a_score(runtime):
    model, inputs = Lines(lambda _, x: x * x - x * x.abs()), {"x": 1000 * sample()}
    assert check(runtime, model, inputs, metric=lambda *_: 0).status == "wrong"
    with pytest.raises(ValueError, match="0 for equal outputs, not 1"):
        check(runtime, model, inputs, metric=lambda ours, theirs: (ours == theirs).mean())
    with pytest.raises(TypeError, match="metric must be a function"):
        check(runtime, model, inputs, metric="snr")


def test_a_predicted_plugin_bug_cannot_make_a_model_right():
    """The emulation expects the plugin to skip an exp that overflows. The plugin runs it, and gives NaN."""
    assert check_float16(*random_graph(3073)).status == "wrong"


def test_a_graph_draws_the_same_random_numbers_in_every_run():
    def build(x):
        noise = ops.random_uniform(ops.shape_of(x), np.float32(-1), np.float32(1), "f32", 0, 0)
        large = ops.matmul(ops.add(x, noise), np.full((8, 8), 300, np.float32), False, False)
        return ops.add(ops.matmul(large, np.full((8, 8), 1e-6, np.float32), False, False), noise)

    model, ones = graph(build, (4, 8)), np.ones((4, 8), np.float32)
    assert check_float16(model, {"x": ones}).ok
    assert check_float16(repair_float16(model, {"x": 100 * ones}), {"x": 100 * ones}).ok


def test_an_error_that_no_other_rounding_changes_is_right_however_close():
    model = Lines(lambda _, x: -x)
    assert check_float16(model, sample(), tolerance=1.001 * check_float16(model, sample()).relative_error).ok
