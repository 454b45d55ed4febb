import math

import nbutils
import numpy as np
import pytest
import torch
from nbutils.models.compare import compare_outputs

LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 3.5], [3.0, 4.0], 0.1),
        ([3.0, 3.5, -65504], [3.0, 4.0, LOWEST], 0.1),  # a masked logit hides nothing
        ([1.0, -math.inf], [1.0, -math.inf], 0),
        ([1.0, -math.inf], [1.0, -1e5], math.inf),
        ([1.0, math.nan], [1.0, 1.0], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
        ([50000, 7], [50000, 8], 0.5),  # a wrong token, however small its id
        (np.uint8([101, 99]), np.uint8([100, 100]), 0.01),  # pixels
    ],
)
def test_the_error_of_an_output(actual, expected, error):
    assert compare_outputs([{"y": np.array(actual)}], [{"y": np.array(expected)}]) == {
        "y": pytest.approx(error)
    }


def test_the_worst_sample_and_a_missing_output_count():
    one = np.ones(1)
    assert compare_outputs([{"a": 2 * one}, {"a": one}], [{"a": one}, {"a": one, "b": one}]) == {
        "a": 1,
        "b": math.inf,
    }


def test_a_large_output_of_a_module_does_not_hide_a_small_one():
    expected = {"image": torch.full((1000,), 1e4), "scores": (torch.ones(2), None)}
    actual = {"image": expected["image"].bfloat16(), "scores": (torch.zeros(2), None)}
    errors = nbutils.output_errors(actual, expected)
    assert errors == {"output.image": pytest.approx(0.0016), "output.scores.0": 1}


def test_outputs_without_values_are_refused():
    for nothing in ("text", torch.ones(0)):
        with pytest.raises(ValueError, match="no tensor to compare"):
            nbutils.output_errors(nothing, nothing)
