import os

import nbformat
import pytest

from tests.helpers import ROOT, python
from tools import hardware
from tools.commands import find_notebooks

CPU = hardware.Target("cpu", "Some CPU", ("OpenVINO", "PyTorch"))


def documented_rows():
    table = (ROOT / "docs" / "hardware.md").read_text(encoding="utf-8").split("\n| ", 1)[1].split("\n\n")[0]
    return [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]


@pytest.mark.parametrize(
    ("name", "runtime", "product", "fitting"),
    [
        ("GPU", "OpenVINO", "Intel Arc GPU", "01 02 03 05 06"),
        ("NPU", "OpenVINO", "Intel NPU", "01 03 06"),
        ("hpu", "PyTorch", "Intel Gaudi", "04 05 06 07 08 09"),
        ("cuda", "PyTorch", "Other NVIDIA GPU", "04 05 06 07 08 09"),
    ],
)
def test_the_notebooks_that_fit_are_those_of_the_manual(name, runtime, product, fitting):
    cells = hardware.row(hardware.Target(name, product, (runtime,)), {}).strip("| ").split(" | ")
    used = [path.name[:2] for path, cell in zip(find_notebooks(), cells[3:], strict=True) if cell != "-"]
    assert used == fitting.split()
    documented = next(row for row in documented_rows() if row[:2] == cells[:2])
    assert [cell == "-" for cell in documented] == [cell == "-" for cell in cells]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "verdict", "status"),
    [
        ("import os; assert os.environ['NBUTILS_TORCH_DEVICE'] == 'cpu'", "real", 0),
        ("print('The mini is a stand-in')", "real, with the mini", 0),
        ("assert False", "failed", 1),
        ("import os; os._exit(1)", "failed", 1),
        ("import nbutils.extras as e; raise e.MissingExtraError('no')", "untested", 1),
    ],
)
def test_verdicts(code, verdict, status, tmp_path, monkeypatch, capsys):
    path = tmp_path / "example.ipynb"
    cell = nbformat.v4.new_code_cell(f'# device_selector("torch")\n{code}')
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), path)
    monkeypatch.setattr(hardware, "RUNS", tmp_path / "runs")
    monkeypatch.setattr(hardware, "find_notebooks", lambda: [path])
    for name in ("MODEL", "RESULTS", "DEVICE", "TORCH_DEVICE"):  # so that they are restored
        monkeypatch.setenv(f"NBUTILS_{name}", os.environ.get(f"NBUTILS_{name}", "other"))
    assert hardware.main(["--device", "cpu", str(path)]) == status
    assert capsys.readouterr().out.endswith(f" | {verdict} |\n")
    assert nbformat.read(tmp_path / "runs" / "cpu" / path.name, 4).cells[0].source == cell.source


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("test --device GPU.7", "available devices: CPU"),
        ("test --device cuda:7", "available devices: "),
        ("test --device AUTO", "takes one device"),
        ("refresh --device GPU", "only test takes --device"),
        ("refresh --fast", "only test takes --fast"),
        ("test 01", "'01' was not expected"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    result = python("start.py", "--current-env", *arguments.split())
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
