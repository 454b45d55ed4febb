import os

import nbutils
import pytest

from tools.software_gpu import why_unavailable


@pytest.fixture(scope="session", autouse=True)
def software_gpu():
    if "NBUTILS_SOFTWARE_GPU" not in os.environ:
        pytest.skip(
            why_unavailable() or "run: python -m tools.software_gpu python -m pytest tests/software_gpu"
        )
    assert nbutils.resolve_device("AUTO") == ["GPU", "CPU"]
