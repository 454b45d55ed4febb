import sys
from importlib import metadata

import nbutils
import pytest
from nbutils import extras
from nbutils.ui import machine
from packaging.utils import canonicalize_name

from tests.helpers import needed_by, python

FRAMEWORKS = ("numpy", "openvino", "torch", "ipywidgets", "optimum")


def loaded_by(code):
    result = python(
        "-c", f"import sys, nbutils; {code}; print(*(m for m in {FRAMEWORKS} if m in sys.modules))"
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_frameworks_load_only_when_needed():
    assert loaded_by("nbutils.device_config('AUTO', {}); nbutils.resolve_device('GPU', ['GPU'])") == []
    assert loaded_by("import nbutils.__main__") == []
    assert "torch" not in loaded_by("nbutils.compare_to_cpu, nbutils.configure_pipeline")
    assert "openvino" not in loaded_by("nbutils.device_selector('torch')")
    assert loaded_by("nbutils.load_results, nbutils.explore_results") == ["numpy", "ipywidgets"]


def test_every_public_name_loads():
    assert all(getattr(nbutils, name) is not None for name in nbutils.__all__)


def test_telemetry_is_off():
    code = (
        "import os; os.environ.pop('OPENVINO_TELEMETRY_OPTOUT'); import nbutils, openvino_telemetry;"
        "print(openvino_telemetry.Telemetry.opted_out_by_env())"
    )
    assert python("-c", code).stdout.strip() == "True"


@pytest.mark.parametrize(
    ("missing", "code", "extra"),
    [
        ("openvino", "compile_model", "openvino"),
        ("openvino", "resolve_device('AUTO')", "openvino"),
        ("torch", "device_selector('torch')", "torch"),
        ("ipywidgets", "option", "ui"),
        ("huggingface_hub", "fetch_model('some/model')", "float16"),
        ("numba", "convert_checkpoint", "int8"),
        ("torch", "quantize", "torch"),
        ("pandas", "load_results", "results"),
        ("ipywidgets", "explore_results", "results"),
    ],
)
def test_a_missing_extra_names_itself(missing, code, extra):
    result = python("-c", f"import sys, nbutils; sys.modules['{missing}'] = None; nbutils.{code}")
    assert f'pip install ".[{extra}]"' in result.stderr.splitlines()[-1]


def test_devices_command():
    result = python("-m", "nbutils", "devices")
    assert result.returncode == 0
    assert f"AUTO picks {nbutils.resolve_device('AUTO')[0]}." in result.stdout
    assert f"auto picks {nbutils.torch_device()}." in result.stdout


@pytest.mark.parametrize(
    "arguments", [[], ["device"], ["cache", "wipe"], ["cache", "clear", "no-such-entry"]]
)
def test_a_mistake_gets_one_line(arguments):
    result = python("-m", "nbutils", *arguments)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)


def test_why_a_gpu_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(machine.ctypes.util, "find_library", lambda name: None)
    reasons = " ".join(machine.why_no_openvino_gpu("linux", tmp_path))
    assert all(cause in reasons for cause in ("no /dev/dri", "libOpenCL", "intel-opencl-icd"))
    for file in ("dev/dri/renderD128", "etc/OpenCL/vendors/intel.icd"):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()
    assert machine.why_no_openvino_gpu("linux", tmp_path) == [
        "libOpenCL is missing: install ocl-icd-libopencl1."
    ]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES" in machine.why_no_torch_gpu("cuda", "linux")[-1]
    assert "--torch xpu" in " ".join(machine.why_no_torch_gpu("cpu", "win32"))


def test_require(monkeypatch):
    nbutils.require(*extras.LIBRARIES)
    with pytest.raises(ValueError, match="no extra 'gpu'; there are openvino"):
        nbutils.require("gpu")
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ModuleNotFoundError, match=r'needs peft, .* pip install "\.\[compare\]"'):
        nbutils.require("ui", "compare")


def test_each_extra_installs_the_libraries_that_it_is_named_for():
    providers = metadata.packages_distributions()
    for extra, libraries in extras.LIBRARIES.items():
        installed = {canonicalize_name(wanted.name) for wanted in needed_by(extra)}
        assert not [name for name in libraries if not installed & {*map(canonicalize_name, providers[name])}]
        assert ("torch" in installed) == ("torch" in libraries), extra


def pretend_versions(monkeypatch, **pretended):
    real = extras.versions
    monkeypatch.setattr(extras, "versions", lambda *names: real(*names) | pretended)


def test_a_version_that_cannot_work_is_named_with_its_cure(monkeypatch):
    pretend_versions(monkeypatch, torch="2.16.0+xpu", transformers="5.27.1")
    nbutils.require("int8", "float16", "swin", "compare", "group-norm", "openvino")
    said = (
        r'needs torch<2\.16, not 2\.16\.0\+xpu and transformers.*, not 5\.27\.1: run pip install "\.\[sana\]"'
    )
    for call in (lambda: nbutils.require("sana"), lambda: nbutils.convert_sana("org/never-asked-for")):
        with pytest.raises(ImportError, match=said):
            call()


def test_a_vendors_early_build_counts_as_its_release(monkeypatch):
    pretend_versions(monkeypatch, torch="2.10.0a0+gitf00d")
    nbutils.require("int8")
    pretend_versions(monkeypatch, torch="2.9.1")
    with pytest.raises(ImportError, match=r"needs torch>=2\.10, not 2\.9\.1"):
        nbutils.require("int8")


@pytest.mark.parametrize(
    "error", [ImportError("cannot import name", name="transformers"), AttributeError("x")]
)
def test_a_failed_import_is_put_down_to_a_version_only_if_one_is_wrong(monkeypatch, error):
    with pytest.raises(type(error)) as raised, extras.explain_missing_extra("patch_swin", "swin"):
        raise error
    assert raised.value is error
    pretend_versions(monkeypatch, transformers="4.57.1")
    said = r'patch_swin needs transformers>=5\.5, not 4\.57\.1: run pip install "\.\[swin\]"'
    with pytest.raises(ImportError, match=said), extras.explain_missing_extra("patch_swin", "swin"):
        raise error
