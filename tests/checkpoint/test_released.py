"""released/ holds what c6fc63d made of three tiny models, and their last logits in transformers 5.5.4."""

import json
from pathlib import Path

import nbutils
import pytest
import torch
import transformers as tf

from tests.helpers import TRANSFORMERS

RELEASED = Path(__file__).with_name("released")
IDS = torch.arange(3, 7)[None]


def assert_as_released(folder, kind):
    config = tf.AutoConfig.from_pretrained(folder)
    model, info = getattr(tf, config.architectures[0]).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert_logits(model, kind)


def assert_logits(model, kind):
    logits = model(IDS, **({"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {})).logits
    expected = json.loads((RELEASED / "logits.json").read_text())[kind]
    assert logits[0, -1].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_both_formats_load_unchanged(kind):
    assert_as_released(RELEASED / kind, kind)


@pytest.mark.parametrize("kind", ["llama", "t5", "mixtral"])
def test_each_loads_as_integers(kind):
    model = nbutils.load_quantized(RELEASED / kind, device="cpu")
    assert_logits(model, kind)
    assert model.get_memory_footprint() < 4 * model.num_parameters()


def test_separate_experts_are_stacked_by_converting_again(tmp_path):
    if TRANSFORMERS == (5, 5):
        assert_as_released(RELEASED / "mixtral", "mixtral")
    elif TRANSFORMERS <= (5, 15):  # which only warns
        _, info = tf.MixtralForCausalLM.from_pretrained(RELEASED / "mixtral", output_loading_info=True)
        assert "model.layers.0.mlp.experts.down_proj" in info["missing_keys"]
    else:
        with pytest.raises(RuntimeError, match="conversion"):
            assert_as_released(RELEASED / "mixtral", "mixtral")
    report = nbutils.convert_checkpoint(RELEASED / "mixtral", tmp_path / "stacked")
    assert_as_released(report.target, "mixtral")
    assert report.target_bytes == report.source_bytes and "with its experts stacked" in str(report)
    with pytest.raises(ValueError, match="already quantized"):
        nbutils.convert_checkpoint(report.target, tmp_path / "again")
