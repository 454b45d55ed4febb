"""What a reader sees on GitHub, before running anything."""

import copy
import re

import nbformat
import pytest

from tests.notebooks.running import uses_openvino
from tools import refresh
from tools.commands import find_notebooks

every_notebook = pytest.mark.parametrize("path", find_notebooks(), ids=lambda path: path.stem)
LOCAL_PATH = re.compile(r"(?<![\w./<÷-])(/[a-zA-Z][\w.-]*/[\w.-]|~/|[A-Z]:\\)|site-packages")
WARNING = re.compile(r"\w+Warning\b|\bWARNING\b")
PRIVATE_WORD = re.compile(r"\b(?:hot|stamp(?:s|ed)?|covered|twins?|room)\b", re.IGNORECASE)
ARC = ("Choose", "See it fail", "Fix", "Proof", "Your own model", "Limits")


def faults(notebook):
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    texts = [output.get("text", "") for output in outputs]
    texts += [text for o in outputs for kind, text in o.get("data", {}).items() if kind.startswith("text/")]
    found = {
        "not run from the top": [cell.execution_count for cell in cells] != [*range(1, len(cells) + 1)],
        "no outputs": not outputs,
        "edited since its run": notebook.metadata.get("outputs_of") != refresh.code_digest(notebook),
        "an error": any(output.output_type == "error" for output in outputs),
        "a warning": any(o.get("name") == "stderr" for o in outputs) or any(map(WARNING.search, texts)),
        "a local path": any(map(LOCAL_PATH.search, texts)),
        "1 MB or more": len(nbformat.writes(notebook).encode()) >= 1e6,
    }
    return [fault for fault, present in found.items() if present]


@every_notebook
def test_stored_outputs_are_current_and_clean(path):
    notebook = nbformat.read(path, as_version=4)
    assert not faults(notebook), f"mend it, and run: python start.py refresh {path.name[:2]}"
    outputs = str([cell.get("outputs") for cell in notebook.cells])
    assert ("software GPU, a stand-in" if uses_openvino(path) else "PyTorch devices") in outputs


@every_notebook
def test_every_notebook_has_the_same_arc(path):
    prose = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
    assert tuple(re.findall(rf"^## ({'|'.join(ARC)})(?::|$)", prose, re.MULTILINE)) == ARC


@every_notebook
def test_no_assert_and_no_word_of_our_own_faces_a_reader(path):
    cells = nbformat.read(path, 4).cells
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    assert not re.search(r"^\s*assert\b.*", code, re.MULTILINE) and "nbutils.expect(" in code
    shown = [o.get("text") or o.data.get("text/plain", "") for c in cells for o in c.get("outputs", [])]
    assert not PRIVATE_WORD.findall("\n".join([*(cell.source for cell in cells), *shown]))


@pytest.fixture(scope="module")
def refreshed(tmp_path_factory):
    path = tmp_path_factory.mktemp("refresh") / "example.ipynb"
    cell = nbformat.v4.new_code_cell(
        "import nbutils; print(1); display(nbutils.option('x', 1)); print(2); display(3); print(4)"
    )
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), path)
    refresh.refresh(path)
    return nbformat.read(path, as_version=4)


def printed(text, name="stdout"):
    return {"outputs": [nbformat.v4.new_output("stream", name=name, text=text)]}


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"execution_count": 2}, "not run from the top"),
        ({"outputs": []}, "no outputs"),
        ({"source": "print(6 * 9)"}, "edited since its run"),
        ({"outputs": [nbformat.v4.new_output("error", ename="E", evalue="", traceback=[])]}, "an error"),
        (printed("careful", "stderr"), "a warning"),
        (printed("FutureWarning: soon"), "a warning"),
        (printed("Wrote /home/me/model"), "a local path"),
        (printed(r"Wrote C:\Users\me"), "a local path"),
        (printed("0 " * 500_000), "1 MB or more"),
    ],
)
def test_each_fault_is_found(refreshed, change, fault):
    notebook = copy.deepcopy(refreshed)
    assert faults(notebook) == []
    notebook.cells[0].update(change)
    assert faults(notebook) == [fault]


def test_refresh_drops_widgets_and_keeps_the_rest_in_order(refreshed):
    assert [o.get("text") or o.data["text/plain"] for o in refreshed.cells[0].outputs] == [
        "1\n2\n",
        "3",
        "4\n",
    ]


def test_refresh_stores_no_path_of_a_temporary_folder(tmp_path):
    source = "import os, tempfile; at = os.path.realpath(tempfile.gettempdir()) + '/a'; print(at); at"
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), tmp_path / "a.ipynb")
    refresh.refresh(tmp_path / "a.ipynb")
    printed, shown = nbformat.read(tmp_path / "a.ipynb", as_version=4).cells[0].outputs
    assert (printed.text, shown.data["text/plain"]) == ("TMPDIR/a\n", "'TMPDIR/a'")


def test_refresh_leaves_a_failing_notebook_alone(refreshed, tmp_path):
    path, notebook = tmp_path / "example.ipynb", copy.deepcopy(refreshed)
    notebook.cells.append(nbformat.v4.new_code_cell("assert False"))
    nbformat.write(notebook, path)
    before = path.read_bytes()
    with pytest.raises(refresh.CellExecutionError):
        refresh.refresh(path)
    assert path.read_bytes() == before
