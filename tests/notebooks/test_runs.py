import contextlib
import os
import re
import shutil
import socket

import nbformat
import nbutils
import pytest
from nbclient import NotebookClient

from tests.helpers import ROOT, python, run_under_nbval, uses_openvino
from tools.commands import NOTEBOOKS, find_notebooks

NOT_ON_GAUDI = ("openvino", "optimum", "nncf", "diffusers", "numba", "torchvision", "accelerate")
DOWNLOADS = {
    "03": ["google/flan-t5-small"],
    "04": ["microsoft/swin-tiny-patch4-window7-224"],
    "05": ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"],
    "06": ["stabilityai/sd-vae-ft-mse"],
    "07": ["facebook/dinov2-small"],
}


@pytest.mark.parametrize("notebook", find_notebooks(), ids=lambda path: path.stem)
def test_a_copy_runs_offline_with_no_clicks(notebook, tmp_path):
    number = notebook.name[:2]
    for name in DOWNLOADS.get(number, []):
        with contextlib.suppress(FileNotFoundError):  # the notebook falls back, or fails with this error
            nbutils.fetch_model(name)
    if number == "07":
        shutil.copytree(NOTEBOOKS / "method_results", tmp_path / "method_results")
    variables = {"HF_HUB_OFFLINE": "1"}
    if not uses_openvino(notebook):
        blocked = [name for name in NOT_ON_GAUDI if (name, number) != ("accelerate", "07")]  # peft needs it
        (tmp_path / "sitecustomize.py").write_text(
            f"import sys; sys.modules.update(dict.fromkeys({blocked}))"
        )
        variables["PYTHONPATH"] = os.pathsep.join([str(tmp_path), str(ROOT)])
        assert "ModuleNotFoundError" in python("-c", "import openvino", env=variables).stderr
    run_under_nbval(shutil.copy(notebook, tmp_path), **variables)


def test_sana_runs_with_other_picks():
    (notebook,) = find_notebooks(["02"])
    run_under_nbval(
        notebook,
        NBUTILS_MODEL="mini-sprint",
        NBUTILS_COMPRESSION="int4",
        NBUTILS_FIX="factor",
        NBUTILS_DEVICE="cpu",
    )


def opening(number, last):
    """A notebook's code, up to the first cell that matches `last`."""
    (path,) = find_notebooks([number])
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    return cells[: next(i for i, cell in enumerate(cells) if re.search(last, cell.source)) + 1]


def run_in_one_kernel(openings, folder):
    """One kernel saves importing the frameworks for each notebook."""
    cells = [cell for cells in openings for cell in cells]
    for index, cell in enumerate(cells):
        cell.id = f"cell-{index}"
    notebook = nbformat.v4.new_notebook(cells=cells)
    NotebookClient(notebook, kernel_name="python3", allow_errors=True, timeout=300).execute(cwd=str(folder))


@pytest.mark.usefixtures("empty_cache")
def test_with_no_cache_and_no_network_each_says_so_before_any_long_work(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    openings = {n: opening(n, r"nbutils\.(find_sana|export_model|fetch_model)") for n in ("02", *DOWNLOADS)}
    alone = opening("07", "method_results")
    (tmp_path / "method_results").mkdir()
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        leave = [nbformat.v4.new_code_cell("%cd elsewhere")]
        (tmp_path / "elsewhere").mkdir()
        run_in_one_kernel([*openings.values(), leave, alone], tmp_path)
    for number, cells in openings.items():
        said = cells[-1].outputs[0]
        assert len(cells) <= 7 and "the hub is out of reach" in str(said), number
        if number in ("02", "04", "06"):
            assert "stand-in" in "".join(output.text for output in cells[-1].outputs)
        else:
            assert len(said.traceback) == 1
    assert "needs notebooks/method_results beside this notebook" in alone[-1].outputs[0].evalue
