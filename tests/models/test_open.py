"""Each kind of folder is named for what it is, by every tool that cannot take it."""

import json

import nbutils
import numpy as np
import onnx.parser
import openvino as ov
import openvino.opset13 as ops
import pytest
from nbutils.__main__ import main

from tests.helpers import X, graph, overflowing_model
from tests.mock_hub import serving

BERT = {"config.json": {"model_type": "bert"}, "model.safetensors": ""}
FOLDERS = {
    "a diffusers model; .*pytorch": {
        "config.json": {"_class_name": "AutoencoderKL"},
        "diffusion_pytorch_model.safetensors": "",
        "sdxl_vae.safetensors": "",
    },
    "a diffusers pipeline; .*openvino": {"model_index.json": {}, "vae/config.json": {}},
    "a peft adapter; merge": {"adapter_config.json": {}, "adapter_model.safetensors": ""},
    "an OpenVINO model; .*nbutils check": {
        "config.json": {"model_type": "bert"},
        "model.xml": "",
        "model.bin": "",
    },
    "an ONNX model; .*nbutils check": {"config.json": {"model_type": "bert"}, "onnx/model.onnx": ""},
    "a timm model; .*timm.create_model": {
        "config.json": {"architecture": "resnet18"},
        "model.safetensors": "",
    },
    "already quantized by another tool": BERT
    | {"config.json": {"quantization_config": {"quant_method": "gptq"}}},
    "neither a transformers nor a diffusers model": BERT | {"config.json": {"layers": 3}},
    "a folder with no config.json.*did you mean .*best": {
        f"best/{name}": text for name, text in BERT.items()
    },
}


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


@pytest.mark.parametrize("said", FOLDERS)
def test_a_refusal_names_the_kind_and_the_tool_that_takes_it(said, tmp_path, monkeypatch):
    folder = make(tmp_path / "model", FOLDERS[said])
    tools = [nbutils.load_quantized, nbutils.load_model]
    if not said.startswith("a diffusers"):
        tools.append(lambda name: nbutils.convert_checkpoint(name, tmp_path / "out"))
    if "pipeline" not in said:
        tools.append(nbutils.find_sana)
    if "a diffusers model;" not in said:
        tools.append(lambda name: nbutils.check_float16(name, runtime="pytorch"))
    with serving(folder, tmp_path, monkeypatch) as hub:
        for tool in tools:
            for name in (folder, "some/model"):
                with pytest.raises(ValueError, match=f"it is {said}"):
                    tool(name)
    assert all(name.endswith(".json") for name in hub.downloaded)


@pytest.mark.parametrize(
    ("file", "text", "said"),
    [
        ("config.json", '{"a":' * 100_000 + "1" + "}" * 100_000, "is nested"),
        ("config.json", '{"a":' + "[" * 400 + "]" * 400 + "}", "is nested"),
        ("tokenizer_config.json", "[" * 100_000, "is nested"),
        ("model.safetensors.index.json", "[" * 100_000, "is nested"),
        (
            "config.json",
            '{"model_type": "bert", "num_hidden_layers": 1000000}',
            "sets num_hidden_layers to 1,000,000",
        ),
        ("config.json", '{"model_type": "clip", "vision_config": {"depths": [2, 1000000]}}', "sets depths"),
    ],
    ids=lambda value: value[:24],
)
def test_an_absurd_file_is_refused_by_name(file, text, said, tmp_path):
    folder = make(tmp_path / "model", BERT | {file: text})
    for tool in (
        lambda name: nbutils.convert_checkpoint(name, tmp_path / "out"),
        nbutils.load_quantized,
        nbutils.check_float16,
    ):
        with pytest.raises(ValueError, match=f"{file} {said}"):
            tool(folder)


def save_onnx(path, gain):
    a, b = (", ".join([str(value)] * 64) for value in (gain, 0.001))
    header = '<ir_version: 8, opset_import: ["": 17]> m (float[1, 8] x) => (float[1, 8] y)'
    body = f"<float[8, 8] a = {{{a}}}, float[8, 8] b = {{{b}}}>"
    onnx.save(onnx.parser.parse_model(f"{header} {body} {{ h = MatMul(x, a) y = MatMul(h, b) }}"), path)


def test_every_graph_in_a_folder_is_checked_and_other_xml_is_not(tmp_path, capsys):
    folder = make(tmp_path / "model", {"labels.xml": "<labels><network/></labels>"})
    ov.save_model(graph(ops.relu), folder / "model.xml")
    save_onnx(folder / "fine.onnx", 1.0)
    save_onnx(folder / "model.onnx", 300.0)
    np.savez(tmp_path / "x.npz", **X)
    arguments = ["--inputs", str(tmp_path / "x.npz"), "--json"]
    assert main(["check", str(folder), *arguments, "--repair", str(tmp_path / "out")]) == 1
    result = json.loads(capsys.readouterr().out)
    verdicts = {name: part["ok"] for name, part in result["verdict"]["parts"].items()}
    assert verdicts == {"model": True, "fine.onnx": True, "model.onnx": False}
    assert result["left_out"] == [{"name": "model.onnx", "reason": "its repair is model.onnx.xml"}]
    assert (tmp_path / "out" / "labels.xml").exists()
    repaired = nbutils.check_float16(tmp_path / "out", X)
    assert repaired.ok and len(repaired.parts) == 3


def test_two_graphs_with_one_role_and_a_damaged_one(tmp_path):
    ov.save_model(graph(ops.relu), tmp_path / "model.xml")
    ov.save_model(overflowing_model(), tmp_path / "openvino_model.xml")
    assert not nbutils.check_float16(tmp_path, X).ok
    (tmp_path / "openvino_model.xml").write_text("")
    with pytest.raises(ValueError, match=r"cannot read .*openvino_model\.xml"):
        nbutils.check_float16(tmp_path, X)
