"""Notebook 06 in a reader's hands: changed picks, wrong files and their own models, in one kernel."""

import re

import nbformat
import openvino as ov

from tests.helpers import ROOT
from tests.notebooks.reader import Reader
from tools.commands import find_notebooks

NORM = "torch.nn.GroupNorm(2, 4)"
MISTAKES = {
    "'unet', [small]": "my_model is a str",
    f"{NORM}.eval(), small": "must be a list",
    "torch.nn.LayerNorm(8).eval(), [small]": "This LayerNorm has no plain GroupNorm",
    f"{NORM}, [small]": "my_model.eval()",
    f"{NORM}.eval().double(), [small.double()]": "not for float64",
    f"{NORM}.eval(), [small[:, :3]]": "fails on my_inputs",
    f"{NORM}.eval(), [small * torch.nan]": "return NaN",
}
TWO_ARGUMENTS = f"""
class Mine(torch.nn.Sequential):
    def forward(self, x, gain):
        return {{"sample": self[0](x) * gain, "note": None}}

my_model, my_inputs = Mine({NORM}).eval().bfloat16(), (small.bfloat16(), 2)
"""


def try_changed_picks(reader):
    reader.pick("device", "CPU")
    for cell in ("block-fuse", "cell-39"):
        assert "'AUTO' to 'CPU': run the cells from 'Choose'" in reader.run(cell).refusal
    assert "On CPU," in reader.run("cell-3", "cell-4", "block-fuse").text
    reader.pick_another_card()
    assert "torch_device was changed" in reader.run("cell-24").refusal


def try_own_modules(reader):
    reader.execute("small = torch.randn(1, 4, 8, 8)")
    for given, cause in MISTAKES.items():
        reader.execute(f"my_model, my_inputs = {given}")
        assert cause in reader.run("cell-46").refusal
    reader.execute(TWO_ARGUMENTS)
    assert "swapped in this Mine: 1." in reader.run("cell-46").text


def try_own_files(reader, folder):
    def fusing(text):
        reader.pick("model_file", text)
        return reader.run("cell-49")

    reader.execute("ov.save_model(pieces, 'my model.xml')")
    saved = folder / "exports" / "fused-3.xml"  # Run All made two
    assert f"Saved as {saved}" in fusing(' "my model.xml" ').text
    assert "GroupNormalization" in [node.get_type_name() for node in ov.Core().read_model(saved).get_ops()]
    assert "nothing was saved" in fusing(str(saved)).text
    (folder / "weights.safetensors").write_text("not a graph")
    for text in ("my modle.xml", "exports", "https://huggingface.co/stabilityai/sd-vae-ft-mse"):
        assert ".xml or .onnx" in fusing(text).refusal
    assert "cannot read" in fusing("weights.safetensors").refusal
    assert len([*saved.parent.glob("*.xml")]) == 3


def test_a_reader_gets_the_right_result_or_a_short_message(tmp_path):
    with Reader("06", tmp_path) as reader:
        reader.run_all()
        try_own_modules(reader)
        try_own_files(reader, tmp_path)
        try_changed_picks(reader)


def test_the_opencl_on_the_page_is_the_kernels_own():
    (path,) = find_notebooks(["06"])
    prose = "\n".join(cell.source for cell in nbformat.read(path, 4).cells)
    source = " ".join((ROOT / "nbutils/kernels/group_norm/common.cl").read_text(encoding="utf-8").split())
    (listing,) = re.findall(r"```c\n(.*?)```", prose, re.DOTALL)
    sums, merges = (" ".join(re.sub(r"// \d", "", part).split()) for part in listing.split("\n\n"))
    assert sums in source and merges in source
