"""The reference is stock transformers, which loads the same folder as floats."""

import copy
import io
import json
import shutil

import nbutils
import peft
import pytest
import torch
import transformers as tf
from nbutils.__main__ import main
from nbutils.checkpoint import lazy_tensors
from nbutils.checkpoint.weight import QuantizedWeight
from nbutils.kernels.int8.packed import Packed
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.checkpoint.models import IDS, edit_json, edit_tensors, outputs, relative_error, saved
from tests.devices import every_device
from tests.mock_hub import serving

LAYER = "model.layers.1.mlp.up_proj"


def load(folder, *model_class, device="cpu", **options):
    return nbutils.load_quantized(folder, *model_class, device=device, **options)


def integers(model):
    return [weight for weight in model.parameters() if isinstance(weight, QuantizedWeight)]


@pytest.fixture
def converted(llama, target):
    return nbutils.convert_checkpoint(llama, target).target


@pytest.fixture
def stock(converted):
    return tf.AutoModelForCausalLM.from_pretrained(converted)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ("untied llama", "odd llama", "gemma", "t5", "bert")),
        *((kind, {}) for kind in ("vit", "clip", "siglip", "whisper", "llava")),
        ("llama", {"bits": 4}),
        ("odd llama", {"bits": 4, "group_size": 1}),  # rows that end within a byte
        ("llama", {"group_size": 16}),
    ],
    ids=str,
)
@every_device
def test_it_is_the_model_that_transformers_loads(device, kind, options, tmp_path, target, monkeypatch):
    monkeypatch.setattr(lazy_tensors, "_BLOCK", 1000)
    original = saved(kind, tmp_path / "source", max_shard_size="200KB")
    report = nbutils.convert_checkpoint(tmp_path / "source", target, **options)
    model, stock = load(target, device=device), type(original).from_pretrained(target)
    assert type(model) is type(original) and not model.training
    assert len(integers(model)) == len(report.errors)
    assert all(weight.cpu().equal(stock.get_parameter(name)) for name, weight in model.named_parameters())
    assert relative_error(outputs(model), outputs(stock)) < 1e-5
    buffers = sum(buffer.nbytes for buffer in model.buffers())
    assert model.get_memory_footprint() - buffers == pytest.approx(report.target_bytes, rel=0.01)


@pytest.mark.parametrize(
    ("kind", "tables", "bits"),
    [("llama", 1, 8), ("llama", 1, 4), ("untied llama", 2, 8), ("gemma", 1, 8), ("t5", 1, 8)],
)
def test_embeddings(kind, tables, bits, tmp_path, target):
    original = saved(kind, tmp_path / "source")
    plain = nbutils.convert_checkpoint(tmp_path / "source", tmp_path / "plain", bits=bits)
    report = nbutils.convert_checkpoint(
        tmp_path / "source", target, bits=bits, embeddings=True, plain_rounding=True
    )
    assert len(report.errors) == len(plain.errors) + tables and "alone refuses" in str(report)
    model, stock = load(target), type(original).from_pretrained(plain.target)
    for weight in {stock.get_input_embeddings().weight, stock.get_output_embeddings().weight}:
        weight.data = nbutils.quantize(weight, bits=bits, group_size=report.group_size).dequantize()
    assert relative_error(outputs(model), outputs(stock)) < 1e-5
    assert len(integers(model)) == len(report.errors)
    assert (model.get_input_embeddings().weight is model.get_output_embeddings().weight) == (tables == 1)
    for wrong in (-1, 100):
        with pytest.raises(IndexError):
            model.get_input_embeddings()(torch.tensor([wrong]))
    with pytest.raises(ValueError, match=r"needs nbutils\.load_quantized"):
        type(original).from_pretrained(target)


@pytest.mark.parametrize(("factor", "tables"), [(1, 1), (2, 2)], ids=["a copy", "different"])
def test_a_tied_head_that_is_stored_too(llama, target, factor, tables, monkeypatch):
    edit_tensors(llama, lambda found: found | {"lm_head.weight": found["model.embed_tokens.weight"] * factor})
    monkeypatch.setattr("signal.signal", lambda *_: None)  # the command takes SIGTERM over
    assert main(["int8", str(llama), str(target), "--embeddings"]) == 0
    model = load(target)
    assert len(integers(model)) == 14 + tables
    assert relative_error(outputs(model), outputs(tf.AutoModelForCausalLM.from_pretrained(llama))) < 0.03


@every_device
def test_generate_and_pipeline_make_no_floats_of_a_layer(device, llama, target, monkeypatch):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(100)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(llama)
    edit_json(llama / "generation_config.json", max_new_tokens=5, repetition_penalty=9.0)
    nbutils.convert_checkpoint(llama, target)
    model, stock = load(target, device=device), tf.AutoModelForCausalLM.from_pretrained(target)
    monkeypatch.delattr(Packed, "floats")
    assert model.generate(IDS.to(device)).tolist() == stock.generate(IDS).tolist()
    parts = {"tokenizer": tf.AutoTokenizer.from_pretrained(target), "device": device, "do_sample": False}
    ours, theirs = (tf.pipeline("text-generation", one, **parts)("w5 w6") for one in (model, stock))
    assert ours == theirs


@every_device
def test_dtypes(device, tmp_path, target):
    saved("llama", tmp_path / "source", torch.bfloat16)
    nbutils.convert_checkpoint(tmp_path / "source", target, embeddings=True)
    exact = outputs(load(target, dtype=torch.float32))
    assert relative_error(exact, outputs(tf.AutoModelForCausalLM.from_pretrained(tmp_path / "source"))) < 0.03
    for model, dtype in [
        (load(target, device=device), torch.bfloat16),
        (load(target, device=device, dtype="float16"), torch.float16),
        (load(target, device=device).float(), torch.float32),
    ]:
        assert {outputs(model).dtype, *(weight.dtype for weight in model.parameters())} == {dtype}
        assert len(integers(model)) == 15 and relative_error(outputs(model), exact) < 0.02


def test_what_people_do_with_a_model(converted, stock, tmp_path):
    expected = outputs(stock)
    with torch.inference_mode():
        model = load(converted)
        assert relative_error(outputs(model), expected) < 1e-5
    with torch.autocast("cpu"):
        assert relative_error(outputs(model), expected) < 0.02
    twin = copy.deepcopy(model)
    twin.load_state_dict(model.state_dict())
    assert len(integers(twin)) == 14 and torch.equal(outputs(twin), outputs(model))
    assert {weight.packed.codes.device.type for weight in integers(twin.to("meta"))} == {"meta"}
    with pytest.raises(RuntimeError, match="cannot be saved; copy the folder"):
        model.save_pretrained(tmp_path / "saved")


def test_a_change_to_the_integers_is_refused(llama, target):
    model = load(nbutils.convert_checkpoint(llama, target, embeddings=True).target)
    weight, other = (model.get_submodule(name).weight for name in (LAYER, LAYER.replace("up", "gate")))
    weight.data = other.data.half()
    assert weight.dtype == torch.float16 and torch.equal(weight * 1, other.half() * 1)
    tuned = peft.get_peft_model(load(target), peft.LoraConfig(target_modules=["q_proj"]))
    for change in (
        lambda: weight.mul_(2),
        lambda: weight[0].zero_(),
        lambda: weight.T.mul_(0),
        lambda: weight.data[:2].view(-1)[3:].fill_(0),
        lambda: weight.split(2)[0].zero_(),
        lambda: weight[0].__setitem__(0, 1),
        lambda: torch._foreach_mul_([weight], 0.0),
        lambda: torch.add(weight[1], 1, out=weight[0]),
        lambda: model.resize_token_embeddings(110, mean_resizing=False),
        lambda: tuned.merge_and_unload(safe_merge=True),
        tuned.merge_and_unload,
    ):
        for mode in (torch.no_grad, torch.inference_mode):
            with mode(), pytest.raises(RuntimeError, match="cannot be changed in place"):
                change()
    with pytest.raises(ValueError, match="read-only"):
        weight[0].numpy()[0] = 0
    assert weight[0].clone().zero_().tolist() == [0] * 64 != weight[0].tolist()
    torch.Tensor.data.__set__(weight, torch.zeros_like(weight))  # what assigning would have done
    assert weight.any()


def test_a_weight_that_is_asked_for_a_gradient_gets_one_and_can_be_made_trainable(llama, target, tmp_path):
    model = load(nbutils.convert_checkpoint(llama, target, embeddings=True).target)
    tuned = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    )
    head, gradients = tuned.lm_head.modules_to_save["default"], []

    def step():
        tuned(IDS, labels=IDS).loss.backward()
        gradients.append(head.weight.grad)
        torch.optim.AdamW([head.weight]).step()

    with pytest.raises(RuntimeError, match=r"cannot be changed in place.*layer\.weight\.dequantize\(\)"):
        step()
    head.weight = torch.nn.Parameter(head.weight.dequantize())
    step()
    assert gradients[0].any() and relative_error(*gradients) < 1e-5
    tuned.save_pretrained(tmp_path / "adapter")


def test_sharing_and_saving_the_weights(converted, tmp_path):
    model, twin, file = load(converted), load(converted), io.BytesIO()
    expected, state = outputs(model), model.state_dict()
    assert all(weight.is_shared() for weight in model.share_memory().parameters())
    assert torch.equal(outputs(model), expected)

    torch.save(state, file)
    assert file.tell() < 1.3 * model.get_memory_footprint()
    file.seek(0)
    twin.get_submodule(LAYER).weight.codes.zero_()
    twin.load_state_dict(torch.load(file))
    assert len(integers(twin)) == 14 and torch.equal(outputs(twin), expected)

    with pytest.raises(RuntimeError, match=r"safetensors cannot store.*x\.dequantize\(\)\.clone\(\)"):
        save_file(state, tmp_path / "state")
    save_file({name: x.dequantize().clone() for name, x in state.items()}, tmp_path / "state")


def test_gpt2(tmp_path, target, monkeypatch):
    original = saved("gpt2", tmp_path / "source")
    report = nbutils.convert_checkpoint(tmp_path / "source", target)
    model, weights = load(target), [w for w in original.transformer.h.parameters() if w.ndim == 2]
    for weight in weights:
        weight.data = nbutils.quantize(weight.T).dequantize().T
    assert len(integers(model)) == len(report.errors) == len(weights) == 8
    with pytest.raises(ValueError, match=r"needs nbutils\.load_quantized"):
        type(original).from_pretrained(target)
    with pytest.warns(UserWarning, match="loaded as floats"):  # as is the copy that earlier releases made
        assert not integers(load(tmp_path / "source"))
    monkeypatch.delattr(Packed, "floats")
    assert relative_error(outputs(model), outputs(original)) < 1e-5


@every_device
def test_lora_gets_the_same_gradients(device, converted, stock):
    def gradients(model):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        )
        tuned(IDS.to(device), labels=IDS.to(device)).loss.backward()
        return torch.cat([weight.grad.flatten() for weight in tuned.parameters() if weight.requires_grad])

    floats = tf.LlamaForCausalLM(load(converted).config)  # peft treats a quantized config in its own way
    floats.load_state_dict(stock.state_dict(), strict=False)
    assert relative_error(gradients(load(converted, device=device)), gradients(floats.to(device))) < 1e-4


def test_layers_that_the_original_never_loaded_are_only_named(llama, target):
    edit_json(llama / "config.json", num_hidden_layers=1)
    nbutils.convert_checkpoint(llama, target)
    with pytest.warns(UserWarning, match=r"does not use model\.layers\.1"):
        assert (
            relative_error(outputs(load(target)), outputs(tf.AutoModelForCausalLM.from_pretrained(llama)))
            < 0.02
        )


def test_from_the_hub(converted, stock, tmp_path, monkeypatch):
    with serving(converted, tmp_path, monkeypatch):
        assert relative_error(outputs(load("some/int8")), outputs(stock)) < 1e-5


def test_mistakes(llama, converted):
    for arguments, options, cause in [
        ([llama], {}, "not quantized; convert it first"),
        ([converted / "nowhere"], {}, "not a folder"),
        ([converted, "AutoModel"], {}, "must be a class"),
        ([converted, tf.LlamaConfig], {}, "must be a class"),
        ([converted], {"dtype": torch.int8}, "dtype must be"),
        ([converted], {"device": "tpu"}, "no device 'tpu'"),
    ]:
        with pytest.raises((ValueError, TypeError, OSError), match=cause) as caught:
            nbutils.load_quantized(*arguments, **options)
        assert caught.value._render_traceback_() == [str(caught.value)]


def test_a_folder_that_we_did_not_write_is_refused(converted, tmp_path_factory):
    def refused(cause, change=dict, **config):
        folder = shutil.copytree(converted, tmp_path_factory.mktemp("edited") / "int8")
        edit_tensors(folder, change)
        edit_json(folder / "config.json", **config)
        with pytest.raises(ValueError, match=cause):
            load(folder)

    def without(start):
        return lambda found: {name: tensor for name, tensor in found.items() if not name.startswith(start)}

    def weights(**changes):
        said = json.loads((converted / "config.json").read_text())["quantization_config"]
        said["config_groups"]["group_0"]["weights"] |= changes
        return said

    for part in ("packed", "scale", "shape"):
        refused(f"damaged: .* {LAYER}", without(f"{LAYER}.weight_{part}"))
    refused(f"has no {LAYER}.weight", without(LAYER))
    refused("damaged", quantization_config=weights(num_bits=4))
    refused("damaged", quantization_config=None)
    refused(r"is \[64, 96\] in .* needs \[64, 128\]", intermediate_size=128)
    refused(r"has model.layers.1.* which the LlamaForCausalLM of its config.json lacks", num_hidden_layers=1)
    refused(f"has {LAYER}.bias", lambda found: found | {f"{LAYER}.bias": torch.ones(96)})
    for value in (torch.nan, torch.inf):
        refused(
            "scale holds NaN",
            lambda found, value=value: found[f"{LAYER}.weight_scale"][-1].fill_(value) is None,
        )
    refused("another tool", quantization_config=weights(symmetric=False))
    refused("another tool", quantization_config={"quant_method": "gptq", "bits": 4})
    refused("another tool", lambda found: found | {f"{LAYER}.weight_zero_point": torch.zeros(96, 1)})
