import nbutils
import numpy as np
import pytest
import torch
import transformers as tf
from nbutils.models.arguments import flatten
from nbutils.models.inputs import InputGenerator

from tests.checkpoint.models import IDS, saved

LETTERS = {letter: index for index, letter in enumerate([*"abcdefghijklmnopqrstuvwxyzĠ", "<pad>"])}


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_batch_is_padded_as_the_tokenizer_pads_it(side, tmp_path):
    tokenizer = tf.GPT2Tokenizer(vocab=LETTERS, merges=[], pad_token="<pad>", padding_side=side)
    tokenizer.save_pretrained(tmp_path)
    generator = InputGenerator(tmp_path)
    ours, theirs = generator.text(generator.tokens), tokenizer.pad({"input_ids": generator.tokens})
    assert not ours["attention_mask"].all()
    assert all(np.array_equal(ours[name], theirs[name]) for name in ("input_ids", "attention_mask"))


def test_text_fits_a_short_model(tmp_path):
    tf.GPT2LMHeadModel(
        tf.GPT2Config(n_embd=8, n_layer=1, n_head=1, n_positions=12, vocab_size=40)
    ).save_pretrained(tmp_path)
    tf.GPT2Tokenizer(vocab=LETTERS, merges=[]).save_pretrained(tmp_path)
    assert nbutils.check_float16(tmp_path).parts[""].inputs.origin == "generated"


def test_load_model_uses_the_processor_and_says_when_it_guesses(tmp_path):
    saved("vit", tmp_path)
    assert nbutils.load_model(tmp_path).input_source.guessed == ("pixel_values",)
    with pytest.raises(ValueError, match=r"no inputs can be generated.*takes pixel_values"):
        nbutils.check_float16(tmp_path)
    tf.ViTImageProcessor(size={"height": 16, "width": 16}, do_normalize=False).save_pretrained(tmp_path)
    loaded = nbutils.load_model(tmp_path, dtype=torch.bfloat16)
    pixels = loaded.inputs["pixel_values"]
    assert (loaded.input_source.origin, pixels.dtype) == ("generated", torch.bfloat16) and pixels.min() >= 0


@pytest.mark.parametrize(
    "tool", [nbutils.check_float16, nbutils.audit_placement, lambda m, x: nbutils.audit_shapes(m, [x])]
)
def test_inputs_that_do_not_fit_get_the_models_arguments(tool, tmp_path):
    for model, said in [
        (saved("llama", tmp_path), "takes input_ids, attention_mask"),
        (torch.nn.ReLU(), "takes input"),
    ]:
        with pytest.raises((ValueError, TypeError), match=said):
            tool(model, {"ids": IDS})


def test_leaves_are_named_through_a_librarys_containers():
    output = tf.modeling_outputs.BaseModelOutput(IDS, (IDS, tf.BatchEncoding({"ids": IDS})))
    names = [name for name, _ in flatten(output, "output")]
    assert names == ["output.last_hidden_state", "output.hidden_states[0]", "output.hidden_states[1].ids"]
