"""What every GroupNorm back end must do. A subclass names the `backend`."""

import math
from concurrent.futures import ThreadPoolExecutor

import nbutils
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch.nn import functional as F

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
both_layouts = pytest.mark.parametrize("last", [False, True], ids=["planar", "channels_last"])
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def sample(shape, last=False, mean=0.0, deviation=1.0, dtype=torch.float32):
    """Each channel has its own offset, so that one counted in the wrong group shows."""
    generator = torch.Generator().manual_seed(math.prod(shape))
    offsets = torch.rand(shape[1], generator=generator).view(-1, *[1] * (len(shape) - 2))
    x = ((torch.randn(shape, generator=generator) + offsets) * deviation + mean).to(dtype)
    weight, bias = (torch.rand(2, shape[1], generator=generator) + 0.5).to(dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x, weight, bias


def in_float64(x, groups, weight=None, bias=None, eps=1e-5, activation=None):
    x, weight, bias = (None if t is None else t.double().contiguous() for t in (x, weight, bias))
    y = torch.group_norm(x, groups, weight, bias, eps) if x.numel() else x
    return F.silu(y) if activation else y


def assert_right(actual, expected, atol=1e-5):
    """Beyond `atol`, a 16-bit result may be off by its rounding."""
    rtol = 0 if actual.dtype == torch.float32 else torch.finfo(actual.dtype).eps / 2
    torch.testing.assert_close(actual.double(), expected, atol=atol, rtol=rtol, equal_nan=True)


class Checks:
    backend: str

    def run(self, x, groups, *arguments, **options):
        return nbutils.group_norm(x, groups, *arguments, backend=self.backend, **options)

    def check(self, x, groups, *arguments, atol=1e-5, **options):
        before, y = x.clone(), self.run(x, groups, *arguments, **options)
        assert y.dtype == x.dtype and torch.equal(before.nan_to_num(), x.nan_to_num())
        assert_right(y, in_float64(x, groups, *arguments, **options), atol)
        return y

    @both_layouts
    @every_dtype
    @pytest.mark.parametrize("activation", [None, "silu"])
    @pytest.mark.parametrize(
        ("shape", "groups"),
        [((1, 320, 33, 31), 32), ((3, 21, 67, 59), 3), ((1, 5, 300, 301), 1), ((2, 8, 5, 6, 7), 8)],
    )
    def test_matches_float64(self, shape, groups, activation, dtype, last):
        x, weight, bias = sample(shape, last, dtype=dtype)
        assert self.check(x, groups, weight, bias, activation=activation).stride() == x.stride()

    def test_any_shape(self):
        @settings(max_examples=120, derandomize=True, deadline=None, database=None)
        @given(
            st.tuples(st.integers(1, 3), st.integers(1, 6), st.integers(1, 18)),
            st.lists(st.integers(1, 19), max_size=3),
            st.tuples(st.booleans(), st.booleans(), st.booleans()),
            st.sampled_from(DTYPES),
        )
        def check(sizes, spatial, flags, dtype):
            (batch, groups, per_group), (last, has_weight, has_bias) = sizes, flags
            x, weight, bias = sample((batch, groups * per_group, *spatial), last, dtype=dtype)
            y = self.check(x, groups, weight if has_weight else None, bias if has_bias else None, 1e-2)
            assert y.is_contiguous() if x.ndim < 4 or x.is_contiguous() else y.stride(1) == 1

        check()

    @both_layouts
    @pytest.mark.parametrize("groups", [1, 32])
    def test_a_large_mean_does_not_cancel(self, groups, last):
        x, weight, bias = sample((1, 64, 96, 96), last, mean=1000, deviation=0.1)
        grouped = x.reshape(groups, -1)
        one_pass = grouped.square().mean(1) - grouped.mean(1).square()
        assert not torch.allclose(one_pass, grouped.var(1), rtol=0.5)
        self.check(x, groups, weight, bias, atol=1e-5)

    @both_layouts
    def test_an_outlier_in_the_first_place(self, last):
        x, _, _ = sample((1, 4, 200, 200), last)
        x[0, :, 0, 0] = 1e4
        y, expected = self.run(x, 2), in_float64(x, 2)
        torch.testing.assert_close(y.double(), expected, atol=3e-5, rtol=1e-5)

    @both_layouts
    @every_dtype
    def test_a_constant_gives_the_bias(self, dtype, last):
        x, weight, bias = sample((2, 20, 40, 40), last, dtype=dtype)
        assert_right(
            self.run(x.fill_(1234.567), 4, weight, bias), bias.double()[:, None, None].expand_as(x), 1e-3
        )

    @both_layouts
    def test_float16_whose_sum_overflows(self, last):
        x, weight, bias = sample((1, 16, 257, 256), last, mean=5, dtype=torch.float16)
        assert x[0, 0].sum().isinf()
        self.check(x, 4, weight.float(), bias.float())

    @both_layouts
    @every_dtype
    @pytest.mark.parametrize("bad", [math.nan, math.inf])
    def test_a_bad_value_spoils_its_own_group_only(self, bad, dtype, last):
        x, _, _ = sample((2, 6, 40, 40), last, dtype=dtype)
        x[1, 3, 5, 5] = bad
        assert self.check(x, 3, activation="silu").isnan().sum() == 2 * 40 * 40

    def test_silu_at_its_extremes(self):
        bias = torch.cat([torch.linspace(-110, 110, 4001), torch.tensor([-1e38, 1e38, 1e-30])])
        y = self.run(torch.zeros(1, len(bias), 33), 1, None, bias, activation="silu")
        torch.testing.assert_close(
            y, F.silu(bias.double()).float()[:, None].expand_as(y), atol=1e-30, rtol=2e-6
        )

    def test_views_and_empty_tensors(self):
        x, weight, bias = sample((3, 12, 10, 10))
        for view in (x[1:], x[..., 1::2], x.transpose(2, 3), x[:1].expand(3, -1, -1, -1), x[:0], x[:, :, :0]):
            self.check(view, 3, weight, bias[:1].expand(12))
        self.check(x.contiguous(memory_format=torch.channels_last)[:, 2:8], 3, weight[::2])

    def test_callers_on_several_threads(self):
        inputs = [sample((1, 32, 60, 130 + i % 2), bool(i % 3))[0] + i for i in range(12)]
        with ThreadPoolExecutor(4) as pool:
            for x, y in zip(inputs, list(pool.map(lambda x: self.run(x, 4), inputs)), strict=True):
                assert_right(y, in_float64(x, 4))
