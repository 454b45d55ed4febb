import copy
import math
import re
from collections import Counter

import nbutils
import pytest
import torch
from hypothesis import given, settings, strategies as st
from nbutils import RepairError, check_float16, repair_float16
from torch import nn

from tests.devices import every_device
from tests.float16.pytorch.models import Lines, changed, error, half_error, linear, sample, spiked


def repaired(model, inputs=None, **options):
    """Proves on a new input that the original fails, and that the repair does not."""
    result = repair_float16(model, sample() if inputs is None else inputs, **options)
    assert half_error(model, model, sample(1)) > 0.05
    assert half_error(result, model, sample(1)) < 0.01
    x = sample(1).to(next(model.parameters()).device)
    assert error(result.eval()(x), model(x)) < 1e-3
    assert changed(result, model)
    return result


def test_only_weights_change_and_a_stock_model_loads_them(capsys):
    model = spiked()
    result = repaired(model)
    assert type(result) is type(model)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in result.modules())
    assert changed(result, model).keys() == {"1.weight", "1.bias"}
    assert "scaled 2 of 8 tensors" in capsys.readouterr().out
    stock = spiked().half()
    stock.load_state_dict(result.state_dict())
    assert error(stock(sample(1).half()), model(sample(1))) < 0.005


def test_what_must_shrink_gets_a_wide_margin():
    model = spiked()
    assert half_error(repaired(model), model, 25 * sample(1)) < 0.005


def test_a_healthy_model_comes_back_as_a_copy(capsys):
    model = nn.Sequential(linear(), nn.LayerNorm(16))
    result = repair_float16(model, sample())
    assert not changed(result, model)
    assert result[0].weight.data_ptr() != model[0].weight.data_ptr()
    assert "Needs no repair" in capsys.readouterr().out


def rms_norm(_, x):
    return (x * (x.float().pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def attention(self, x):
    return self.out(nn.functional.scaled_dot_product_attention(x[None], x[None], self.value(x)[None])[0])


def big():
    return nn.Sequential(linear(1e3), linear(1e3))


def settled_batch_norm():
    model = nn.Sequential(big(), nn.BatchNorm1d(16, momentum=1))
    model(sample())
    return model


def old_weight_norm():
    with pytest.warns(FutureWarning):
        return nn.Sequential(linear(1e3), nn.utils.weight_norm(linear(1e3)), nn.LayerNorm(16))


SHAPES = {
    "a norm by hand": lambda: nn.Sequential(big(), Lines(rms_norm)),
    "RMSNorm": lambda: nn.Sequential(big(), nn.RMSNorm(16)),
    "BatchNorm's statistics": settled_batch_norm,
    "ReLU": lambda: nn.Sequential(big(), nn.ReLU(inplace=True), linear(1e-3), linear(1e-3)),
    "a gate": lambda: Lines(
        lambda m, x: m.out(m.gate(x).sigmoid() * m.up(x)), gate=linear(), up=big(), out=linear(1e-3)
    ),
    "a residual stream": lambda: nn.Sequential(
        linear(1e4), Lines(lambda m, x: x + m.branch(x), branch=linear(30)), nn.LayerNorm(16)
    ),
    "attention's values": lambda: Lines(attention, value=big(), out=linear(1e-3)),
    "a weight past the range": lambda: nn.Sequential(linear(1e7), nn.LayerNorm(16)),
    "weight_norm": lambda: nn.Sequential(
        linear(1e3), nn.utils.parametrizations.weight_norm(linear(1e3)), nn.LayerNorm(16)
    ),
    "underflow": lambda: nn.Sequential(*(linear(gain, bias=False) for gain in (1e-4, 1e-4, 1e4, 1e4))),
}


@pytest.mark.parametrize("name", SHAPES)
@every_device
def test_the_scale_passes_through(device, name):
    repaired(SHAPES[name]().to(device))


def test_the_older_weight_norm():
    model = old_weight_norm()
    stock = old_weight_norm()
    stock.load_state_dict(repair_float16(model, sample()).state_dict())
    assert error(stock.half()(sample(1).half()), model(sample(1))) < 0.005


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_dtype_is_kept(dtype):
    model = spiked().to(dtype)
    result = repair_float16(model, sample())
    assert {weight.dtype for weight in result.parameters()} == {dtype}
    assert half_error(result, copy.deepcopy(model).float(), sample(1)) < 0.005


def test_a_shared_weight_stays_shared_and_suits_both_uses():
    first, last = linear(1e3, bias=False), linear(bias=False)
    last.weight = first.weight
    model = nn.Sequential(first, Lines(lambda _, x: x * 1e3), nn.LayerNorm(16), last)
    result = repaired(model)
    assert result[0].weight is result[3].weight
    powers = changed(result, model)
    assert powers["0.weight"] == -powers["2.weight"] < 0


def test_a_weight_is_not_scaled_until_it_underflows():
    """Shrinking the last weight alone would be the least change, and would leave nothing of it."""
    model = nn.Sequential(
        linear(1e2),
        linear(4e-4, bias=False),
        Lines(lambda _, x: x * 1e4 * 1e4),
        nn.LayerNorm(16),
    )
    naive = copy.deepcopy(model)
    naive[1].weight.data /= 2**11
    assert half_error(naive, model, sample(1)) > 0.05
    assert half_error(repaired(model), model, sample(1)) < 0.003


def branching(self, x):
    return self.norm(self.big(x) + (self.rare(x) if len(x) == 1 else 0))


def test_weights_that_no_sample_reaches(capsys):
    model = Lines(branching, big=big(), rare=linear(1e5), norm=nn.LayerNorm(16))
    with pytest.raises(RepairError, match=r"no sample reaches: rare.weight, rare.bias. Add a sample"):
        repair_float16(model, sample())
    row = sample(1)[:1]
    assert error(repaired(model, unused=["rare"])(row), model(row)) > 0.05, "which is why it refused"
    assert half_error(repaired(model, [sample(), sample()[:1]]), model, row) < 0.005

    apart = Lines(lambda m, x: m.used(x), used=spiked(), other=linear())
    assert not any(name.startswith("other") for name in changed(repaired(apart), apart))
    assert "No sample reaches other.weight, other.bias" in capsys.readouterr().out


def test_a_weight_that_is_shared_with_an_idle_module_is_not_changed():
    model = Lines(lambda m, x: m.used(x), used=spiked(), idle=nn.Embedding(16, 16))
    model.idle.weight = model.used[1].weight
    assert "idle.weight" not in changed(repaired(model), model)


def test_an_epsilon_that_counts_is_not_outgrown():
    """Some rows are as small as the norm's epsilon, so any scale would change them."""
    model = nn.Sequential(linear(1e3, bias=False), linear(1e3, bias=False), nn.LayerNorm(16))
    x = sample() * torch.tensor([1e-8, 1.0]).repeat(16)[:, None]
    with pytest.raises(RepairError, match=r"changed by the epsilon in 2\."):
        repair_float16(model, x)


def wave(_, x):
    return (torch.arange(3000, 3000 + len(x))[:, None].to(x.dtype) * x.new_ones(16)).sin() + x


def softmax_by_hand(_, x):
    return (9 * x).exp() / (9 * x).exp().sum(-1, keepdim=True)


@pytest.mark.parametrize(
    ("build", "kept", "kind"),
    [
        (lambda: nn.Sequential(linear(), Lines(wave), linear()), ["1"], "rounding"),
        (lambda: nn.Sequential(linear(), Lines(softmax_by_hand), linear()), ["1"], "overflow"),
        (lambda: nn.Sequential(spiked(), Lines(wave)), ["1"], "rounding"),
        (lambda: nn.Sequential(nn.Sequential(big(), nn.SiLU(), nn.LayerNorm(16))), ["0"], "overflow"),
    ],
)
def test_a_refusal_gives_lines_that_work(build, kept, kind):
    model = build()
    with pytest.raises(RepairError, match=f"from {kind}") as raised:
        repair_float16(model, sample())
    assert "epsilon" not in str(raised.value)
    names = {"nbutils": nbutils, "model": model, "inputs": sample()}
    exec("\n".join(line.strip() for line in str(raised.value).splitlines() if line.startswith(" ")), names)
    assert names["kept"] == kept
    assert error(names["model"](sample(1).half()), model(sample(1))) < 0.01


def test_a_fault_in_the_outputs_has_no_module_to_keep():
    with pytest.raises(RepairError, match=r"overflow at addmm in 1.*\n.*model.float\(\)"):
        repair_float16(big(), sample())


def test_a_plain_module_cannot_be_saved_as_a_folder(tmp_path):
    with pytest.raises(ValueError, match="save the result's state_dict"):
        repair_float16(spiked(), sample(), save_to=tmp_path / "out")


# Any two of these must be repaired. Longer chains, and the other blocks, may be refused.
SCALE_PASSES_THROUGH = [
    *(lambda gain=gain: linear(gain) for gain in (1e-3, 1, 30, 1e3, 1e3)),
    *(nn.ReLU, lambda: nn.LayerNorm(16), lambda: nn.GroupNorm(2, 16)),
    lambda: Lines(rms_norm),
    lambda: Lines(lambda m, x: x + m.branch(x), branch=linear(300)),
    lambda: Lines(lambda m, x: x * m.gate(x), gate=linear()),
    lambda: Lines(lambda _, x: torch.cat([x[:, 8:], -x[:, :8]], 1)),
]
BLOCKS = [
    *SCALE_PASSES_THROUGH,
    *(nn.SiLU, nn.Tanh),
    lambda: Lines(lambda _, x: x + 1),
    lambda: Lines(lambda _, x: x.clamp(max=6e3)),
    lambda: Lines(lambda _, x: torch.where(x > 0, x, x.new_full((), 2.0))),
]


def test_whatever_it_returns_is_the_same_function_and_right():
    outcomes = Counter()

    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.sampled_from(BLOCKS), max_size=5))
    def check(blocks):
        torch.manual_seed(0)
        model = nn.Sequential(big(), *(block() for block in blocks), nn.LayerNorm(16))
        if not model(sample()).isfinite().all():
            return
        try:
            result = repair_float16(model, sample(), quiet=True)
        except RepairError:
            assert len(blocks) > 2 or not set(blocks) <= set(SCALE_PASSES_THROUGH)
            assert not check_float16(model, sample()).ok
            outcomes["refused"] += 1
            return
        outcomes["repaired" if changed(result, model) else "unchanged"] += 1
        assert error(result(sample(1)), model(sample(1))) < 1e-3
        assert half_error(result, model, sample()) < 0.06

    check()
    assert outcomes["repaired"] >= 8, outcomes


def test_rounding_that_is_left_is_accepted_unless_the_tolerance_is_strict(capsys):
    model = nn.Sequential(spiked(), Lines(lambda _, x: (x + 200) - 200))
    assert 0.05 < half_error(repair_float16(model, sample()), model, sample()) < 0.15
    assert re.search(r"past the tolerance of 5%.*is rounding.* off in bfloat16", capsys.readouterr().out)
    with pytest.raises(RepairError, match="Rescaling does help") as raised:
        repair_float16(model, sample(), tolerance=0.04)
    tolerance = float(re.search(r"tolerance of (\S+)\.", str(raised.value))[1])
    assert half_error(repair_float16(model, sample(), tolerance=tolerance), model, sample()) < tolerance


def gated(split):
    """One weight makes a gate and a value. Only the value's channels are too large."""

    def step(self, x):
        gate, value = split(self.both(x))
        return self.norm(gate.sigmoid() * value)

    model = Lines(step, both=nn.Linear(16, 32), norm=nn.LayerNorm(16))
    model.both.weight.data[split(torch.arange(32)[None])[1].flatten()] *= 1e5
    return model


@pytest.mark.parametrize(
    "split",
    [
        lambda y: y.chunk(2, -1),
        lambda y: (y[:, ::2], y[:, 1::2]),
        lambda y: [part.flatten(1) for part in y.view(-1, 2, 16).chunk(2, -1)],  # by head
    ],
)
@every_device
def test_each_slice_of_a_fused_weight_has_its_own_exponent(device, split):
    model = gated(split).to(device)
    result = repair_float16(model, sample())
    assert half_error(result, model, sample(1)) < 0.005 < 0.5 < half_error(model, model, sample(1))
    of_gate, of_value = split((result.both.bias / model.both.bias)[None])
    assert of_gate.unique().tolist() == [1] and of_value.unique().item() < 0.1


def test_slices_of_a_result_that_is_also_used_whole_are_not_scaled_apart():
    model = gated(lambda y: y.chunk(2, -1))
    model.step = lambda m, x: m.norm(
        (y := m.both(x))[:, :16].sigmoid() * y[:, 16:] + y.mean(-1, keepdim=True)
    )
    with pytest.raises(RepairError):
        repair_float16(model, sample())


def test_a_weight_that_is_used_with_and_without_its_offset_stays_as_it_is():
    def build(step):
        return nn.Sequential(Lines(step, weight=nn.Parameter(torch.full((16,), 4e4))), nn.LayerNorm(16))

    model = build(lambda m, x: x * (1 + m.weight))
    result = repair_float16(model, sample())
    assert math.log2(40001 / (1 + result[0].weight[0].item())).is_integer()
    assert half_error(result, model, sample(1)) < 0.005
    with pytest.raises(RepairError):
        repair_float16(build(lambda m, x: x * (1 + m.weight) + x * m.weight), sample())
