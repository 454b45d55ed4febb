"""The reference is the stock pipeline, with the floats that our integers stand for."""

import json
import shutil

import diffusers as df
import nbutils
import pytest
import torch
import transformers as tf
from nbutils.checkpoint.weight import QuantizedWeight

from tests.checkpoint.models import T5, TEXT, contents, edit_json, edit_tensors, relative_error
from tests.helpers import MINI, python
from tests.mock_hub import serving

pytestmark = pytest.mark.slow
CALL = {
    "prompt": "a red circle",
    "num_inference_steps": 2,
    "output_type": "latent",
    "height": 16,
    "width": 16,
}
WEIGHTS = "diffusion_pytorch_model"


def tiny(kind):
    torch.manual_seed(0)
    tokenizer = tf.AutoTokenizer.from_pretrained(MINI / "sana" / "tokenizer", model_max_length=16)
    t5 = tf.T5EncoderModel(tf.T5Config(**T5 | {"vocab_size": len(tokenizer)}))
    clip = tf.CLIPTextModel(tf.CLIPTextConfig(**TEXT | {"vocab_size": len(tokenizer)}))
    vae = df.AutoencoderKL(block_out_channels=[8], norm_num_groups=2, shift_factor=0.0)
    heads = {"num_layers": 1, "attention_head_dim": 32, "num_attention_heads": 2}
    if kind == "flux":
        sizes = {"in_channels": 16, "joint_attention_dim": 64, "pooled_projection_dim": 64}
        denoiser = df.FluxTransformer2DModel(
            **heads, **sizes, num_single_layers=1, axes_dims_rope=(8, 12, 12)
        )
        scheduler = df.FlowMatchEulerDiscreteScheduler()
        return df.FluxPipeline(scheduler, vae, clip, tokenizer, t5, tokenizer, denoiser)
    if kind == "pixart":
        sizes = {"sample_size": 16, "caption_channels": 64, "cross_attention_dim": 64}
        denoiser = df.PixArtTransformer2DModel(**heads, **sizes)
        return df.PixArtSigmaPipeline(tokenizer, t5, vae, denoiser, df.DDIMScheduler())
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    unet = df.UNet2DConditionModel(
        16, **blocks, block_out_channels=[32], layers_per_block=1, cross_attention_dim=64
    )
    scheduler = df.DDIMScheduler(steps_offset=1, clip_sample=False)
    return df.StableDiffusionPipeline(vae, clip, tokenizer, unet, scheduler, None, None, None, False)


def draw(pipeline, **options):
    return pipeline(**CALL | options, generator=torch.Generator().manual_seed(0)).images


@pytest.mark.parametrize(("kind", "bits"), [("flux", 8), ("pixart", 4), ("unet", 8)])
def test_other_pipelines(kind, bits, tmp_path, target):
    tiny(kind).save_pretrained(source := tmp_path / "source", max_shard_size="300KB")
    options = {"use_resolution_binning": False} if kind == "pixart" else {}
    inputs = CALL if kind == "flux" else None  # whose pictures would be large
    report = nbutils.convert_checkpoint(source, target, bits=bits, inputs=inputs, calibration=False)
    assert report.quality.ok and len(report.quality.errors) == 2 and not report.quality.layers_not_run

    pipeline, stock = (
        nbutils.load_quantized(target, device="cpu"),
        df.DiffusionPipeline.from_pretrained(source),
    )
    exact, count = draw(stock, **options), 0
    for part in {name.partition("/")[0] for name in report.errors}:
        for name, weight in getattr(pipeline, part).named_parameters():
            original = getattr(stock, part).get_parameter(name)
            assert relative_error(weight, original) < 0.2 or not original.any()
            original.data, count = weight * 1, count + isinstance(weight, QuantizedWeight)
    assert type(pipeline) is type(stock) and count == len(report.errors)
    found = draw(pipeline, **options)
    assert relative_error(found, draw(stock, **options)) < 1e-4 < relative_error(found, exact) < 0.15
    with pytest.raises(ValueError, match=r"Unknown quantization type|needs nbutils\.load_quantized"):
        df.DiffusionPipeline.from_pretrained(target)


@pytest.fixture
def sana(tmp_path):
    return shutil.copytree(MINI / "sprint", tmp_path / "sana")


def test_sana_at_4_bits_is_calibrated_checked_and_draws(sana, target, monkeypatch):
    monkeypatch.setattr("nbutils.checkpoint.samples._WINDOW", 48)
    report = nbutils.convert_checkpoint(sana, target, bits=4)
    assert {name.partition("/")[0] for name in report.calibrated} == {"text_encoder", "transformer"}
    assert report.quality.ok and report.quality == nbutils.check_quantized(sana, target)
    assert contents(target).keys() == contents(sana).keys() and contents(target / "vae") == contents(
        sana / "vae"
    )
    options = {"height": 64, "width": 64, "use_resolution_binning": False, "output_type": "pil"}
    pipelines = nbutils.load_quantized(target, device="cpu"), df.DiffusionPipeline.from_pretrained(sana)
    assert nbutils.psnr(*(draw(pipeline, **options)[0] for pipeline in pipelines)) > 25

    file, name = (
        target / "transformer" / f"{WEIGHTS}.safetensors",
        "transformer_blocks.0.ff.conv_point.weight",
    )
    file.rename(file.with_name("model.safetensors"))
    edit_tensors(file.parent, lambda found: found.update({f"{name}_scale": found[f"{name}_scale"] * -3}))
    file.with_name("model.safetensors").rename(file)
    assert nbutils.check_quantized(sana, target, "a blue square").status == "bad"


def test_from_the_hub_with_variants_and_without_torch(sana, tmp_path, target, monkeypatch):
    for part in ("transformer", "vae"):
        (sana / part / f"{WEIGHTS}.safetensors").rename(sana / part / f"{WEIGHTS}.bf16.safetensors")
        (sana / part / f"{WEIGHTS}.fp16.safetensors").write_text("another copy")
    (sana / "all-in-one.safetensors").write_text("another copy")
    with serving(sana, tmp_path, monkeypatch):
        report = nbutils.convert_checkpoint("some/sana", target, check=False)
    assert len(report.left_out) == 3 and b"another copy" not in contents(target).values()
    assert isinstance(nbutils.load_quantized(target), df.SanaSprintPipeline)
    code = "import sys, nbutils; nbutils.convert_checkpoint(*sys.argv[1:], check=False); print(*sys.modules)"
    result = python("-c", code, sana, tmp_path / "again")
    assert {"numba", "torch"} & {*result.stdout.split()} == {"numba"}


def test_one_model_and_mistakes(sana, tmp_path, target):
    report = nbutils.convert_checkpoint(sana / "transformer", one := tmp_path / "one")
    assert report.quality.status == "not checked"
    model = nbutils.load_quantized(one, dtype=torch.bfloat16)
    assert type(model) is df.SanaTransformer2DModel and model.dtype == torch.bfloat16
    nbutils.convert_checkpoint(sana, target, check=False)
    for call, cause in [
        (lambda: df.SanaTransformer2DModel.from_pretrained(one), "Unknown quantization type"),
        (lambda: model.save_pretrained(tmp_path / "saved"), "cannot be saved"),
        (lambda: nbutils.load_quantized(sana), "`nbutils int8` converts it"),
        (lambda: nbutils.load_quantized(target, tf.AutoModel), "leave model_class out"),
        (lambda: nbutils.convert_checkpoint(target, tmp_path / "again"), "already quantized"),
        (lambda: nbutils.check_float16(target), "already quantized"),
        (lambda: nbutils.find_sana(target), "already quantized"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=cause):
            call()
    for layers, cause in ((2, "config.json lacks"), (4, "has no transformer_blocks.3")):
        edit_json(one / "config.json", num_layers=layers)
        with pytest.raises(ValueError, match=cause):
            nbutils.load_quantized(one)


def test_a_pipelines_own_code_is_never_run(sana, target):
    nbutils.convert_checkpoint(sana, target, check=False)
    (target / "scheduler" / "mine.py").write_text(f"open({str(target / 'ran')!r}, 'w')")
    index = json.loads((target / "model_index.json").read_text())
    for change in ({"scheduler": ["mine", "Mine"]}, {"_class_name": ["mine", "Mine"]}):
        edit_json(target / "model_index.json", **index | change)
        with pytest.raises(ValueError, match="code"):
            nbutils.load_quantized(target)
    assert not (target / "ran").exists()
