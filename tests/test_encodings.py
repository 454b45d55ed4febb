"""Redirected, Windows' output is in the system's code page, which lacks most letters."""

import ast
import json
import os
import subprocess
import sys

import numpy as np
import openvino as ov
import pytest
from nbutils.models.inputs import _HELD_BACK_TEXTS

from tests.helpers import ROOT, X, overflowing_model

NAME = "模型 é"
CODE = f"""
import nbutils
from nbutils.__main__ import main

check = ["check", "{NAME}/model.xml", "--inputs", "x.npz"]
assert main([*check, "--repair", "{NAME}/repaired.xml"]) == 1
assert main([*check, "--repair", "{NAME}/again.xml", "--json"]) == 1
assert main(["cache"]) == 0
nbutils.repair_float16("{NAME}/model.xml", "x.npz", save_in="{NAME}")
"""


@pytest.mark.parametrize("encoding", ["cp1252", "cp866"])
def test_a_name_that_the_code_page_lacks_is_escaped_in_a_file(tmp_path, encoding):
    (tmp_path / NAME).mkdir()
    ov.save_model(overflowing_model(), tmp_path / NAME / "model.xml")
    np.savez(tmp_path / "x.npz", **X)
    variables = os.environ | {"PYTHONIOENCODING": encoding, "NBUTILS_CACHE_DIR": str(tmp_path / NAME)}
    with (tmp_path / "log").open("wb") as log:
        subprocess.run([sys.executable, "-c", CODE], stdout=log, cwd=tmp_path, env=variables, check=True)
    said = (tmp_path / "log").read_text(encoding)
    assert all(word in said for word in ("Wrote", "NBUTILS_CACHE_DIR moves it", "Saved as"))
    assert said.count(r"\u6a21\u578b") >= 4
    as_json, _ = json.JSONDecoder().raw_decode(said, said.index("{"))
    assert NAME in as_json["repaired_file"]


def test_our_own_text_fits_every_code_page():
    """So that `print(report)` works in a user's script. `ui/` and a model's inputs are never printed."""
    found = []
    for path in (ROOT / "nbutils").rglob("*.py"):
        nodes = [*ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
        docstrings = [node.value for node in nodes if isinstance(node, ast.Expr)]
        texts = [n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]
        if path.parent.name != "ui":
            found += [(path.name, text) for text in texts if isinstance(text, str) and not text.isascii()]
    assert not [(name, text) for name, text in found if text not in _HELD_BACK_TEXTS]
