import runpy
import shutil
import sys

import pytest

from tests.helpers import ROOT, python

# The cached function is in a file that never changes, so numba alone would not notice an edit.
SCRIPT = """
import numpy as np
from nbutils.kernels.floats import widen
from nbutils.kernels.jit import c_function, compiled

@compiled
def read(bits):
    return widen(bits)

def write(pointer):
    pointer[0] = widen(np.uint16(0x3F80))

writer, out = c_function(write, "float32"), np.zeros(1, np.float32)
writer.ctypes(out.ctypes.data_as(writer.ctypes.argtypes[0]))
print(read(np.uint16(0x3F80)), out[0], len(read.stats.cache_hits), writer.cache_hits)
"""


def copy_package(folder):
    shutil.copytree(ROOT / "nbutils", folder / "nbutils", ignore=shutil.ignore_patterns("__pycache__"))
    return folder / "nbutils" / "kernels"


def test_a_change_to_an_imported_file_is_compiled(tmp_path):
    floats, script = copy_package(tmp_path) / "floats.py", tmp_path / "script.py"
    script.write_text(SCRIPT, encoding="utf-8")

    def run():
        result = python(script, env={"NUMBA_CACHE_DIR": str(tmp_path / "cache")})
        assert result.returncode == 0, result.stderr
        return result.stdout.split()

    assert run() == ["1.0", "1.0", "0", "0"]
    assert run() == ["1.0", "1.0", "1", "1"]
    floats.write_bytes(floats.read_bytes().replace(b"words), words(16))", b"words), words(32 - 17))"))
    *values, function_hits, c_function_hits = run()
    assert "1.0" not in values and function_hits == c_function_hits == "0"


@pytest.mark.skipif(sys.platform == "win32", reason="it limits the size of files")
def test_a_cache_that_is_full_or_damaged_only_costs_a_compilation(tmp_path):
    def run(start=""):
        result = python("-B", "-c", f"{start}import script", env=variables)  # or .pyc files would be cut
        assert result.stdout.startswith("1.0 1.0"), result.stderr
        return result.stdout.split()[2:]

    (tmp_path / "script.py").write_text(SCRIPT, encoding="utf-8")
    variables = {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    assert (
        run("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); ") == run() == ["0", "0"]
    )
    for pattern in ("*read*.nbi", "*write*.nbc"):
        next(tmp_path.rglob(pattern)).write_bytes(b"")
    assert [run(), run()] == [["0", "0"], ["1", "1"]]


def test_each_file_of_intrinsics_changes_the_key(tmp_path):
    kernels = copy_package(tmp_path)
    intrinsics = ["int8/numba_intrinsics.py", "int8/linear/numba_tiles.py", "group_norm/numba_intrinsics.py"]
    keys = []
    for name in ["jit.py", "floats.py", "vectors.py", *intrinsics]:
        (kernels / name).write_bytes((kernels / name).read_bytes() + b"# edited\n")
        keys.append(runpy.run_path(str(kernels / "jit.py"))["CACHE_KEY"])
    assert len(set(keys)) == len(keys)


def test_the_quantizing_loops_need_no_torch():
    code = "import sys, nbutils.kernels.int8.numba_loops; print('torch' in sys.modules)"
    assert python("-c", code).stdout.strip() == "False"
