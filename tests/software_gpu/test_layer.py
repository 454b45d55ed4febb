"""Kernels that count on a GPU's threads running in step. Without layer.c's edits, both are wrong."""

import nbutils
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest


def depthwise(x, side=5):
    weight = np.random.default_rng(1).standard_normal((x.shape[1], 1, 1, side, side), np.float32)
    return ops.group_convolution(x, weight, [1, 1], [side // 2] * 2, [side // 2] * 2, [1, 1])


CASES = {
    "depthwise": ((1, 8, 9, 9), depthwise),
    "permute": ((1, 12, 20, 1), lambda x: ops.transpose(x, [0, 2, 1, 3])),
}


@pytest.mark.parametrize(("shape", "build"), CASES.values(), ids=CASES)
def test_right_in_float32(shape, build):
    x = ops.parameter(shape, np.float32, name="x")
    inputs = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
    report = nbutils.compare_to_cpu(ov.Model([build(x)], [x]), inputs, "GPU", {"GPU": nbutils.FLOAT32})
    assert report.devices == ["GPU.0"] and report.relative_error < 1e-5
