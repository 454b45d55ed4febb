import math

import nbutils
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
import torch
from nbutils.models.compare import relative_error
from nbutils.models.compare_device import Comparison

from tests.helpers import X, overflowing_model

FLOAT32 = {"CPU": nbutils.FLOAT32}


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3, 4.5], [3, 4], 0.1),
        ([0, 0], [0, 0], 0),
        ([3e38, 3e38], [1.5e38, 1.5e38], 1),
        ([-np.inf, 2], [-np.inf, 1], 1),
        ([np.nan, 1], [1, 1], math.inf),
        ([1], [1, 1], math.inf),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(np.float32(actual), np.float32(expected)) == pytest.approx(error)


@pytest.mark.parametrize("inputs", [X, [X, X], {"x": torch.ones(1, 8, requires_grad=True).bfloat16()}])
def test_the_cpu_in_float32_equals_itself(inputs):
    report = nbutils.compare_to_cpu(overflowing_model(), inputs, " cpu", FLOAT32, tolerance=0)
    assert (report.ok, report.relative_error, report.devices) == (True, 0, ["CPU"])


def test_the_worst_output_decides_and_names_stay_text():
    report = Comparison({"fine": 0.01, "<b>": math.inf}, math.inf, "GPU", ["GPU.0"])
    assert not report.ok
    assert "DIFFERS" in str(report)
    assert "&lt;b&gt;" in report._repr_html_()


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"y": X["x"]}, "unknown input 'y'"),
        ({}, "'x' is missing"),
        ({"x": np.ones((2, 8))}, r"shape \[2, 8\]"),
        ({"x": 1.0}, r"shape \[\]"),
        ({"x": np.full((1, 8), "a")}, "dtype"),
        ({"x": np.full((1, 8), np.nan)}, "NaN"),
        (X["x"], "must be a dict"),
        ([], "must be a dict"),
    ],
)
def test_bad_inputs_are_refused_with_the_expected_ones(inputs, cause):
    with pytest.raises(ValueError, match=rf"{cause}.*expects x: f32\[1,8\]"):
        nbutils.compare_to_cpu(overflowing_model(), inputs, "CPU")


def test_a_model_that_is_broken_on_the_cpu_is_not_blamed_on_the_device():
    x = ops.parameter([1, 8], np.float32, name="x")
    with pytest.raises(ValueError, match="even in float32"):
        nbutils.compare_to_cpu(ov.Model([ops.sqrt(ops.negative(x))], [x]), X, "CPU")


def test_bad_model_files(tmp_path):
    xml = tmp_path / "model.xml"
    with pytest.raises(FileNotFoundError, match="no model file"):
        nbutils.compare_to_cpu(xml, X, "CPU")
    ov.save_model(overflowing_model(), xml)
    xml.with_suffix(".bin").write_bytes(b"cut")
    with pytest.raises(ValueError, match="cannot read"):
        nbutils.compare_to_cpu(xml, X, "CPU")
    xml.with_suffix(".bin").unlink()
    with pytest.raises(FileNotFoundError, match=r"model\.bin"):
        nbutils.compare_to_cpu(xml, X, "CPU")


@pytest.mark.parametrize("shape", [[], [1], [-1], [1, 1]])
def test_a_scalar_fills_an_input_of_one_element(shape):
    step = ops.parameter(shape, np.float32, name="step")
    model = ov.Model([ops.multiply(step, np.float32(3e4))], [step])
    assert nbutils.compare_to_cpu(model, {"step": 3}, "CPU", FLOAT32).ok
    assert nbutils.find_overflow(model, {"step": 3}).hot[0].peak == 9e4
