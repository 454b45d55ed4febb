"""Runs, under Wine, the tests of what depends on Windows' rules for files, processes and encodings."""

import re

import pytest

from tests.helpers import python
from tools import windows

TESTS = (
    "tests/store/test_writing.py",
    "tests/store/test_cache.py",
    "tests/test_encodings.py::test_a_name_that_the_code_page_lacks_is_escaped_in_a_file[cp1252]",
    "tests/windows/test_jobs.py",
)


@pytest.mark.skipif(bool(windows.why_unavailable()), reason=windows.why_unavailable() or "")
def test_on_windows():
    result = python("-m", "tools.windows", "-m", "pytest", "-p", "no:cacheprovider", *TESTS)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    assert "platform win32" in result.stdout and re.search(r"=+ \d+ passed", result.stdout)
