import shutil
import sysconfig
from types import SimpleNamespace

import pytest
import torch
from nbutils.kernels.int8 import dispatch
from torch.overrides import TorchFunctionMode

from tests.devices import GPUS
from tests.helpers import python

pytest.importorskip("triton", reason="Triton comes with torch's GPU builds for Linux")

from nbutils.kernels.int8 import triton_backend
from triton.runtime import build

CUDA, XPU = torch.device("cuda:0"), torch.device("xpu:0")


@pytest.mark.slow
@pytest.mark.parametrize("arch", [70, 80, 90, "gfx90a"])
def test_compiles_ahead_of_time(arch, tmp_path):
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = python("tests/kernels/int8/compile_triton.py", arch, env=env)
    assert result.stdout.strip() == "20", result.stderr[-3000:]


class OnThisMachine(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        where = {"device": [*GPUS, "cpu"][0]} if func is torch.ones else {}
        return func(*args, **(kwargs or {}) | where)


@pytest.fixture
def gpus(monkeypatch):
    """Pretend GPUs. Before each call of the kernels, `build_launcher` runs."""
    machine = SimpleNamespace(capability=(7, 0), build_launcher=lambda: None, launches=0)
    machine.quantize = triton_backend.quantize

    def launch(*arguments):
        machine.launches += 1
        machine.build_launcher()
        return machine.quantize(*arguments)

    monkeypatch.setattr(triton_backend, "quantize", launch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: machine.capability)
    dispatch._triton_failure.cache_clear()
    with OnThisMachine():
        yield machine
    dispatch._triton_failure.cache_clear()


def test_it_is_chosen_after_one_launch_on_each_device(gpus):
    for device in (CUDA, XPU, CUDA, XPU):
        assert dispatch.default_backend(device) == "triton"
        assert dispatch.load("triton", device) is triton_backend
    assert gpus.launches == 2


def test_it_is_not_tried_on_gpus_that_it_does_not_support(gpus):
    gpus.capability = (6, 1)
    assert dispatch.default_backend(CUDA) == dispatch.default_backend(torch.device("mps")) == "torch"
    assert not gpus.launches


def assert_given_up(gpus, device, cause):
    with pytest.warns(UserWarning, match=f"{cause}.*using the slower backend 'torch'"):
        assert dispatch.default_backend(device) == "torch"
    for kernel in ("int8", "int8.linear"):
        with pytest.raises(RuntimeError, match=f"^Triton cannot run on {device} .*{cause}") as refusal:
            dispatch.load("triton", device, kernel)
        assert "\n" not in str(refusal.value)
    assert gpus.launches == 1


@pytest.mark.skipif(not shutil.which("gcc"), reason="this needs gcc")
def test_a_compiler_without_pythons_headers(gpus, monkeypatch, tmp_path, capfd):
    """Triton's own build step, with the machine's compiler."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_paths", lambda **_: {"include": str(tmp_path)})
    gpus.build_launcher = lambda: build.compile_module_from_src("#include <Python.h>", "launcher")
    assert_given_up(gpus, CUDA, r"ended with status 1\). It needs a C compiler and Python.h")
    assert "Python.h" in capfd.readouterr().err


# What Intel's Triton raises, in runtime/build.py and in its driver.py. The first is the compiler's output.
NO_HEADER = """In file included from main.cpp:15:
sycl_functions.h:14:10: fatal error: level_zero/ze_api.h: No such file or directory
   14 | #include <level_zero/ze_api.h>
compilation terminated.
"""


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (RuntimeError(NO_HEADER), "ze_api.h: No such file.*Level Zero"),
        (RuntimeError("Failed to find C++ compiler."), r"Failed to find C\+\+ compiler"),
        (AssertionError("sycl headers not found"), "sycl headers not found"),
    ],
)
def test_an_intel_gpu_without_its_build_tools(gpus, error, cause):
    def fail():
        raise error

    gpus.build_launcher = fail
    assert_given_up(gpus, XPU, cause)


def test_a_launch_that_computes_nothing(gpus):
    gpus.quantize = lambda weight, _: (torch.zeros_like(weight, dtype=torch.int8), weight)
    assert_given_up(gpus, CUDA, "gave 0, not 127")
