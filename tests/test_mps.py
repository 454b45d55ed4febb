"""An Apple GPU, as torch's own dispatch table describes it. The values are computed on the CPU."""

from functools import cache
from pathlib import Path

import nbutils
import pytest
import torch
import torchgen
import yaml
from nbutils.kernels.int8 import dispatch
from nbutils.kernels.int8.linear.operators import _backend
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.checkpoint.models import IDS, saved
from tests.float16.pytorch.models import Lines, changed, half_error, linear, sample, spiked
from tests.pytorch.swin.models import build, picture
from tests.pytorch.training import BATCH, network

aten = torch.ops.aten
# The installed table cannot show what an older torch lacks. These got a kernel between 2.10 and 2.16.
NOT_IN_OLDEST_TORCH = """
    _adaptive_avg_pool3d _adaptive_avg_pool3d_backward _assert_async _cdist_backward _cholesky_solve_helper
    _compute_linear_combination _ctc_loss _ctc_loss_backward _dirichlet_grad _int_mm _linalg_eigh
    _linalg_eigvals _linalg_svd _sample_dirichlet _scaled_grouped_mm_v2 _scaled_mm_v2 _standard_gamma
    _standard_gamma_grad _unique _upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa_backward binomial
    cauchy_ cholesky_inverse frexp gcd gcd_ geometric_ geqrf grid_sampler_2d_backward grid_sampler_3d_backward
    heaviside heaviside_ index_reduce index_reduce_ lcm lcm_ linalg_eig linalg_lstsq linalg_lu_solve
    linalg_matrix_exp linalg_qr log_normal_ logit_ logspace nonzero_static poisson put put_ record_stream
    segment_reduce special_airy_ai special_erfcx special_laguerre_polynomial_l special_legendre_polynomial_p
    take vdot
"""
FOR_EVERY_DEVICE = {
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
}


@cache
def dispatch_table():
    """The back ends of each operator."""
    file = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    loaded = yaml.load(file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    entries = {entry["func"].partition("(")[0]: entry for entry in loaded}

    def back_ends(entry):
        named = {key.strip() for keys in entry.get("dispatch", ()) for key in keys.split(",")}
        if delegate := entry.get("structured_delegate"):
            return named | back_ends(entries[delegate])
        return named or {"CompositeImplicitAutograd"}

    return {name: back_ends(entry) for name, entry in entries.items()}


class OnlyWhatMpsHas(TorchDispatchMode):
    """Notes each operation that MPS would refuse. It takes every tensor for one on the device."""

    def __init__(self):
        super().__init__()
        self.seen, self.refused = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor, nn.Parameter}:
            return NotImplemented  # the subclass goes next, and its operations come back here
        result = op(*args, **kwargs or {})
        name = op.name().removeprefix("aten::")
        self.seen.add(name.partition(".")[0])
        if op.namespace == "aten" and "_for_cpu" not in name:  # MPS has an attention of its own
            has_kernel = dispatch_table()[name] & {"MPS", *FOR_EVERY_DEVICE}
            if not has_kernel or op.overloadpacket.__name__ in NOT_IN_OLDEST_TORCH.split():
                self.refused.add(name)
        if any(
            getattr(leaf, "dtype", None) in (torch.float64, torch.cdouble) for leaf in tree_leaves(result)
        ):
            self.refused.add(f"{name} in float64")
        return result


def test_the_fake_refuses_what_mps_does():
    x = torch.ones(2, 2)
    with OnlyWhatMpsHas() as mps:
        (x + x).take(torch.tensor([0]))
        x.double()
        torch.special.log_ndtr(x)
    assert mps.refused == {"take", "_to_copy in float64", "special_log_ndtr"}


def float16(_):
    nbutils.repair_float16(spiked(), sample())
    singular = Lines(lambda _, x: (x * 1e-9).reciprocal())
    assert not nbutils.check_float16(singular, sample()).ok


def int8(_):
    for bits, dtype, arch in [(8, torch.float16, 70), (4, torch.bfloat16, 80)]:
        weight, x = torch.randn(64, 64, dtype=dtype), torch.randn(2, 64, requires_grad=True)
        quantized = nbutils.quantize(weight, bits=bits, group_size=7)
        quantized.dequantize()
        nbutils.quantized_linear(x, quantized, weight[0]).sum().backward()
        algo = f"weight_only_int{bits}"
        packed, scale = nbutils.weight_quantize(weight, algo, arch)
        nbutils.weight_dequantize(packed, scale, algo, arch=arch)
    with pytest.raises(ValueError, match="cannot be quantized"):
        nbutils.quantize(weight / 0)


def quantized_model(folder):
    saved("llama", folder / "llama")
    nbutils.convert_checkpoint(folder / "llama", folder / "int4", bits=4, embeddings=True, check=False)
    nbutils.load_quantized(folder / "int4", device="cpu").generate(IDS, max_new_tokens=2)


def group_norm(_):
    x = torch.randn(2, 6, 3, 3, dtype=torch.float16, requires_grad=True)
    nbutils.group_norm(x, 3, x[0, :, 0, 0], activation="silu").sum().backward()
    nbutils.from_blocked(nbutils.to_blocked(x.detach()), 6)


def swin(_):
    model = nbutils.patch_swin(build("Swin", depths=[2, 2], num_heads=[1, 1]))
    model(picture(36)).last_hidden_state.sum().backward()  # padded, shifted, and then smaller than a window


def audits(_):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(model, batch):
        nn.functional.cross_entropy(model(batch["x"]), batch["y"]).backward()
        optimizer.step()

    with nbutils.measure("cpu"):
        nbutils.audit_placement(model, BATCH, "cpu", run=step)
        nbutils.audit_shapes(model, [BATCH, BATCH], run=step)


@pytest.mark.parametrize(
    ("work", "operation"),
    [
        (float16, "aminmax"),
        (int8, "copysign"),
        (quantized_model, "bitwise_and"),
        (group_norm, "native_group_norm"),
        (swin, "roll"),
        (audits, "clone"),
    ],
)
def test_every_operation_has_a_kernel_and_none_is_in_float64(work, operation, tmp_path, monkeypatch, request):
    chosen = dispatch.default_backend(torch.device("mps"))
    monkeypatch.setattr(dispatch, "default_backend", lambda device: chosen)
    _backend.cache_clear()
    request.addfinalizer(_backend.cache_clear)
    with OnlyWhatMpsHas() as mps:
        work(tmp_path)
    assert operation in mps.seen
    assert not mps.refused


def _linear(x, weight, bias=None):
    return (x.float() @ weight.float().T + (0 if bias is None else bias)).to(x.dtype)


def _rms_norm(x, shape, weight, eps):
    """It gives no inverse deviation, which older kernels do not compute."""
    squares = x.float().square().mean([*range(-len(shape), 0)], keepdim=True)
    return (x * (squares + (eps or 2**-23)).rsqrt() * weight).to(x.dtype), None


def _max_pool2d(*arguments):
    return aten.max_pool2d_with_indices(*arguments)[0]


def _attention(query, key, value, *_):
    weights = (query.float() @ key.float().mT / query.shape[-1] ** 0.5).softmax(-1)
    return (weights @ value.float()).to(query.dtype), weights.to(query.dtype)


KERNELS = {"linear": _linear, "_fused_rms_norm": _rms_norm, "max_pool2d": _max_pool2d}


@pytest.fixture
def mps_kernels(monkeypatch):
    """With a kernel of its own, an operator is no longer split into simpler ones before our modes see it."""
    attention = "_scaled_dot_product_attention_math_for_mps"
    monkeypatch.setattr(
        nn.functional, "scaled_dot_product_attention", lambda *x: getattr(aten, attention)(*x)[0]
    )
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in (KERNELS | {attention: _attention}).items():
            library.impl(name, kernel, "CPU")
        torch.manual_seed(0)
        yield


def test_the_fake_has_each_operator_that_mps_does_not_split():
    whole = {name for name, keys in dispatch_table().items() if {"MPS", "CompositeImplicitAutograd"} <= keys}
    assert {name for name in whole if "backward" not in name} == set(KERNELS)


def attend(_, x):
    return nn.functional.scaled_dot_product_attention(*[torch.ones_like(x).tril()] * 2, x)


@pytest.mark.parametrize(
    ("middle", "operation"),
    [
        (nn.Identity(), "linear"),
        (nn.RMSNorm(16), "_fused_rms_norm"),
        (Lines(lambda _, x: torch.max_pool2d(x[None], 3, 1, 1)[0]), "max_pool2d"),
        (Lines(attend), "_scaled_dot_product_attention_math_for_mps"),
    ],
)
def test_the_repair_follows_the_operators_that_mps_does_not_split(middle, operation, mps_kernels):
    model = nn.Sequential(linear(1e3), linear(1e3), middle, nn.LayerNorm(16))
    with OnlyWhatMpsHas() as mps:
        result = nbutils.repair_float16(model, sample())
    assert operation in mps.seen
    assert changed(result, model)
    assert half_error(result, model, sample(1)) < 0.01 < 0.05 < half_error(model, model, sample(1))


def test_the_epsilon_of_a_fused_rms_norm_is_not_outgrown(mps_kernels):
    model = nn.Sequential(linear(1e3, bias=False), linear(1e3, bias=False), nn.RMSNorm(16, eps=1e-5))
    x = sample() * torch.tensor([1e-8, 1.0]).repeat(16)[:, None]
    with pytest.raises(nbutils.RepairError, match=r"changed by the epsilon in 2\."):
        nbutils.repair_float16(model, x)
