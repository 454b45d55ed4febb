"""paddle_weight_quantize.npz holds what PaddlePaddle 3.3.1 returned on the CPU. uint16 is bfloat16."""

from pathlib import Path

import nbutils
import numpy as np
import pytest
import torch

from tests.kernels.int8.backends import every_dtype, random_matrix

RECORDED = dict(np.load(Path(__file__).with_name("paddle_weight_quantize.npz")))
GROUPS = {"per_channel": -1, "group64": 64, "group128": 128}
every_layout = pytest.mark.parametrize(
    ("algo", "arch"),
    [(f"weight_only_int{bits}", arch) for bits in (8, 4) for arch in (70, 80)] + [("llm.int8", 70)],
)


def recorded(key):
    array = RECORDED[key]
    return (
        torch.from_numpy(array).view(torch.bfloat16) if array.dtype == np.uint16 else torch.from_numpy(array)
    )


def both_strides(x):
    return x.contiguous(), x.T.contiguous().T


def test_all_recorded_arrays(backend):
    keys = [key for key in RECORDED if "/packed_sm" in key]
    assert len(keys) == 78
    for key in keys:
        case, algo, grouping, name = key.split("/")
        for x in both_strides(recorded(f"{case}/weight")):
            results = backend.weight_quantize(x, algo, int(name[-2:]), GROUPS[grouping])
            expected = recorded(key), recorded(f"{case}/{algo}/{grouping}/scale")
            torch.testing.assert_close(results, expected, rtol=0, atol=0, msg=key)


@every_layout
@every_dtype
def test_unpacking_inverts_it_on_other_shapes(backend, dtype, algo, arch):
    """A partial group, a zero column, and for sm70 an odd number of inputs."""
    x = random_matrix(131 if arch == 70 else 320, 48, dtype)
    x[:, 5] = 0
    group_size = -1 if algo == "llm.int8" else 128
    expected = nbutils.quantize(
        x.T.float() if algo == "llm.int8" else x.T,
        bits=4 if algo.endswith("4") else 8,
        group_size=None if algo == "llm.int8" else 128,
        backend="torch",
    )
    for strided in both_strides(x):
        packed, scale = backend.weight_quantize(strided, algo, arch, group_size)
        assert torch.equal(nbutils.weight_unpack(packed, algo, arch), expected.values.T)
        restored = nbutils.weight_dequantize(packed, scale, algo, arch, group_size)
        assert torch.equal(restored, expected.dequantize().T) and not restored[:, 5].any()


@pytest.mark.parametrize("arch", [70, 80])
@pytest.mark.parametrize(("algo", "top"), [("weight_only_int8", 127), ("weight_only_int4", 7)])
def test_tiny_columns_clip_as_in_paddle_but_do_not_vanish(backend, algo, top, arch):
    tiniest = 2.0**-24
    x = torch.zeros(64, 16)
    x[:2, 0] = torch.tensor([1, -1]) * round(1.4 * top) * tiniest  # the scale rounds down to the tiniest
    x[:2, 1] = torch.tensor([3, -1]) * tiniest  # the scale rounds to zero
    for strided in both_strides(x.half()):
        packed, scale = backend.weight_quantize(strided, algo, arch)
        assert scale[:3].tolist() == [tiniest, tiniest, 0]
        assert nbutils.weight_unpack(packed, algo, arch)[:3, :2].tolist() == [[top, 3], [-top, -1], [0, 0]]


@every_layout
def test_threads_and_strips_leave_no_seam(algo, arch):
    x = random_matrix(576, 8240, torch.float16)
    expected = nbutils.weight_quantize(x, algo, arch, backend="torch")
    for strided in both_strides(x):
        torch.testing.assert_close(nbutils.weight_quantize(strided, algo, arch), expected, rtol=0, atol=0)


@every_layout
@pytest.mark.parametrize("shape", [(0, 16), (64, 0)])
def test_empty(algo, arch, shape):
    packed, scale = nbutils.weight_quantize(torch.empty(shape), algo, arch)
    assert nbutils.weight_dequantize(packed, scale, algo, arch).shape == shape


@pytest.mark.parametrize("arch", [75, 86, 89, 90])
def test_later_gpus_pack_as_sm80(arch):
    x = random_matrix(64, 16, torch.float16)
    assert torch.equal(nbutils.weight_quantize(x, arch=arch)[0], nbutils.weight_quantize(x)[0])


def test_nan_is_located_in_the_callers_axes(backend):
    x = random_matrix(64, 16, torch.float16)
    x[40, 3] = torch.nan
    with pytest.raises(ValueError, match=r"x\[40, 3\] is nan"):
        backend.weight_quantize(x)


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ((100, 16), {}, r"\[100, 16\].*multiple of 64"),
        ((64, 24), {"arch": 70}, r"\[64, 24\].*multiple of 16"),
        ((64, 16), {"arch": 60}, "70, 75.*not 60"),
        ((64, 16), {"algo": "int8"}, "'llm.int8', not 'int8'"),
        ((64, 16), {"group_size": 32}, "-1, 64, 128, not 32"),
        ((64, 16), {"algo": "llm.int8", "group_size": 64}, "must be -1"),
    ],
)
def test_what_a_layout_cannot_hold_is_refused(shape, options, cause):
    with pytest.raises(ValueError, match=cause):
        nbutils.weight_quantize(torch.ones(shape), **options)


def test_unpacking_refuses_what_does_not_fit():
    packed, scale = nbutils.weight_quantize(torch.ones(128, 16), group_size=64)
    with pytest.raises(ValueError, match=r"scale is \[2, 16\].*needs \[16\]"):
        nbutils.weight_dequantize(packed, scale)
    with pytest.raises(ValueError, match=r"must be torch\.int8"):
        nbutils.weight_unpack(scale)
