import pytest

from tests.helpers import run_under_nbval
from tools.commands import find_notebooks


@pytest.mark.parametrize("notebook", find_notebooks(), ids=lambda path: path.stem)
def test_runs_on_the_software_gpu(notebook):
    run_under_nbval(notebook, NBUTILS_DEVICE="AUTO")
