"""Runs with requirements.txt here first on the path, beside the tests of whatever uses transformers."""

from importlib import metadata
from pathlib import Path

import pytest
import transformers

from tests.helpers import OLD_TRANSFORMERS, needed_by
from tests.notebooks.running import run_copy_offline
from tools.commands import find_notebooks

pytestmark = pytest.mark.skipif(OLD_TRANSFORMERS, reason="`python start.py test` runs these on the newest")


def test_the_extras_take_the_newest_as_it_is():
    assert (
        f"transformers=={transformers.__version__}\n"
        in Path(__file__).with_name("requirements.txt").read_text()
    )
    for wanted in needed_by("int8,swin,compare"):
        assert metadata.version(wanted.name) in wanted.specifier, wanted


@pytest.mark.parametrize("notebook", find_notebooks(["04", "07"]), ids=lambda path: path.stem)
def test_the_notebook_runs(notebook, tmp_path):
    run_copy_offline(notebook, tmp_path, whole=False)
