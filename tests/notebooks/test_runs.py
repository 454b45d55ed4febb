import contextlib
import importlib
import itertools
import re
import socket

import nbformat
import pytest
from nbclient import NotebookClient

from tests.notebooks import reader
from tests.notebooks.running import DOWNLOADS
from tools.commands import find_notebooks


class Started(Exception):
    pass


@pytest.mark.parametrize("notebook", find_notebooks(), ids=lambda path: path.stem)
def test_a_reader_runs_all_of_it(notebook, tmp_path, monkeypatch):
    """Runs the reader's test with no kernel, as far as the end of its Run All, and notes what it sends."""
    sent, run_all = [], reader.Reader.run_all

    def run_and_stop(self):
        run_all(self)
        raise Started

    monkeypatch.setattr(reader, "offline_variables", lambda *_: {})
    monkeypatch.setattr(NotebookClient, "setup_kernel", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(reader.Reader, "execute", lambda _, code: sent.append(code) or reader.Answer("", ""))
    monkeypatch.setattr(reader.Reader, "run_all", run_and_stop)
    monkeypatch.delenv("NBUTILS_REPEAT_ALL", raising=False)
    module = importlib.import_module(f"tests.notebooks.test_{notebook.name[:2]}_reader")
    test = next(function for name, function in vars(module).items() if name.startswith("test_"))
    with pytest.raises(Started):
        test(tmp_path)
    cells = [cell for cell in nbformat.read(notebook, 4).cells if cell.cell_type == "code"]
    assert [code for code, _ in itertools.groupby(sent)] == [cell.source for cell in cells]
    with_widgets = [cell for cell in cells if re.search(r"nbutils\.(option|device_selector)\(", cell.source)]
    assert with_widgets and all(sent.count(cell.source) == 2 for cell in with_widgets)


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
        said = cells[-1].outputs  # the picks come first
        assert len(cells) <= 7 and "the hub is out of reach" in str(said), number
        if number in ("02", "04", "06"):
            assert "stand-in" in "".join(output.text for output in said)
        else:
            assert len(said[-1].traceback) == 1
    assert "needs notebooks/method_results beside this notebook" in alone[-1].outputs[-1].evalue
