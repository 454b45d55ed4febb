"""The reference is the original model, with each expert rounded by `quantize`."""

import re

import nbutils
import pytest
import torch
import transformers as tf
from nbutils.checkpoint.plan import fused_layers
from nbutils.kernels.int8.packed import Packed
from safetensors.torch import load_file

from tests.checkpoint.models import IDS, edit_json, edit_tensors, outputs, relative_error, saved
from tests.devices import every_device
from tests.helpers import TRANSFORMERS

KINDS = ["qwen3-moe", "mixtral", "gpt-oss", "granite-moe"]


def rounded(model, report):
    for name, weight in model.model.layers.named_parameters():
        if weight.ndim == 3 or name.endswith("_proj.weight"):
            matrices = (
                weight.data.mT if weight.ndim == 3 and "GptOss" in type(model).__name__ else weight.data
            )
            result = nbutils.quantize(matrices.flatten(0, -2), bits=report.bits, group_size=report.group_size)
            matrices.copy_(result.dequantize().view(matrices.shape))
    return model


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("kind", KINDS)
@every_device
def test_experts_stay_integers(device, kind, bits, tmp_path, target, monkeypatch):
    original = saved(kind, tmp_path / "source", max_shard_size="300KB")
    report = nbutils.convert_checkpoint(
        tmp_path / "source", target, bits=bits, calibration=False, check=False
    )
    model, expected = nbutils.load_quantized(target, device=device), outputs(rounded(original, report))
    assert model.get_memory_footprint() < 0.4 * original.get_memory_footprint()

    if kind in ("qwen3-moe", "mixtral") and TRANSFORMERS > (5, 5):
        assert relative_error(outputs(type(original).from_pretrained(target)), expected) < 1e-5
    else:
        with pytest.raises((ValueError, KeyError), match=r"nbutils\.load.quantized"):
            type(original).from_pretrained(target)

    monkeypatch.delattr(Packed, "floats")
    choices = ("eager", "batched_mm", "grouped_mm") if (kind, TRANSFORMERS) != ("granite-moe", (5, 5)) else ()
    for implementation in choices or ["eager"]:
        model.set_experts_implementation(implementation)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert relative_error(outputs(model), expected) < 1e-5


def test_transformers_5_5_would_leave_them_random(tmp_path, target):
    original = saved("qwen3-moe", tmp_path / "source")
    nbutils.convert_checkpoint(tmp_path / "source", target, check=False)
    said = tf.AutoConfig.from_pretrained(target).quantization_config
    edit_json(target / "config.json", quantization_config=said | {"sparsity_config": None})
    _, info = type(original).from_pretrained(target, output_loading_info=True)
    assert bool(info["missing_keys"]) == (TRANSFORMERS == (5, 5))


@pytest.mark.parametrize("kind", ["qwen3-moe", "gpt-oss"])
def test_gradients_pass_through_them(kind, tmp_path, target):
    original = saved(kind, tmp_path / "source")
    report = nbutils.convert_checkpoint(tmp_path / "source", target, check=False)
    models = nbutils.load_quantized(target, device="cpu"), rounded(original, report)
    losses = [(model(IDS, labels=IDS).loss, model.model.embed_tokens.weight) for model in models]
    assert relative_error(*(torch.autograd.grad(*pair)[0] for pair in losses)) < 1e-4


def test_granite_is_stored_with_a_gate_and_an_up_matrix_for_each_expert(tmp_path, target):
    saved("granite-moe", tmp_path / "source")
    nbutils.convert_checkpoint(tmp_path / "source", target, check=False)
    source, stored = (load_file(folder / "model.safetensors") for folder in (tmp_path / "source", target))
    block = "model.layers.1.block_sparse_moe"
    for name, half in zip(("gate", "up"), source[f"{block}.input_linear.weight"][10].chunk(2), strict=True):
        assert stored[f"{block}.experts.10.{name}_proj.weight_scale"].equal(nbutils.quantize(half).scale)


def test_a_missing_expert_is_refused_at_loading(tmp_path, target):
    saved("qwen3-moe", tmp_path / "source")
    nbutils.convert_checkpoint(tmp_path / "source", target, check=False)
    edit_tensors(target, lambda found: {k: v for k, v in found.items() if "1.mlp.experts.3.up" not in k})
    with pytest.raises(ValueError, match=r"experts of .*gate_up_proj do not fill"):
        nbutils.load_quantized(target)


@pytest.mark.parametrize("kind", ["qwen3-moe", "granite-moe"])
def test_a_layers_experts_get_more_bits_together(kind, tmp_path, target):
    """Only one matrix of the last layer's experts is large, so it does the harm and changes no route."""
    original, source = saved(kind, tmp_path / "source"), tmp_path / "source"
    factors = {r".*o_proj": 0, r".*layers\.0\..*(down_proj|output_l)": 1e-3, r".*(down_proj|output_l)": 100}

    def factor(key):
        return next((value for pattern, value in factors.items() if re.match(pattern, key)), 1)

    edit_tensors(source, lambda found: {key: tensor * factor(key) for key, tensor in found.items()})
    options = {"bits": 4, "calibration": False, "inputs": {"input_ids": IDS}}
    plain = nbutils.convert_checkpoint(source, tmp_path / "plain", **options, plain_rounding=True).quality
    report = nbutils.convert_checkpoint(source, target, **options, tolerance=plain.kl_divergence / 2)
    experts = [keys for keys in fused_layers(report.layer_bits) if "self_attn" not in keys[0]]
    assert [[report.layer_bits[key] for key in keys] for keys in experts] == [[4, 4], [8, 8]]
    assert report.quality.ok and outputs(nbutils.load_quantized(target, device="cpu")).isfinite().all()
    with pytest.raises(
        (ValueError, KeyError), match=r"nbutils\.load.quantized"
    ):  # it has one scheme for experts
        type(original).from_pretrained(target)
