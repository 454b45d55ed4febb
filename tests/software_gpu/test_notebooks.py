import pytest

from tests.helpers import python
from tests.notebooks.running import run_copy, uses_openvino
from tools.commands import find_notebooks

NOTEBOOKS = [*filter(uses_openvino, find_notebooks()[1:])]  # the last test runs the first


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_runs_on_the_software_gpu(notebook, tmp_path):
    run_copy(notebook, tmp_path, whole=False, NBUTILS_DEVICE="AUTO")


def test_the_hardware_command_does_not_call_a_stand_in_real():
    result = python("start.py", "test", "--current-env", "--device", "gpu", "01", "04")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.splitlines()[-1].endswith(
        "| OpenVINO | Linux | stand-in | untested | untested | - | untested | untested | - | - | - |"
    )
