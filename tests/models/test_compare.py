import math

import nbutils
import numpy as np
import pytest
import torch
from nbutils.models.compare import compare_outputs, relative_error, without_padding

LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 3.5], [3.0, 4.0], 0.1),
        ([3.0, 3.5, -1e4], [3.0, 4.0, -1e4], 0.1),
        ([3.0, 3.5, -50, -1e4, -2e4], [3.0, 4.0, -50, -1e4, -2e4], 0.1),
        ([3.0, 3.5, -math.inf], [3.0, 4.0, -1e9], 0.1),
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


def noisy(shape, noise=0.001):
    rng = np.random.default_rng(0)
    expected = rng.normal(size=shape)
    return expected + noise * rng.normal(size=shape), expected


def error_of(actual, expected):
    return compare_outputs([{"y": actual}], [{"y": expected}])["y"]


@pytest.mark.parametrize(
    ("shape", "lost"),
    [((2, 4096, 64), np.s_[1, 7]), ((4096, 10), np.s_[7]), ((1, 3, 128, 128), np.s_[0, :, 5, 9])],
    ids=["token", "sample", "pixel"],
)
def test_one_lost_position_is_not_pooled_away(shape, lost):
    actual, expected = noisy(shape)
    assert error_of(actual, expected) < 0.002
    expected[lost], actual[lost] = 1.5, 0
    assert relative_error(actual, expected) < 0.05 < error_of(actual, expected)


def test_a_large_sample_or_position_hides_no_small_one():
    for large in (np.s_[0], np.s_[:, 0]):
        actual, expected = noisy((2, 20, 64), 0.2)
        actual[large] = expected[large] = 200 * expected[large]
        assert relative_error(actual, expected) < 0.01 < 0.1 < error_of(actual, expected)


def test_values_near_zero_and_the_tail_of_rounding_are_no_alarm():
    assert error_of(*noisy((1000, 1), 0.005)) < 0.01
    actual, expected = noisy((1, 1500, 384), 0.007)
    actual[0, 9] *= 1.4  # as in Whisper's encoder
    assert error_of(actual, expected) < 0.02
    actual[0, 9], expected[0, 9] = 0, expected[0, 9] / 2
    assert error_of(actual, expected) > 0.4


def test_padding_is_left_out_by_the_mask_of_its_own_side():
    ones, mask = np.ones((2, 3, 4)), np.array([[0, 1, 1], [1, 1, 1]])
    outputs = {"logits": ones, "encoder_states": ones, "pooled": ones[..., 0]}
    for inputs, masked in [
        ({}, {"logits", "encoder_states"}),
        ({"decoder_input_ids": mask}, {"encoder_states"}),
    ]:
        left = without_padding(outputs, inputs | {"attention_mask": mask})
        assert {name for name, values in left.items() if not values.all()} == masked
        assert (left["encoder_states"][..., 0] == mask).all() and ones.all()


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
