"""Calibrated int4, and more bits for the layers that need them."""

import nbutils
import pytest
import torch
import transformers as tf
from nbutils.checkpoint import calibrate, gptq
from nbutils.checkpoint.replay import Progress, Replay

from tests.checkpoint.models import contents, edit_tensors, outputs, relative_error, saved, sensitive
from tests.devices import every_device
from tests.helpers import TRANSFORMERS

UNSEEN = "the quick brown fox jumps over the lazy dog while the farmer sleeps in the shade " * 3
ALL_INT4 = {"bits": 4, "tolerance": float("inf"), "inputs": UNSEEN}


@pytest.fixture(autouse=True)
def less_text(monkeypatch):
    monkeypatch.setattr("nbutils.checkpoint.samples._WINDOW", 48)


def test_the_solver_is_textbook_gptq():
    torch.manual_seed(0)
    x, weight = torch.randn(600, 320) @ torch.randn(320, 320) * torch.rand(320), torch.randn(24, 320)
    factor = torch.zeros(320, 320)
    gptq.add_products(factor, x)
    order = gptq.factorize(factor)
    values, scale = gptq.round_with_compensation(weight.clone(), factor, order, 64, torch.bfloat16)

    hessian, order = (x.T @ x).double(), x.norm(dim=0).argsort(descending=True)
    hessian += 0.05 * hessian.diag().mean() * torch.eye(320)
    inverse, rest, steps = hessian.inverse(), weight.double(), scale.double().repeat_interleave(64, 1)
    expected = torch.empty_like(values)
    for k in order:
        expected[:, k] = (rest[:, k] / steps[:, k]).round().clamp(-8, 7).to(torch.int8)
        rest -= torch.outer(rest[:, k] - expected[:, k] * steps[:, k], inverse[k] / inverse[k, k])
        inverse -= torch.outer(inverse[k], inverse[k] / inverse[k, k])
    assert (values == expected).float().mean() > 0.99 and (scale > 0).all()


@torch.no_grad()
def test_one_token_with_a_huge_residual_error_does_not_decide_the_correction():
    torch.manual_seed(0)
    (x, residual, error), stage = torch.randn(3, 500, 32), [torch.nn.Linear(32, 32)]

    def drift():
        sums = torch.zeros(2, 32, 32)
        calibrate._add_sample(stage, *sums, [x, residual + error], [x, residual])
        return sums[1]

    usual = drift()
    error[0] *= 1000
    assert relative_error(drift(), usual) < 0.1


@pytest.mark.parametrize("kind", ["llama", "gemma", "t5", "bert", "whisper", "clip", "mixtral"])
@torch.no_grad()
def test_skipping_finished_blocks_changes_no_input(kind, tmp_path):
    model, expected = saved(kind, tmp_path), {}
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    hooks = [m.register_forward_pre_hook(lambda m, x: expected.update({m: x[0].clone()})) for m in layers]
    outputs(model)
    for hook in hooks:
        hook.remove()
    progress = Progress(lambda model, _dtype: outputs(model))
    replay = Replay(model, layers, progress.sample)
    assert sum(map(len, replay.stages)) == len(expected)
    for stage in replay.stages:
        x = replay.run_to(stage, progress)[0]
        assert all(torch.equal(x, expected[layer]) for layer in stage)
    assert progress.finished or kind == "clip"  # which `outputs` runs twice


@pytest.mark.parametrize(
    ("kind", "dtype"), [("llama", torch.bfloat16), ("bert", torch.float32), ("gpt2", torch.float16)]
)
@every_device
def test_calibration_beats_rounding_and_transformers_loads_it(kind, dtype, device, tmp_path, target, capsys):
    original = sensitive(kind, source := tmp_path / "source", dtype)
    plain = nbutils.convert_checkpoint(source, tmp_path / "plain", **ALL_INT4, plain_rounding=True)
    report = nbutils.convert_checkpoint(source, target, **ALL_INT4, device=device)
    assert report.quality.kl_divergence < 0.3 * plain.quality.kl_divergence
    assert report.calibrated == tuple(report.errors) and not plain.calibrated
    assert report.bits_per_weight == plain.bits_per_weight
    assert report.bits_per_weight == pytest.approx(4 + 8 * dtype.itemsize / report.group_size, abs=0.05)
    assert contents(target).keys() == contents(plain.target).keys()
    assert "Calibrating" in capsys.readouterr().err
    if kind != "gpt2":
        assert_transformers_loads_the_same(type(original), target)


def assert_transformers_loads_the_same(model_class, folder):
    stock, info = model_class.from_pretrained(folder, output_loading_info=True)
    ours = nbutils.load_quantized(folder, model_class, device="cpu")
    assert not info["missing_keys"]
    assert relative_error(outputs(stock), outputs(ours)) < 0.03  # this call dequantizes mixed bits
    for name, weight in ours.named_parameters():
        assert torch.equal(weight * 1, stock.get_parameter(name)), name


def test_it_is_repeatable_and_uses_the_users_text(tmp_path):
    sensitive("llama", source := tmp_path / "source")
    state = torch.get_rng_state()
    first, second, own = (
        nbutils.convert_checkpoint(source, tmp_path / str(index), **ALL_INT4, calibration=text)
        for index, text in enumerate((None, None, UNSEEN * 6))
    )
    assert contents(first.target) == contents(second.target) and torch.equal(state, torch.get_rng_state())
    assert own.quality.kl_divergence < first.quality.kl_divergence and "of your text" in own.calibration


def test_a_model_without_text_is_calibrated_on_the_users_inputs(tmp_path):
    saved("whisper", source := tmp_path / "source")
    mine = {"input_features": torch.randn(32, 8, 16), "decoder_input_ids": torch.randint(100, (32, 8))}
    plain, report = (
        nbutils.convert_checkpoint(source, tmp_path / str(index), bits=4, calibration=given, inputs=mine)
        for index, given in enumerate((None, mine))
    )
    assert "Not calibrated: it is not a text model" in repr(plain)
    assert report.quality.relative_error < 0.8 * plain.quality.relative_error


def test_an_interruption_leaves_nothing(tmp_path, target, monkeypatch):
    sensitive("llama", source := tmp_path / "source")

    def interrupt():
        assert list(tmp_path.rglob(".calibrated/*"))
        raise KeyboardInterrupt

    monkeypatch.setattr(calibrate, "_LARGE", 0)
    monkeypatch.setattr(calibrate, "trim_heap", interrupt)
    with pytest.raises(KeyboardInterrupt):
        nbutils.convert_checkpoint(source, target, bits=4)
    assert list(tmp_path.iterdir()) == [source]


def test_embeddings_and_the_head_keep_8_bits(tmp_path):
    sensitive("untied llama", source := tmp_path / "source")
    for plain, bits in ((True, 4), (False, 8)):
        options = {"embeddings": True, "plain_rounding": plain, "calibration": False}
        report = nbutils.convert_checkpoint(source, tmp_path / str(bits), **ALL_INT4, **options)
        assert report.layer_bits["lm_head.weight"] == report.layer_bits["model.embed_tokens.weight"] == bits
        assert list(report.layer_bits.values()).count(8) == (0 if plain else 2)


def test_the_layer_that_does_the_harm_gets_8_bits(tmp_path, target):
    """An input that is always zero has large weights, which coarsen the steps of the others in its group."""
    original, name = sensitive("llama", source := tmp_path / "source"), "model.layers.1.mlp.down_proj.weight"
    options = {"bits": 4, "calibration": False, "inputs": UNSEEN}

    def convert(folder, **more):
        return nbutils.convert_checkpoint(source, tmp_path / folder, **options, **more)

    def spoil(tensors):
        tensors[name.replace("down", "up")][::32], tensors[name][:, ::32] = 0, 3

    limit = 2 * convert("healthy", plain_rounding=True).quality.kl_divergence
    edit_tensors(source, spoil)
    plain, report = convert("plain", tolerance=limit, plain_rounding=True), convert(target, tolerance=limit)
    assert plain.quality.status == "bad" and set(plain.layer_bits.values()) == {4}
    assert report.quality.ok and [key for key, bits in report.layer_bits.items() if bits == 8] == [name]
    assert report.quality == nbutils.check_quantized(source, target, UNSEEN, tolerance=limit)
    assert "kept 1 at 8 bits for quality" in repr(report) and 5 < report.bits_per_weight < 5.5
    assert_transformers_loads_the_same(type(original), target)


@pytest.mark.parametrize(
    ("kind", "tower"),
    [("whisper", "WhisperModel"), ("qwen3.5", "Qwen3_5TextModel"), ("bert", "BertForMaskedLM")],
)
def test_transformers_loads_mixed_bits(kind, tower, tmp_path, target):
    original = saved(kind, source := tmp_path / "source", max_shard_size="100KB")
    original.config.get_text_config().use_cache = False  # this Qwen has no layer that could use one
    original.config.save_pretrained(source)
    options = {"bits": 4, "calibration": False, "inputs": outputs}
    plain = nbutils.convert_checkpoint(source, tmp_path / "plain", **options, plain_rounding=True)
    report = nbutils.convert_checkpoint(source, target, **options, tolerance=plain.quality.relative_error / 2)
    assert report.quality.ok and set(report.layer_bits.values()) == {4, 8}
    if TRANSFORMERS > (5, 15):  # which cannot dequantize mixed bits while loading, and must not pretend to
        at_once = tf.CompressedTensorsConfig(dequantize=True)
        with pytest.raises(RuntimeError):
            type(original).from_pretrained(target, quantization_config=at_once)
        if original.config.is_encoder_decoder:
            return
    for model_class in (type(original), getattr(tf, tower)):
        assert_transformers_loads_the_same(model_class, target)
