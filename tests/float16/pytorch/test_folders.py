import json
import re

import diffusers
import nbutils
import numpy as np
import pytest
import torch
import transformers
from nbutils import check_float16, gpu_arithmetic, repair_float16
from nbutils.__main__ import main
from sklearn.datasets import load_sample_image

from tests.float16.pytorch.models import changed, error
from tests.helpers import MINI, from_hub

pytestmark = pytest.mark.slow


def command(capsys, *arguments):
    capsys.readouterr()
    try:
        status = main(["check", *map(str, arguments)])
    except SystemExit as stop:
        return stop.code, capsys.readouterr().err.splitlines()[-1]
    return status, capsys.readouterr().out


def picture(side):
    pixels = torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1)[None] / 127.5 - 1
    return torch.nn.functional.interpolate(pixels, (side, side), mode="area")


def decode(vae, latents):
    with torch.no_grad(), gpu_arithmetic():
        return vae.decode(latents.to(vae.dtype)).sample


def round_trip(vae, pixels):
    with torch.no_grad(), gpu_arithmetic():
        return decode(vae, vae.encode(pixels.to(vae.dtype)).latent_dist.mode())


def decibels(ours, theirs):
    return (10 * (4 / (ours.double() - theirs).square().mean()).log10()).item()


@pytest.fixture
def small_vae():
    """Each half has an induced spike."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    vae = diffusers.AutoencoderKL(block_out_channels=[8] * 3, norm_num_groups=2, **blocks)
    for half in (vae.encoder, vae.decoder):
        half.mid_block.resnets[0].conv1.weight.data *= 3e5
    return vae.eval()


@pytest.fixture
def llama(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINI / "sana" / "tokenizer")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), tie_word_embeddings=True, max_position_embeddings=256, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    model.model.layers[1].mlp.up_proj.weight.data *= 2**23
    model.model.layers[1].mlp.down_proj.weight.data /= 2**23
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


def test_a_vae_from_the_command_line(small_vae, tmp_path, capsys):
    small_vae.save_pretrained(tmp_path / "vae")
    status, said = command(capsys, tmp_path / "vae", "--repair", tmp_path / "out")
    assert status == 1
    assert said.startswith("Checked as a PyTorch model")
    assert all(f"{part}: WRONG" in said for part in ("encode", "decode"))
    stock = diffusers.AutoencoderKL.from_pretrained(tmp_path / "out", torch_dtype=torch.float16)
    assert (stock.dtype, stock.config.force_upcast) == (torch.float16, False)
    assert error(round_trip(stock, picture(32)), round_trip(small_vae, picture(32))) < 0.01
    status, said = command(capsys, tmp_path / "out", "--json", "--device", "cpu")
    assert (status, json.loads(said)["verdict"]["runtime"]) == (0, "pytorch")


def test_force_upcast_stays_on_unless_both_halves_are_repaired(small_vae, tmp_path, capsys):
    latents = torch.randn(1, 4, 4, 4)
    half = repair_float16(small_vae, lambda vae: decode(vae, latents), save_to=tmp_path / "half")
    assert "force_upcast stays on" in capsys.readouterr().out
    stock = diffusers.AutoencoderKL.from_pretrained(half)
    assert stock.config.force_upcast
    assert all(name.startswith("decoder.") for name in changed(stock, small_vae))
    both = repair_float16(small_vae, lambda vae: round_trip(vae, picture(16)), save_to=tmp_path / "both")
    assert not diffusers.AutoencoderKL.load_config(both)["force_upcast"]
    assert small_vae.config.force_upcast


def test_force_upcast_stays_on_without_a_margin(small_vae, tmp_path, capsys):
    small_vae.decoder.conv_out.bias.data += 4e4  # an output keeps its scale
    repair_float16(small_vae, lambda vae: round_trip(vae, picture(16)), save_to=tmp_path / "out")
    assert "check your largest inputs" in capsys.readouterr().out
    assert diffusers.AutoencoderKL.load_config(tmp_path / "out")["force_upcast"]


@pytest.mark.parametrize(("size", "stays"), [(32, False), (1024, False), (2**20, True)])
def test_force_upcast_needs_evidence_for_the_size_in_the_config(small_vae, size, stays, tmp_path, capsys):
    small_vae.register_to_config(sample_size=size)
    repair_float16(small_vae, lambda vae: round_trip(vae, picture(16)), save_to=tmp_path / "out")
    assert diffusers.AutoencoderKL.load_config(tmp_path / "out")["force_upcast"] == stays
    assert re.search(
        rf"at {size} px is .*{'measured' if size == 32 else 'extrapolated'}", capsys.readouterr().out
    )


def test_a_language_model_from_the_command_line(llama, tmp_path, capsys):
    status, said = command(capsys, llama, "--repair", tmp_path / "out")
    assert (status, "mlp.up_proj" in said) == (1, True)
    prompt = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("a red circle", return_tensors="pt")
    load = transformers.AutoModelForCausalLM.from_pretrained
    truth, stock = load(llama)(**prompt).logits, load(tmp_path / "out", dtype=torch.float16)
    assert error(stock(**prompt).logits, truth) < 0.005
    assert error(load(llama, dtype=torch.float16)(**prompt).logits, truth) > 0.05
    assert stock.lm_head.weight is stock.model.embed_tokens.weight

    np.savez(tmp_path / "ids.npz", input_ids=prompt.input_ids)
    assert command(capsys, llama, "--inputs", tmp_path / "ids.npz")[0] == 1
    assert command(capsys, tmp_path / "out", "--inputs", tmp_path / "ids.npz")[0] == 0


def test_a_refusal_writes_nothing(llama, tmp_path, capsys):
    status, said = command(capsys, llama, "--tolerance", 0, "--repair", tmp_path / "out")
    assert (status, "Wrote nothing" in said) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["llama"]


def edit(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


@pytest.mark.parametrize(
    ("damage", "flags", "cause"),
    [
        (lambda f: (f / "model.safetensors").write_bytes(b"x" * 99), [], "truncated or damaged"),
        (lambda f: edit(f, architectures=["Mine"]), [], "has no model Mine"),
        (lambda f: edit(f, num_hidden_layers=3), [], "lacks weights"),
        (lambda f: edit(f, quantization_config={"bits": 4}), [], "already quantized"),
        (lambda f: [file.unlink() for file in f.glob("tokenizer*")], [], "no inputs can be generated"),
        (
            lambda f: (f / "model_index.json").write_text("{}"),
            ["--runtime", "pytorch"],
            "a diffusers pipeline",
        ),
        (lambda _: None, ["--repair", "llama"], "exists"),
        (lambda _: None, ["--repair", "out.xml"], "written as a folder"),
        (lambda _: None, ["--device", "cuda:7"], "cuda"),
    ],
)
def test_a_mistake_gets_one_line(llama, damage, flags, cause, capsys, monkeypatch):
    monkeypatch.chdir(llama.parent)
    damage(llama)
    status, said = command(capsys, llama, *flags)
    assert (status, cause in said) == (2, True), said


def test_the_decoder_of_sdxls_vae():
    """Notebook 08 repairs and saves both halves."""
    vae = diffusers.AutoencoderKL.from_pretrained(from_hub(nbutils.fetch_model, "stabilityai/sdxl-vae"))
    with torch.no_grad():
        seen, unseen = (vae.encode(x).latent_dist.mode() for x in (-picture(64), picture(96)))
    repaired, truth = repair_float16(vae, lambda model: decode(model, seen)), decode(vae, unseen)
    powers = changed(repaired, vae)
    assert len(powers) <= 12
    # At 1024 px, the stream that this layer writes to reaches 1,250,000.
    assert 1.25e6 * 2.0 ** powers["decoder.up_blocks.3.resnets.2.conv2.weight"] < 65504 / 2
    assert decibels(decode(repaired, unseen), truth) > 100
    ours = decibels(decode(repaired.half(), unseen), truth)
    assert decode(nbutils.half_except(vae, []), unseen).isnan().any()
    assert ours > max(55, 10 + decibels(decode(vae.bfloat16(), unseen), truth))


def test_flan_t5_with_every_layer_in_float16(tmp_path):
    source = from_hub(nbutils.fetch_model, "google/flan-t5-small")
    report = check_float16(source)
    assert "from_pretrained keeps wo in float32" in str(report)
    assert (report.causes[0].kind, report.causes[0].module) == ("overflow", "encoder.block.2.layer.1")
    folder = repair_float16(source, save_to=tmp_path / "t5")
    ids = transformers.AutoTokenizer.from_pretrained(folder)("Which river flows through Paris?").input_ids
    inputs = {"input_ids": torch.tensor([ids]), "decoder_input_ids": torch.tensor([[0, *ids]])}
    load = transformers.AutoModelForSeq2SeqLM.from_pretrained
    truth = load(source)(**inputs).logits
    assert error(load(folder)(**inputs).logits, truth) < 1e-4
    assert error(load(folder, dtype=torch.float16)(**inputs).logits, truth) < 0.003
    assert error(load(folder).half()(**inputs).logits, truth) < 0.003
