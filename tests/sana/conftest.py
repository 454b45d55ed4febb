import shutil

import pytest

from tests.helpers import MINI
from tests.mock_hub import serving


@pytest.fixture
def copy_of_mini(tmp_path):
    return shutil.copytree(MINI / "sprint", tmp_path / "my sana")


@pytest.fixture
def hub(copy_of_mini, tmp_path, monkeypatch, empty_cache):
    with serving(copy_of_mini, tmp_path, monkeypatch) as state:
        yield state
