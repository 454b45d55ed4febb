import warnings

import pytest
from hypothesis import example, given, settings, strategies as st
from nbutils import Device, describe_machine, device_config, device_selector, normalize_device, resolve_device

NO_GPU = ["CPU"]
LAPTOP = ["CPU", "GPU", "NPU"]
TWO_GPUS = ["CPU", "GPU.0", Device("GPU.1", kind="discrete")]
NVIDIA = ["CPU", {"name": "GPU", "vendor": "NVIDIA", "kind": "discrete"}]
MIXED = ["CPU", "GPU.0", Device("GPU.1", "NVIDIA", "discrete")]
FOREIGN_FIRST = ["CPU", Device("GPU.0", "NVIDIA", "discrete"), "GPU.1"]
pytestmark = pytest.mark.filterwarnings("ignore:.*is not Intel's")


@pytest.mark.parametrize(
    ("typed", "spelled"),
    [
        (" auto: gpu", "AUTO:GPU"),
        ("gpu . 1\n", "GPU.1"),
        ("Auto : - gpu , cpu,", "AUTO:-GPU,CPU"),
        ("batch:gpu ( 4 )", "BATCH:GPU(4)"),
        ("AUTO:", "AUTO"),
    ],
)
def test_normalize(typed, spelled):
    assert normalize_device(typed) == spelled


@pytest.mark.parametrize(
    ("device", "machine", "expected"),
    [
        ("CPU", LAPTOP, ["CPU"]),
        ("GPU", LAPTOP, ["GPU"]),
        ("GPU.0", LAPTOP, ["GPU"]),
        ("npu", LAPTOP, ["NPU"]),
        ("GPU", TWO_GPUS, ["GPU.0"]),
        ("GPU.1", TWO_GPUS, ["GPU.1"]),
        ("GPU", NVIDIA, ["GPU"]),
        ("AUTO", NO_GPU, ["CPU"]),
        ("AUTO", LAPTOP, ["GPU", "CPU"]),
        ("AUTO", TWO_GPUS, ["GPU.1", "GPU.0", "CPU"]),
        ("AUTO", NVIDIA, ["CPU"]),
        ("AUTO", MIXED, ["GPU.0", "CPU"]),
        ("AUTO", ["CPU", "OTHER", "GPU"], ["GPU", "OTHER", "CPU"]),
        ("AUTO:GPU,CPU", NO_GPU, ["CPU"]),
        ("AUTO:GPU,CPU", NVIDIA, ["GPU", "CPU"]),
        ("AUTO:GPU,CPU", TWO_GPUS, ["GPU.0", "GPU.1", "CPU"]),
        ("AUTO:GPU,CPU", FOREIGN_FIRST, ["GPU.1", "GPU.0", "CPU"]),
        ("AUTO:GPU.0,GPU.1", FOREIGN_FIRST, ["GPU.0", "GPU.1"]),
        ("AUTO", FOREIGN_FIRST, ["GPU.1", "CPU"]),
        ("MULTI:GPU", FOREIGN_FIRST, ["GPU.1", "GPU.0"]),
        ("AUTO:CPU,GPU", LAPTOP, ["CPU", "GPU"]),
        ("AUTO:NPU,GPU", LAPTOP, ["NPU", "GPU"]),
        ("AUTO:GPU.1,GPU", TWO_GPUS, ["GPU.1", "GPU.0"]),
        ("AUTO:-GPU", NO_GPU, ["CPU"]),
        ("AUTO:-GPU", LAPTOP, ["CPU"]),
        ("AUTO:-GPU", TWO_GPUS, ["CPU"]),
        ("AUTO:-GPU.0", LAPTOP, ["CPU"]),
        ("AUTO:-GPU.1", TWO_GPUS, ["GPU.0", "CPU"]),
        ("AUTO:GPU,-GPU.0", TWO_GPUS, ["GPU.1"]),
        ("MULTI:GPU(2),CPU", TWO_GPUS, ["GPU.0", "GPU.1", "CPU"]),
        ("hetero: gpu, cpu", TWO_GPUS, ["GPU.0", "CPU"]),
        ("BATCH:GPU(4)", LAPTOP, ["GPU"]),
    ],
)
def test_resolve(device, machine, expected):
    assert resolve_device(device, machine) == expected


@pytest.mark.parametrize(
    ("device", "cause"),
    [
        ("GPUU", "unknown device 'GPUU'"),
        ("cuda", "unknown device 'CUDA'"),
        ("AUTO:GPUU,CPU", "unknown device 'GPUU'"),
        ("AUTO:-GUP", "unknown device 'GUP'"),
        ("AUOT:GPU", "'AUOT'"),
        ("GPU.1", "'GPU.1' is not present"),
        ("NPU", "'NPU' is not present"),
        ("MULTI:NPU,CPU", "'NPU' is not present"),
        ("HETERO:NPU,CPU", "'NPU' is not present"),
        ("AUTO:NPU", "no device that"),
        ("AUTO:-GPU,-CPU", "no device that"),
        ("AUTO:GPU,CPU,-GPU", "both names and excludes"),
        ("GPU,CPU", "cannot read"),
        ("AUTO:GPU,,CPU", "cannot read"),
        ("AUTO:AUTO", "cannot read"),
        ("BATCH:GPU(0)", "cannot read"),
        ("BATCH:GPU,CPU", "exactly one"),
        ("HETERO:-GPU", "exclude"),
        ("MULTI", "needs a list"),
        ("GPU(4)", "count"),
        ("CPU.0", "no number"),
        (" ", "empty"),
    ],
)
def test_a_mistake_names_its_cause_and_lists_the_devices(device, cause):
    with pytest.raises(ValueError, match=f"{cause}.*available devices: CPU, GPU$"):
        resolve_device(device, ["CPU", "GPU"])


@pytest.mark.parametrize(
    ("device", "is_foreign"),
    [
        *((device, True) for device in ("GPU", "AUTO:GPU.0,CPU", "AUTO:GPU,-GPU.1", "HETERO:CPU,GPU")),
        *((device, False) for device in ("GPU.1", "AUTO", "AUTO:GPU,CPU", "AUTO:CPU,GPU.0")),
    ],
)
def test_choosing_another_makers_gpu_is_said(device, is_foreign):
    with warnings.catch_warnings(record=True, action="always") as caught:
        resolve_device(device, FOREIGN_FIRST)
    assert ["GPU.0 is not Intel's (NVIDIA)" in str(item.message) for item in caught] == [True] * is_foreign


def test_the_machine_and_its_dropdown_mark_another_makers_gpu(monkeypatch):
    present = [Device("CPU", product="Core"), Device("GPU", "NVIDIA", product="GeForce")]
    monkeypatch.setattr("nbutils.openvino.devices.present_devices", lambda: present)
    assert "GeForce, not Intel's" in describe_machine("openvino")
    assert ("GPU (GeForce, not Intel's)", "GPU") in device_selector().options


def test_a_widget_in_place_of_its_value_is_explained():
    with pytest.raises(TypeError, match=r"\.value"):
        resolve_device(object())


def must_be_accepted(mode, entries, machine):
    """Names only devices that the machine has, each once, and as many as its mode takes."""
    names = [d if isinstance(d, str) else d["name"] if isinstance(d, dict) else d.name for d in machine]
    families = [entry.upper()[:3] for entry in entries]
    present = all(entry.upper() in {*names, *(name[:3] for name in names)} for entry in entries)
    counts = {"": {1}, "BATCH:": {1}, "auto:": {0, 1, 2, 3}}.get(mode, {1, 2, 3})
    return present and len({*families}) == len(entries) and len(entries) in counts


@example(mode="auto:", entries=["gpu", "CPU"], machine=LAPTOP)
@example(mode="MULTI:", entries=["GPU.1", "CPU"], machine=TWO_GPUS)
@settings(derandomize=True, database=None, max_examples=300, deadline=None)
@given(
    mode=st.sampled_from(["", "auto:", "MULTI:", "HETERO :", "BATCH:"]),
    entries=st.lists(
        st.sampled_from(["CPU", "gpu", "GPU.0", "GPU.1", "NPU", "-GPU", "-GPU.1", "-CPU"]), max_size=3
    ),
    machine=st.sampled_from([NO_GPU, LAPTOP, TWO_GPUS, NVIDIA, MIXED]),
)
def test_every_device_that_may_run_gets_its_own_settings(mode, entries, machine):
    device = mode + ", ".join(entries)
    try:
        candidates = resolve_device(device, machine)
    except ValueError:
        assert not must_be_accepted(mode, entries, machine)
        return
    assert candidates
    config = device_config(device, {name: {"for": name} for name in ("CPU", "GPU", "NPU", "GPU.1")})
    for name in candidates:
        routed = config.get("DEVICE_PROPERTIES")
        delivered = config if routed is None else routed.get(name) or routed[name[:3]]
        assert delivered["for"] == (name if name == "GPU.1" else name[:3])
