import copy
import json
import math
import random

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from nbutils import check_float16, gpu_arithmetic, half_except, repair_float16
from torch import nn

from tests.float16.cases import CASES
from tests.float16.pytorch.models import Lines, error, half_error, linear, sample, spiked
from tests.helpers import python


@pytest.mark.parametrize("name", CASES)
def test_the_verdict_is_that_of_half(name):
    model, inputs = CASES[name]()
    report = check_float16(model, inputs)
    halves = [x.half() if x.is_floating_point() else x for x in inputs]
    assert report.ok == (error(copy.deepcopy(model).half()(*halves), model(*inputs)) <= 0.05)
    assert report.ok != bool(report.causes)


@pytest.mark.parametrize(
    ("step", "kind", "operation"),
    [
        (lambda _, x: x / (1e3 * x).square().sum().sqrt(), "overflow", "pow"),
        (lambda _, x: (x.relu() + 1e-10).log(), "underflow", "log"),
        (lambda _, x: x * 1e-4 * 1e-4 * 1e4 * 1e4, "underflow", "mul"),
        (lambda _, x: (x + 4000) - 4000, "rounding", "sub"),
        (lambda _, x: x.masked_fill(x > 1, -1e9).softmax(-1), "overflow", "constant"),
    ],
)
def test_it_names_the_kind_and_the_module(step, kind, operation):
    report = check_float16(nn.Sequential(linear(), Lines(step), linear(bias=False)), sample())
    assert [(c.kind, c.module, c.operation) for c in report.causes] == [(kind, "1", operation)]


def test_an_infinity_that_does_no_harm_is_not_blamed():
    harmless = Lines(lambda _, x: (1e3 * x).pow(3).tanh())
    assert check_float16(harmless, sample()).ok
    report = check_float16(nn.Sequential(harmless, spiked()), sample())
    assert [cause.module for cause in report.causes] == ["1.1"]


def test_the_report(monkeypatch):
    report = check_float16(spiked(), sample())
    assert "emulated on the CPU" in str(report)
    assert "<td" in report._repr_html_()
    result = json.loads(json.dumps(report.as_json(), allow_nan=False))
    assert (result["ok"], result["runtime"], result["relative_error"]) == (False, "pytorch", None)
    monkeypatch.setattr(plt, "show", lambda: None)
    report.plot()
    assert plt.gca().get_title() == "Overflow starts in 1"
    plt.close("all")


def test_a_right_model_near_the_limit_says_so():
    model = linear()
    x = sample() * 5e4 / model(sample()).abs().max().item() / 2
    model.weight.data *= 2
    report = check_float16(model, x)
    assert report.ok
    assert "check your largest inputs" in str(report)


def test_every_form_of_sample_gives_the_same():
    model, x = nn.Sequential(linear(), nn.GELU()), sample()
    forms = [x, (x,), {"input": x}, [{"input": x.numpy()}], x.double(), lambda m: m(x.to(m[0].weight.dtype))]
    errors = [check_float16(model, form).relative_error for form in forms]
    assert errors == pytest.approx([half_error(model, model, x)] * len(forms), rel=0.05)


def test_one_bad_sample_or_output_is_enough():
    model = nn.Sequential(linear(1e3, bias=False), linear(1e3, bias=False))
    assert check_float16(model, sample() / 1e3).ok
    assert not check_float16(model, [sample() / 1e3, sample(), sample() / 1e3]).ok
    two = Lines(lambda _, x: {"large": x * 1e3, "small": [(x + 4000) - 4000]})
    errors = check_float16(two, sample()).parts[""].errors
    assert errors["output.large"] < 0.05 < errors["output.small.0"]


@pytest.mark.parametrize("call", [check_float16, repair_float16])
def test_the_callers_things_are_left_alone(call):
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(16), spiked()).train(), sample()
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    call(model, x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(m.training and not m._forward_hooks and not m._forward_pre_hooks for m in model.modules())
    assert torch.equal(x, sample())
    assert torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize(
    "noise",
    [
        torch.randn_like,
        lambda x: torch.empty_like(x).normal_(),
        lambda x: torch.empty_like(x).uniform_(),
        lambda x: torch.normal(x, 1.0),
        lambda x: torch.randn(x.shape, dtype=x.dtype),
        lambda x: nn.functional.dropout(x, 0.5),
        lambda x: torch.multinomial(torch.ones_like(x), 1),
        lambda x: random.random() + np.random.rand(),
    ],
)
def test_random_numbers_are_the_same_in_both_runs(noise):
    assert check_float16(Lines(lambda _, x: x + noise(x)), sample()).relative_error < 1e-3


def test_random_numbers_that_cannot_be_repeated_are_no_verdict():
    rng = np.random.default_rng(0)
    model = Lines(lambda m, x: m.layer(x) + torch.tensor(rng.normal(size=16)).to(x), layer=linear())
    report = check_float16(model, sample())
    assert (report.status, report.causes) == ("inconclusive", [])
    with pytest.raises(ValueError, match="Two float32 runs differ"):
        repair_float16(model, sample())


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(mode):
    model = spiked()
    with mode():
        assert check_float16(model, sample()).causes[0].module == "1"
        repaired = repair_float16(model, sample())
    assert half_error(repaired, model, sample(1)) < 0.005


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_scripted_or_compiled_model():
    model = spiked()
    compiled = torch.compile(model, backend="eager")
    assert not check_float16(compiled, sample()).ok
    assert half_error(repair_float16(compiled, sample()), model, sample(1)) < 0.005
    if torch.__version__ < "2.16":  # which has no torch.jit.script
        scripted = torch.jit.script(model)
        assert not check_float16(scripted, sample()).ok
        with pytest.raises(ValueError, match="repair the one that it was made from"):
            repair_float16(scripted, sample())


def test_what_it_cannot_see_is_said():
    class Cache:
        def __init__(self, keys):
            self.keys = keys

    report = check_float16(Lines(lambda _, x: (x.cumsum(0), Cache(x))), sample())
    assert (report.unseen, report.status) == (["how a GPU rounds inside cumsum"], "inconclusive")
    assert "The Cache among its outputs cannot be compared" in str(report)
    assert "its own casts to 16 bits" in str(check_float16(Lines(lambda _, x: x.half() + 4000), sample()))


def test_float32_is_exact_whatever_the_caller_has_set(request):
    """On a GPU, convolutions default to TF32, which would look like a change of the function."""
    seen, kernels = [], (torch.backends.cuda.matmul, torch.backends.cudnn.conv)
    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    check_float16(Lines(lambda _, x: seen.extend(k.fp32_precision for k in kernels) or x), sample())
    assert set(seen) == {"ieee"}
    assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == ("high", True)


@pytest.mark.parametrize("call", [check_float16, repair_float16])
@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        (None, {}, "needs inputs: a dict"),
        ([], {}, "needs inputs"),
        (3, {}, "not int"),
        ({"y": sample()}, {}, "sample 0 fails in float32.*'y'"),
        ([sample(), torch.ones(3)], {}, "sample 1 fails in float32.*shapes"),
        (lambda m: m(sample()), {}, r"fails in float16.*\.to\(model.dtype\)"),
        (lambda _: linear()(sample()), {}, "must run the model that it is given"),
        (lambda m: str(m(sample())), {}, "gives a str"),
        (sample() * math.nan, {}, "not finite even in float32"),
        (sample(), {"keep_float32": ["9"]}, "no module '9'"),
        (sample(), {"keep_float32": "1"}, r"a list of names, such as \['1'\]"),
        (sample(), {"keep_state": True}, "keep_state has no meaning"),
        (sample(), {"runtime": "onnx"}, "runtime must be"),
        (sample(), {"runtime": "openvino"}, "convert_model"),
    ],
)
def test_a_mistake_is_one_line(call, inputs, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause) as raised:
        call(spiked(), inputs, **options)
    assert raised.value._render_traceback_() == [str(raised.value)]


def test_a_model_without_values_is_refused():
    with pytest.raises(ValueError, match=r"0\.weight is on the meta device"):
        check_float16(spiked().to("meta"), sample())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gpu_arithmetic_rounds_once(dtype):
    x, weight = torch.randn(1, 64, 8, 8).to(dtype), torch.randn(8, 64, 3, 3).to(dtype)
    with gpu_arithmetic():
        ours = nn.functional.conv2d(x, weight)
        with pytest.raises(RuntimeError, match="type"):
            nn.functional.conv2d(x, weight.float())
    exact = nn.functional.conv2d(x.double(), weight.double()).to(dtype)
    assert ours.dtype == dtype
    assert np.mean((ours == exact).numpy()) > 0.98


def test_half_except_keeps_the_digits_of_what_it_names():
    model = nn.Sequential(linear(), nn.Sequential(linear(), linear()))
    mixed = half_except(model, ["1", "1.0"])
    assert (mixed[0].weight.dtype, mixed(sample().half()).dtype) == (torch.float16, torch.float16)
    assert torch.equal(mixed[1][0].weight, model[1][0].weight)
    assert model[0].weight.dtype == torch.float32


@pytest.mark.slow
def test_it_needs_only_torch_and_scipy():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['openvino', 'transformers', 'diffusers', 'PIL']));"
        "import nbutils; from tests.float16.pytorch.models import *;"
        "print(nbutils.check_float16(nbutils.repair_float16(spiked(), sample()), sample(1)).ok)"
    )
    result = python("-c", code)
    assert result.stdout.endswith("True\n"), result.stderr
