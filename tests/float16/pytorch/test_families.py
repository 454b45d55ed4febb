"""Repairs of real architectures, as stock libraries load them."""

import copy
import json

import nbutils
import peft
import pytest
import torch
import transformers as tf
from nbutils import check_float16, repair_float16
from nbutils.models.arguments import cast_floats
from safetensors.torch import load_file

from tests.float16.pytorch.families import FAMILIES, SIZES, build, inputs_for
from tests.float16.pytorch.models import error

pytestmark = pytest.mark.slow


def run(model, inputs, dtype=torch.float32):
    with torch.no_grad(), nbutils.gpu_arithmetic():
        return torch.nn.Module.to(copy.deepcopy(model), dtype)(**cast_floats(inputs, dtype))[0]


def record_of(folder):
    return json.loads((folder / "float16_repair.json").read_text())["repairs"][-1]


@pytest.mark.parametrize("name", FAMILIES)
def test_it_is_repaired_and_beats_bfloat16_on_other_inputs(name, tmp_path):
    model = build(name)
    seen, unseen = inputs_for(model, 24), inputs_for(model, 60)
    assert "overflow" in {cause.kind for cause in check_float16(model, seen).causes}
    folder, truth = repair_float16(model, seen, save_to=tmp_path / "out"), run(model, unseen)
    stock = type(model).from_pretrained(folder, torch_dtype=torch.float16)
    assert error(run(type(model).from_pretrained(folder), unseen), truth) < 1e-3
    ours, rival = (
        error(run(*how), truth) for how in [(stock, unseen, torch.float16), (model, unseen, torch.bfloat16)]
    )
    print(f"{name}: {ours:.2%}, bfloat16 {rival:.2%}")
    assert 2 * ours < rival
    assert bool(record_of(folder)["config"]) == ("small embeddings" in name), (
        "an epsilon changes only if it must"
    )


def test_the_record_leads_back_to_the_original(tmp_path, capsys):
    model = build("Gemma 3 with small embeddings")
    model.save_pretrained(tmp_path / "source")
    folder = repair_float16(tmp_path / "source", inputs_for(model, 24), save_to=tmp_path / "out")
    said, record = capsys.readouterr().out, record_of(folder)
    assert "set rms_norm_eps to" in said and "Its embeddings are now scaled" in said
    assert tf.AutoConfig.from_pretrained(folder).rms_norm_eps == record["config"]["rms_norm_eps"] < 1e-6
    for name, weight in load_file(folder / "model.safetensors").items():
        offset, exponent = record["offsets"].get(name, 0), record["exponents"].get(name, 0)
        torch.testing.assert_close((weight + offset) * 2.0**exponent - offset, model.state_dict()[name])


def test_a_bfloat16_checkpoint_keeps_the_digits_of_its_norms(tmp_path):
    (model := build("Gemma 3").bfloat16()).save_pretrained(tmp_path / "source")
    folder, inputs = (
        repair_float16(tmp_path / "source", inputs_for(model, 24), save_to=tmp_path / "out"),
        inputs_for(model, 60),
    )
    stock, original = (
        tf.AutoModelForCausalLM.from_pretrained(path) for path in (folder, tmp_path / "source")
    )
    assert stock.dtype == torch.float16
    assert error(run(stock, inputs, torch.float16), run(original, inputs)) < 0.015
    assert error(run(nbutils.load_model(folder).model, inputs), run(original, inputs)) < 1e-3


def llama():
    """Its values overflow. Its residual stream is large too, but fits."""
    torch.manual_seed(0)
    model = tf.LlamaForCausalLM(tf.LlamaConfig(num_hidden_layers=2, **SIZES)).eval()
    first, second = model.model.layers
    first.self_attn.v_proj.weight.data *= 2**20
    first.self_attn.o_proj.weight.data /= 2**10
    model.model.embed_tokens.weight.data *= 2**18
    second.mlp.down_proj.weight.data *= 2**18
    return model


def test_hidden_states_stay_unscaled_if_they_can(capsys):
    inputs = inputs_for(model := llama(), 24)
    repaired = repair_float16(model, inputs)
    before, after = (
        torch.stack(one(**inputs, output_hidden_states=True).hidden_states) for one in (model, repaired)
    )
    assert before.abs().max() > 8192 and torch.equal(before, after)
    assert "The repair scaled" in (said := capsys.readouterr().out) and "now scaled" not in said


@pytest.mark.parametrize("source", ["model", "folder"])
def test_a_peft_model_is_repaired_whole(source, tmp_path):
    llama().save_pretrained(tmp_path / "base")
    lora = peft.LoraConfig(
        target_modules=["v_proj", "o_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(tf.LlamaForCausalLM.from_pretrained(tmp_path / "base"), lora).eval()
    attention = model.base_model.model.model.layers[0].self_attn
    attention.v_proj.lora_B.default.weight.data *= 2**17
    model.save_pretrained(tmp_path / "base")
    seen, unseen = inputs_for(model, 24), inputs_for(model, 60)
    folder = repair_float16(model if source == "model" else tmp_path / "base", seen, save_to=tmp_path / "out")
    truth = run(model, unseen)
    assert not error(run(model, unseen, torch.float16), truth) < 0.05
    for loader in (tf.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
        assert (
            error(run(loader.from_pretrained(folder, dtype=torch.float16), unseen, torch.float16), truth)
            < 0.005
        )
    with_old_adapter = peft.PeftModel.from_pretrained(
        tf.LlamaForCausalLM.from_pretrained(folder), tmp_path / "base"
    )
    assert error(run(with_old_adapter, unseen), truth) > 0.05, "which is why both are saved"


def test_a_head_that_peft_trains_is_loaded_by_transformers_too(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    base = tf.LlamaForSequenceClassification.from_pretrained(tmp_path / "base", pad_token_id=0)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], task_type="SEQ_CLS")).eval()
    base.score.modules_to_save.default.weight.data.normal_()
    folder = repair_float16(model, inputs := inputs_for(model, 24), save_to=tmp_path / "out")
    for loader in (tf.AutoModelForSequenceClassification, peft.AutoPeftModelForSequenceClassification):
        assert error(run(loader.from_pretrained(folder), inputs), run(model, inputs)) < 1e-3


def test_a_second_adapter_is_refused_before_the_work(tmp_path):
    model = peft.get_peft_model(llama(), lora := peft.LoraConfig(target_modules=["v_proj"]))
    model.add_adapter("other", lora)
    with pytest.raises(ValueError, match="only one adapter"):
        repair_float16(model, inputs_for(model, 8), save_to=tmp_path / "out")
