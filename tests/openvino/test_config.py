import copy

import nbutils
import openvino as ov
import pytest
from nbutils import compile_model, device_config

from tests.helpers import SCALE, X, Y, overflowing_model

PER_DEVICE = {"gpu": {"A": 1, "B": 1}, "GPU.1": {"B": 2}, "CPU": {"C": 3}}


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("CPU", {"C": 3}),
        ("NPU", {}),
        ("GPU", {"A": 1, "B": 1}),
        ("gpu.1", {"A": 1, "B": 2}),
        ("BATCH:GPU.1(4)", {"A": 1, "B": 2}),
        ("AUTO:-GPU", {"DEVICE_PROPERTIES": {"CPU": {"C": 3}}, "ENABLE_STARTUP_FALLBACK": False}),
        ("HETERO:GPU.0,CPU", {"DEVICE_PROPERTIES": {"GPU": {"A": 1, "B": 1}, "CPU": {"C": 3}}}),
        ("MULTI:GPU", {"DEVICE_PROPERTIES": {"GPU": {"A": 1, "B": 1}, "GPU.1": {"A": 1, "B": 2}}}),
    ],
)
def test_routing(device, expected):
    assert device_config(device, PER_DEVICE) == expected


@pytest.mark.parametrize("device", ["GPU", "AUTO"])
def test_base_is_merged_and_the_callers_dicts_are_left_alone(device):
    base = {"A": 0, "D": 4, "DEVICE_PROPERTIES": {"GPU": {"A": -1, "E": 5}}}
    before = copy.deepcopy((PER_DEVICE, base))
    config = device_config(device, PER_DEVICE, base)
    delivered = config | config.get("DEVICE_PROPERTIES", {}).get("GPU", {})
    assert [delivered[key] for key in "ADE"] == [1, 4, 5]
    for settings in config.get("DEVICE_PROPERTIES", {}).values():
        settings.clear()
    assert before == (PER_DEVICE, base)


@pytest.mark.parametrize(
    ("per_device", "cause"),
    [(SCALE, "maps each device"), ({"GUP": SCALE}, "unknown device"), ({"AUTO": SCALE}, "physical")],
)
def test_bad_per_device(per_device, cause):
    with pytest.raises(ValueError, match=cause):
        device_config("CPU", per_device)


@pytest.mark.parametrize("device", ["CPU", "BATCH:CPU(4)"])
def test_the_unrouted_setting_crashes_the_cpu(device):
    with pytest.raises(RuntimeError, match="ACTIVATIONS_SCALE_FACTOR"):
        ov.Core().compile_model(overflowing_model(), device, SCALE)


@pytest.mark.parametrize(
    "device", ["cpu", "AUTO", "auto: -gpu", "AUTO:NPU,CPU", "MULTI:CPU", "HETERO:CPU", "BATCH:CPU(4)"]
)
def test_openvino_accepts_the_config(device):
    config = device_config(device, {"GPU": SCALE, "CPU": nbutils.FLOAT32})
    compiled = ov.Core().compile_model(overflowing_model(), nbutils.normalize_device(device), config)
    assert compiled(X)[0] == pytest.approx(Y, rel=1e-3)  # bfloat16 would miss this


def test_a_missing_first_choice_is_reported():
    with pytest.warns(nbutils.FallbackWarning, match=r"on CPU, because GPU\.9 is not present"):
        compile_model(overflowing_model(), "AUTO:GPU.9,CPU")


@pytest.mark.filterwarnings("error")
def test_asking_for_the_cpu_is_no_fallback(tmp_path):
    ov.save_model(overflowing_model(), tmp_path / "model.xml")
    assert compile_model(tmp_path / "model.xml", "auto:-gpu").get_property("EXECUTION_DEVICES") == ["CPU"]


def test_a_misspelt_setting_is_refused_although_auto_accepts_it():
    per_device = {"CPU": {"INFERENCE_PRECISION_HIMT": "f32"}}
    ov.Core().compile_model(overflowing_model(), "AUTO:CPU", device_config("AUTO:CPU", per_device))
    with pytest.raises(ValueError, match="did you mean 'INFERENCE_PRECISION_HINT'"):
        compile_model(overflowing_model(), "AUTO:CPU", per_device)


@pytest.mark.parametrize("device", ["CPU", "AUTO:CPU"])
def test_a_bad_value_is_one_line(device):
    with pytest.raises(
        RuntimeError, match=r"^\S+ cannot compile this model: Wrong value fp32.*f32"
    ) as raised:
        compile_model(overflowing_model(), device, {"CPU": {"INFERENCE_PRECISION_HINT": "fp32"}})
    assert "\n" not in str(raised.value)
