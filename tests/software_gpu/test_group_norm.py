import nbutils
import pytest
import torch
from nbutils.kernels.group_norm import opencl_device

from tests.kernels.group_norm.checks import Checks, assert_right, every_dtype, in_float64, sample


class TestOpenCL(Checks):
    backend = "opencl"


class TestBlocked(Checks):
    def run(self, x, groups, *arguments, **options):
        channels = x.shape[1]
        blocked = nbutils.group_norm_blocked(nbutils.to_blocked(x), channels, groups, *arguments, **options)
        like = nbutils.group_norm(x, groups, backend="reference")  # the shared checks look at the strides
        return like.copy_(nbutils.from_blocked(blocked, channels))


@every_dtype
def test_padding_is_ignored_and_comes_back_as_zeros(dtype):
    x, weight, bias = sample((2, 21, 30, 30), dtype=dtype)
    blocked = nbutils.to_blocked(x)
    blocked[:, -1, ..., 5:] = torch.nan
    y = nbutils.group_norm_blocked(blocked, 21, 7, weight, bias)
    assert y[:, -1, ..., 5:].count_nonzero() == 0
    assert_right(nbutils.from_blocked(y, 21), in_float64(x, 7, weight, bias))


def test_the_smallest_work_group(monkeypatch, request):
    monkeypatch.setattr(opencl_device, "work_group_size", lambda: 16)
    opencl_device.kernels.cache_clear()
    request.addfinalizer(opencl_device.kernels.cache_clear)
    for last in (False, True):
        TestOpenCL().check(sample((2, 40, 30, 30), last)[0], 2)


def test_the_stand_in_is_announced_and_not_timed(monkeypatch):
    x = torch.ones(1, 32, 8, 8)
    assert "stand-in" in nbutils.opencl_device()
    with pytest.raises(RuntimeError, match="times mean nothing"):
        nbutils.time_opencl_group_norm(x, 2)
    monkeypatch.setattr(opencl_device, "is_stand_in", lambda: False)
    assert all(nbutils.time_opencl_group_norm(x, 2, blocked=blocked) > 0 for blocked in (False, True))
