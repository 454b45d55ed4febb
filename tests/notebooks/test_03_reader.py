"""Notebook 03 with a reader's own model, their mistakes and changed picks."""

import nbutils
import numpy as np
import openvino as ov

from tests.helpers import X, overflowing_model
from tests.notebooks.reader import Reader

CHECK, REPAIR = "my_verdict =", "saved ="


def test_a_reader(tmp_path):
    ov.save_model(overflowing_model(), tmp_path / "mine.xml")
    np.savez(tmp_path / "mine.npz", **X)
    (tmp_path / "weights.pt").touch()
    repaired = tmp_path.resolve() / "repaired"
    with Reader("03", tmp_path) as reader:
        answers = reader.run_all()
        assert f"Saved as {repaired / 'flan-t5-small-'}" in answers[reader.find(REPAIR).id].text

        for name, cure in {
            "google/flan-t5-smal": "not a folder or in a local cache",
            "https://huggingface.co/google/flan-t5-small": "give the id google/flan-t5-small",
            "mien.xml": "there is no model file",
            "weights.pt": "ov.convert_model",
        }.items():
            reader.pick("my_model", name)
            assert cure in reader.run(CHECK).refusal
            assert cure in reader.run(REPAIR).refusal

        reader.pick("my_model", ' "mine.xml" ')
        assert "run the cells from 'Your own model'" in reader.run(REPAIR).refusal
        assert "GUESSED" in reader.run(CHECK).text
        reader.pick("my_inputs", "mien.npz")
        assert "does not exist" in reader.run(CHECK).refusal
        reader.pick("my_inputs", "mine.npz")
        assert "its result reaches 240,000" in reader.run(CHECK).text
        for file in (repaired / "mine-1.xml", repaired / "mine-2.xml"):
            assert f"Saved as {file}" in reader.run(REPAIR).text
            assert nbutils.check_float16(file, X).ok

        reader.pick("device", "CPU")
        assert "run the cells from 'Choose'" in reader.run("compare_to_cpu").refusal
        assert "repaired on CPU" in reader.run("read_picks(device)", "compare_to_cpu").text
