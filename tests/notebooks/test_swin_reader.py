"""Notebook 04 in a reader's hands: wrong names, changed picks and cells run twice, in one kernel."""

import nbformat
import pytest
import transformers
from nbclient import NotebookClient

from tools.commands import find_notebooks

SMALL = {"embed_dim": 8, "depths": [2], "num_heads": [1]}
LAYER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
AS_ON_A_GAUDI = f"""
pretrained = transformers.SwinForImageClassification(transformers.SwinConfig(**{SMALL}))
weights, counter = "a small Swin", itertools.count(0, 7)
nbutils.compilations = lambda device: next(counter)
"""


def said(cell):
    assert not [output.evalue for output in cell.outputs if output.output_type == "error"]
    return "".join(output.get("text") or output.data["text/plain"] for output in cell.outputs)


def answers_in(folder):
    for name, config in {
        "swinv2": transformers.Swinv2Config(image_size=56, **SMALL),  # with no preprocessor config
        "text": transformers.BertConfig(vocab_size=30, **LAYER),
        "sound": transformers.ASTConfig(max_length=32, num_mel_bins=16, **LAYER),
    }.items():
        transformers.AutoModel.from_config(config).save_pretrained(folder / name)
    (folder / "empty").mkdir()
    (path,) = find_notebooks(["04"])
    code = {cell.id: cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"}

    def having(*texts):
        return [source for source in code.values() if any(text in source for text in texts)]

    *_, last = code.values()
    opening = [*list(code.values())[:6], 'FAMILIES = ["Swin", "Swinv2"]', AS_ON_A_GAUDI]
    tuning = [source for name, source in code.items() if name.startswith("tune-")]
    own = having("def load(", "def audit_by_name(", "nbutils.option(")
    names = ["swinv2", "swinv2", "microsoft/resnet-5O", " text ", "sound", "empty"]
    picks = [f"vision_model.value = {name!r}\n{last}" for name in names]
    sources = [*opening, *tuning, *own, *picks]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, sources)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        NotebookClient(notebook, kernel_name="python3", allow_errors=True, timeout=300).execute(cwd=folder)
    return list(map(said, notebook.cells))


def test_each_report_is_of_the_model_named_now_and_habanas_count_is_beside_ours(tmp_path):
    answers = answers_in(tmp_path)
    swinv2, again, wrong, text, sound, empty = answers[-6:]
    before, after = swinv2.split("Patched:")
    assert swinv2 == again and "a Swinv2Model" in before and "1 upload " in before and "0 uploads" in after
    assert text.startswith("text, a BertModel, on input_ids") and "in one forward pass" in text
    for answer, cause in ((wrong, "resnet-5O is not"), (sound, "needs input_values"), (empty, "no config")):
        assert answer.startswith("No audit of") and cause in answer and answer.count("\n") == 1

    (table,) = [answer for answer in answers if "new signatures" in answer]
    counts = [line.split()[-8:] for line in table.splitlines() if "Habana compiled" in line]
    assert counts == [["7"] * 8] * 2 and "needs a Gaudi" not in table
