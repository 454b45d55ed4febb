"""A folder alone must show the faults that only some of its users' inputs have."""

import pytest
import tokenizers
import torch
import transformers as tf
from nbutils import RepairError, check_float16, repair_float16
from nbutils.float16.options import Options
from nbutils.float16.pytorch.repair import repair_model
from nbutils.models.pytorch_inputs import as_samples

from tests.checkpoint.models import VISION, edit_json
from tests.float16.pytorch.families import SIZES
from tests.float16.pytorch.models import Lines, linear, sample, spiked

pytestmark = pytest.mark.slow
LETTERS = ["<pad>", "<unk>", "<image>", *map(chr, range(32, 127))]


def tokenizer():
    """It pads on the right, as most do until a user generates from a batch."""
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(LETTERS)}, [], unk_token="<unk>")
    )
    special = {"pad_token": "<pad>", "unk_token": "<unk>", "extra_special_tokens": {"image_token": "<image>"}}
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def saved(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def opt(positions=256):
    sizes = {
        "ffn_dim": 64,
        "word_embed_proj_dim": 64,
        "max_position_embeddings": positions,
        "pad_token_id": 0,
    }
    return tf.OPTForCausalLM(tf.OPTConfig(num_hidden_layers=2, **SIZES, **sizes))


def test_left_padding(tmp_path):
    """huggingface/transformers 17433: the mask plus a score below -16 is minus infinity."""
    attention = (model := opt()).model.decoder.layers[0].self_attn
    attention.q_proj.bias.data.fill_(2)
    attention.k_proj.bias.data.fill_(-2)
    assert check_float16(saved(model, tmp_path)).ok
    edit_json(tmp_path / "config.json", attn_implementation="eager")
    report = check_float16(tmp_path)
    assert [(cause.kind, "attention mask" in cause.detail) for cause in report.causes] == [("overflow", True)]
    assert 'attn_implementation="sdpa"' in str(report)
    with pytest.raises(RepairError, match='attn_implementation="sdpa"'):
        repair_float16(tmp_path)


def test_a_long_text(tmp_path):
    (model := opt(1100)).model.decoder.embed_positions.weight.data[1000:, 0] = 1e5
    report = check_float16(saved(model, tmp_path))
    assert report.status == "wrong" and "sdpa" not in str(report)


def test_a_step_through_the_cache(tmp_path, monkeypatch):
    update = tf.DynamicCache.update

    def overflowing(self, keys, values, *others, **options):
        return update(self, keys, values * 1e4 * 1e4 / 1e4 / 1e4, *others, **options)

    assert check_float16(saved(opt(), tmp_path)).ok
    monkeypatch.setattr(tf.DynamicCache, "update", overflowing)
    errors = check_float16(tmp_path).parts[""].errors
    assert errors["output.logits"] < 0.05 < errors["output.generated_logits"]


def test_a_picture_with_its_image_tokens(tmp_path):
    text = tf.LlamaConfig(num_hidden_layers=1, max_position_embeddings=256, **SIZES)
    config = tf.LlavaConfig(
        vision_config=tf.CLIPVisionConfig(**VISION), text_config=text, image_token_index=2
    )
    pictures = tf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    tf.LlavaProcessor(pictures, tokenizer(), **options).save_pretrained(tmp_path / "llava")
    (model := tf.LlavaForConditionalGeneration(config)).save_pretrained(tmp_path / "llava")
    assert check_float16(tmp_path / "llava").ok
    model.model.vision_tower.encoder.layers[0].self_attn.v_proj.weight.data *= 2**22
    model.model.vision_tower.encoder.layers[0].self_attn.out_proj.weight.data /= 2**22
    model.save_pretrained(tmp_path / "llava")
    assert "vision_tower" in check_float16(tmp_path / "llava").causes[0].module
    model.model.language_model.embed_tokens.weight.data *= 1000  # and now its residual stream overflows too
    model.model.language_model.layers[0].mlp.down_proj.weight.data *= 2**23
    model.save_pretrained(tmp_path / "llava")
    assert check_float16(repair_float16(tmp_path / "llava", save_to=tmp_path / "out")).ok
    (tmp_path / "out" / "processor_config.json").unlink()
    report = check_float16(tmp_path / "out")
    assert (report.status, "NO pixel_values" in str(report)) == ("inconclusive", True)


def test_a_pair_of_texts(tmp_path):
    model = tf.BertModel(tf.BertConfig(num_hidden_layers=1, **SIZES))
    model.embeddings.token_type_embeddings.weight.data[1, 0] = 1e5
    assert check_float16(saved(model, tmp_path)).status == "wrong"


def test_an_input_that_the_model_rejects_is_left_out(tmp_path):
    """Without a pad token, GPT-2's classifier takes no batch."""
    model = tf.GPT2ForSequenceClassification(tf.GPT2Config(vocab_size=128, n_embd=8, n_layer=1, n_head=1))
    report = check_float16(saved(model, tmp_path))
    assert report.ok and "batch" not in str(report)


def test_a_repair_is_verified_on_inputs_that_it_never_saw(tmp_path, capsys):
    (model := opt()).model.decoder.layers[0].self_attn.v_proj.weight.data *= 2**20
    model.model.decoder.layers[0].self_attn.out_proj.weight.data /= 2**20
    assert check_float16(repair_float16(saved(model, tmp_path / "opt"), save_in=tmp_path)).ok
    assert "includes 2 inputs that the repair never saw" in capsys.readouterr().out


def test_a_held_back_input_that_overflows_is_given_to_the_solver():
    model = torch.nn.Sequential(linear(1e3, bias=False), linear(1e3, bias=False), torch.nn.LayerNorm(16))
    for size, still_held_back in ((1e-3, 2), (1, 1)):
        samples = as_samples([sample() * 1e-3, sample(1) * size, sample(2) * size])
        repair, repairer = repair_model(model, samples, Options(0.05), held_back=2)
        assert (repair.after.ok, repairer.held_back) == (True, still_held_back)


def test_a_repair_whose_inputs_differ_widely_is_inconclusive():
    model = torch.nn.Sequential(spiked(), Lines(lambda _, x: x if len(x) == 32 else (x + 50) - 50))
    samples = as_samples([sample(), sample(1)[:31]])
    error = repair_model(model, samples, Options(0.5), held_back=1)[0].after.relative_error
    verdict = repair_model(model, samples, Options(1.7 * error), held_back=1)[0].after
    assert (verdict.status, "another may be past the tolerance" in str(verdict)) == ("inconclusive", True)


def test_the_libraries_print_nothing_and_a_healthy_model_is_not_copied(tmp_path, capfd):
    folder, verbosity = saved(opt(), tmp_path / "opt"), tf.logging.get_verbosity()
    capfd.readouterr()
    assert repair_float16(folder, save_in=tmp_path / "repaired") == folder.resolve()
    assert capfd.readouterr().err == "" and not (tmp_path / "repaired").exists()
    assert tf.logging.get_verbosity() == verbosity
