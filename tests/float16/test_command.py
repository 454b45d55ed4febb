import json
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
import torch
from nbutils.__main__ import main
from nbutils.float16.openvino.runtime_info import SCALE_FACTOR_KEY

from tests.float16.cases import converted
from tests.helpers import X, overflowing_model


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with model.xml, hot.npz and cool.npz."""
    monkeypatch.chdir(tmp_path)
    ov.save_model(overflowing_model(), "model.xml")
    np.savez("hot.npz", **X)
    np.savez_compressed("cool.npz", np.ones((1, 8)))  # float64, and without a name

    def run(arguments):
        try:
            status = main(["check", *arguments.split()])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def test_exit_status(check):
    assert check("model.xml --inputs cool.npz --device cpu")[0] == 0
    status, text, _ = check("model.xml --inputs cool.npz --inputs hot.npz")
    assert status == 1
    assert "Smallest safe scale factor: 4" in text
    stamped = overflowing_model()
    stamped.set_rt_info("8.0", SCALE_FACTOR_KEY)
    ov.save_model(stamped, "stamped.xml")
    assert check("stamped.xml --inputs hot.npz")[0] == 0
    status, text, _ = check(".")  # a folder's inputs may be guessed
    assert (status, "INCONCLUSIVE in float16" in text) == (3, True)


def test_repair_and_json(check):
    status, text, _ = check("model.xml --inputs hot.npz --repair out.xml --device CPU --json")
    result = json.loads(text)
    assert (status, result["ok"], result["scan"]["scale_factor"], result["repaired_file"]) == (
        1,
        False,
        4,
        "out.xml",
    )
    assert result["scan"]["hot"][0]["name"] == "grow"
    assert result["repaired_on_device"]["ok"]
    assert check("out.xml --inputs hot.npz")[0] == 0


def test_the_status_follows_the_verdict_and_not_the_scan(check):
    model, inputs = converted("std_pool")
    ov.save_model(model, "pool.xml")
    np.savez("pool.npz", inputs[0])
    status, text, _ = check("pool.xml --inputs pool.npz --json")
    result = json.loads(text)
    assert (status, result["ok"], result["scan"]["hot"]) == (1, False, [])
    assert result["verdict"]["causes"][0]["kind"] == "rounding"
    assert set(result) - {"verdict"} == {
        *("ok", "status", "scan", "device", "left_out"),
        *("device_in_float32", "diagnosis", "repair", "repaired_file", "repaired_on_device"),
    }


def test_a_refused_repair_writes_nothing(check):
    x = ops.parameter([1, 8], np.float16, name="x")
    ov.save_model(ov.Model([ops.sin(ops.multiply(x, np.float16(77.7)))], [x]), "wave.xml")
    before = set(Path().iterdir())
    status, text, _ = check("wave.xml --inputs hot.npz --repair out.xml")
    assert (status, set(Path().iterdir())) == (1, before)
    assert "Wrote nothing: cannot repair" in text


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_onnx(check):
    module = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
    module[0].weight.data = 1000 * torch.rand(8, 8, generator=torch.Generator().manual_seed(0))
    torch.onnx.export(module, (torch.ones(1, 8),), "model.onnx", input_names=["x"], dynamo=False)
    status, text, _ = check("model.onnx --inputs hot.npz --repair out.xml --json")
    assert (status, json.loads(text)["scan"]["hot"][0]["module"]) == (1, "0")
    assert check("out.xml --inputs hot.npz")[0] == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("opset", "size", "warned"), [(14, 1000, True), (14, 1, False), (17, 1000, False)])
def test_an_onnx_file_that_is_right_only_when_fused(check, opset, size, warned):
    """Before opset 17, a LayerNorm is exported in pieces, and its squares are stored."""
    x = size * torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
    torch.onnx.export(torch.nn.LayerNorm(8), (x,), "norm.onnx", opset_version=opset, dynamo=False)
    np.savez("x.npz", x.numpy())
    status, text, _ = check("norm.onnx --inputs x.npz")
    assert (status, "This verdict is for OpenVINO's GPU plugin" in text) == (0, True)
    assert ("Other runtimes will overflow" in text) == warned


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"y": X["x"]}, "unknown input 'y'"),
        ({"x": np.ones(8)}, "shape [8]"),
        ({"x": np.ones((1, 8), complex)}, "dtype complex128"),
        ({"x": np.full((1, 8), np.nan)}, "NaN"),
        ({"x": np.array([{}])}, "cannot read"),
    ],
)
def test_bad_inputs_get_one_line_with_the_expected_ones(check, arrays, cause):
    np.savez("bad.npz", **arrays)
    status, text, error = check("model.xml --inputs bad.npz")
    assert (status, text, error.count("\n")) == (2, "", 1)
    assert cause in error
    assert "expects x: f32[1,8]" in error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("model.xml", "expects x: f32[1,8]"),
        ("model.xml --inputs none.npz", "does not exist"),
        ("model.xml --inputs model.bin", "not an .npz"),
        ("alone.xml --inputs hot.npz", "alone.bin"),
        ("hot.npz --inputs hot.npz", "cannot read"),
        ("model.xml --inputs hot.npz --device GPUU", "available devices"),
        ("model.xml --inputs hot.npz --repair model.xml", "exists"),
        ("model.xml --inputs hot.npz --repair out.onnx", "must end in .xml"),
        ("model.xml --inputs hot.npz --repair none/out.xml", "no folder"),
    ],
)
def test_other_mistakes(check, arguments, cause):
    Path("alone.xml").write_bytes(Path("model.xml").read_bytes())
    status, _, error = check(arguments)
    assert (status, error.count("\n")) == (2, 1)
    assert cause in error
