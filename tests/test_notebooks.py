import os

import nbformat
import pytest

from tests.helpers import ROOT, python, run_under_nbval, uses_openvino
from tools import refresh
from tools.commands import find_notebooks

every_notebook = pytest.mark.parametrize("notebook", find_notebooks(), ids=lambda path: path.stem)
NOT_ON_GAUDI = ("openvino", "optimum", "nncf", "diffusers", "numba", "torchvision", "accelerate")


@every_notebook
def test_runs_with_no_clicks(notebook, tmp_path):
    if uses_openvino(notebook):
        run_under_nbval(notebook)
        return
    # peft installs accelerate.
    blocked = [name for name in NOT_ON_GAUDI if not (name == "accelerate" and notebook.name[:2] == "07")]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({blocked}))")
    variables = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    assert "ModuleNotFoundError" in python("-c", "import openvino", env=variables).stderr
    run_under_nbval(notebook, **variables)


def test_sana_runs_with_other_picks():
    (notebook,) = find_notebooks(["02"])
    run_under_nbval(
        notebook,
        NBUTILS_MODEL="mini-sprint",
        NBUTILS_COMPRESSION="int4",
        NBUTILS_FIX="factor",
        NBUTILS_DEVICE="cpu",
    )


@every_notebook
def test_stored_outputs_are_whole_and_clean(notebook):
    cells = [cell for cell in nbformat.read(notebook, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert not [
        output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"
    ]
    assert ("software GPU, a stand-in" if uses_openvino(notebook) else "PyTorch devices") in str(outputs)


def test_refresh_stores_outputs_and_leaves_a_failing_notebook_alone(tmp_path):
    path = tmp_path / "example.ipynb"
    cell = nbformat.v4.new_code_cell("import nbutils; display(nbutils.option('x', 1)); print(6 * 7)")
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), path)
    refresh.refresh(path)
    notebook = nbformat.read(path, as_version=4)
    assert [output.text for output in notebook.cells[0].outputs] == ["42\n"]

    notebook.cells.append(nbformat.v4.new_code_cell("assert False"))
    nbformat.write(notebook, path)
    before = path.read_bytes()
    with pytest.raises(refresh.CellExecutionError):
        refresh.refresh(path)
    assert path.read_bytes() == before
