import pytest

from tests.helpers import python

pytest.importorskip("triton", reason="Triton comes with torch's GPU builds for Linux")


@pytest.mark.slow
@pytest.mark.parametrize("arch", [70, 80, 90])
def test_compiles_ahead_of_time(arch, tmp_path):
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = python("tests/kernels/int8/compile_triton.py", arch, env=env)
    assert result.stdout.strip() == "19", result.stderr[-3000:]
