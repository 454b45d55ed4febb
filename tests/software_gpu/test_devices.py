import time

import nbutils
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from nbutils.store.cache import compiled_dir

from tests.helpers import SCALE, X, Y, overflowing_model

pytestmark = pytest.mark.filterwarnings("error::nbutils.FallbackWarning")


@pytest.mark.parametrize(
    "device",
    ["GPU", "gpu.0", "AUTO", "auto: gpu, cpu", "AUTO:-CPU", "MULTI:GPU", "HETERO:GPU,CPU", "BATCH:GPU(4)"],
)
def test_the_setting_reaches_the_gpu_and_is_needed(device):
    cache = {"CACHE_DIR": str(compiled_dir())}
    without, with_it = (
        nbutils.compare_to_cpu(overflowing_model(), X, device, {"GPU": cache | settings})
        for settings in ({}, SCALE)
    )
    assert (without.devices, without.ok) == (["GPU.0"], False)
    assert (with_it.devices, with_it.ok) == (["GPU.0"], True)
    assert 0 < with_it.relative_error < 0.002


@pytest.mark.parametrize("device", ["GPU", "AUTO", "HETERO:GPU,CPU"])
def test_a_numbered_gpu_wins_over_its_family(device):
    config = nbutils.device_config(device, {"GPU.0": SCALE, "GPU": {"ACTIVATIONS_SCALE_FACTOR": "2"}})
    compiled = ov.Core().compile_model(overflowing_model(), device, config)
    assert compiled.get_property("EXECUTION_DEVICES") == ["GPU.0"]
    assert compiled(X)[0] == pytest.approx(Y, rel=0.002)


@pytest.mark.parametrize("device", ["AUTO:-GPU", "AUTO:-GPU.0", "AUTO:CPU,GPU", "AUTO:NPU,GPU", "MULTI:-CPU"])
def test_resolve_device_agrees_with_openvino(device):
    config = nbutils.device_config(device, {"GPU": {"CACHE_DIR": str(compiled_dir())}})
    (used,) = ov.Core().compile_model(overflowing_model(), device, config).get_property("EXECUTION_DEVICES")
    assert used.removesuffix(".0") == nbutils.resolve_device(device)[0]


def test_plain_auto_answers_first_from_the_cpu():
    compiled = ov.Core().compile_model(overflowing_model(), "AUTO")
    assert compiled.get_property("EXECUTION_DEVICES") == ["(CPU)"]
    assert np.isfinite(compiled(X)[0]).all()
    deadline = time.monotonic() + 120
    while np.isfinite(compiled(X)[0]).all():
        assert time.monotonic() < deadline
        time.sleep(0.2)
    assert compiled.get_property("EXECUTION_DEVICES") == ["GPU.0"]


def test_a_value_that_the_gpu_refuses_falls_back_aloud():
    model = overflowing_model()
    with pytest.warns(nbutils.FallbackWarning, match="on CPU, because GPU did not take it"):
        compiled = nbutils.compile_model(model, "AUTO", {"GPU": {"ACTIVATIONS_SCALE_FACTOR": "large"}})
    assert compiled.get_property("EXECUTION_DEVICES") == ["CPU"]


def test_an_operation_that_the_gpu_lacks_falls_back_with_the_cause():
    x = ops.parameter([2, 2], np.float32, name="x")
    model = ov.Model([ov.opset14.inverse(x)], [x])
    with pytest.warns(nbutils.FallbackWarning, match="on CPU, because GPU did not take it: .*Inverse"):
        report = nbutils.compare_to_cpu(model, {"x": np.eye(2)}, "AUTO")
    assert report.devices == ["CPU"]


def test_the_stand_in_is_announced():
    assert "software GPU, a stand-in" in nbutils.describe_machine("openvino")
