import pytest

from tests.helpers import run_under_nbval, uses_openvino
from tools.commands import find_notebooks


@pytest.mark.parametrize("notebook", [*filter(uses_openvino, find_notebooks())], ids=lambda path: path.stem)
def test_runs_on_the_software_gpu(notebook):
    run_under_nbval(notebook, NBUTILS_DEVICE="AUTO")
