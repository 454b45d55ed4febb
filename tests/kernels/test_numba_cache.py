import hashlib
from pathlib import Path

import pytest
from nbutils.kernels import floats, vectors
from nbutils.kernels.group_norm import numba_intrinsics as group_norm_intrinsics
from nbutils.kernels.group_norm import numba_loops as group_norm_loops
from nbutils.kernels.int8 import numba_intrinsics
from nbutils.kernels.int8 import numba_loops as int8_loops
from nbutils.kernels.int8.linear import numba_loops as linear_loops
from nbutils.kernels.int8.linear import numba_tiles


@pytest.mark.parametrize(
    ("loops", "imported"),
    [
        (int8_loops, [floats, vectors, numba_intrinsics]),
        (linear_loops, [floats, vectors, numba_tiles]),
        (group_norm_loops, [floats, vectors, group_norm_intrinsics]),
    ],
)
def test_a_change_to_the_intrinsics_reaches_numbas_cache(loops, imported):
    source = "".join(Path(module.__file__).read_text(encoding="utf-8") for module in imported)
    assert hashlib.sha256(source.encode()).hexdigest()[:12] == loops.INTRINSICS_DIGEST
