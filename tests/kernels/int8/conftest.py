import pytest
import torch

from tests.kernels.int8.backends import Backend


@pytest.fixture(params=["torch", "numba", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton", reason="Triton comes with torch's GPU builds for Linux")
    on_gpu = request.param != "numba" and torch.cuda.is_available()
    return Backend(request.param, "cuda" if on_gpu else "cpu")
