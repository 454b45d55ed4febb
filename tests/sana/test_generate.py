import json
import shutil
from types import SimpleNamespace

import nbutils
import numpy as np
import openvino as ov
import psutil
import pytest
import torch
from diffusers import DiffusionPipeline, SanaTransformer2DModel
from diffusers.models.embeddings import get_timestep_embedding
from nbutils.openvino.models import read_model
from nbutils.sana import resources
from nbutils.sana.tiles import decode_in_tiles

from notebooks.mini_sana import shapes
from tests.helpers import MINI, on_cpu_in_float32
from tests.sana.pictures import read_picture

pytestmark = pytest.mark.slow
PROMPT = "a green triangle"


def torch_picture(folder, size=64, **options):
    pipeline = DiffusionPipeline.from_pretrained(folder, torch_dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    return pipeline(
        PROMPT, height=size, width=size, generator=generator, use_resolution_binning=False, **options
    ).images[0]


def weight_types(folder, part):
    nodes = read_model(folder / part / "openvino_model.xml").get_ops()
    weights = [node for node in nodes if node.get_type_name() == "Constant" and np.prod(node.shape) >= 4096]
    return {node.get_element_type().to_string() for node in weights}


@pytest.mark.parametrize("folder", ["mini_folder", "sprint_folder"])
def test_the_mini_follows_all_its_prompts(folder, request):
    sana = on_cpu_in_float32(nbutils.Sana(request.getfixturevalue(folder)))
    drawn = [read_picture(sana.generate(f"a {c} {s}", seed=i)) for i, (c, s) in enumerate(shapes.SUBJECTS)]
    assert drawn == shapes.SUBJECTS


def test_the_mini_is_small():
    assert sum(file.stat().st_size for file in MINI.rglob("*") if file.is_file()) < 5e6


@pytest.mark.parametrize(("folder", "source"), [("mini_folder", "sana"), ("sprint_folder", "sprint")])
def test_the_conversion_draws_what_torch_draws(folder, source, request):
    sana = on_cpu_in_float32(nbutils.Sana(request.getfixturevalue(folder)))
    assert nbutils.psnr(sana.generate(PROMPT), torch_picture(MINI / source)) > 50
    assert (
        nbutils.psnr(sana.generate(PROMPT, guidance=1), torch_picture(MINI / source, guidance_scale=1)) > 50
    )


def test_position_embeddings_as_in_the_2k_and_4k_models_survive_at_any_size(tmp_path):
    folder = shutil.copytree(MINI / "sana", tmp_path / "with positions")
    config = json.loads((folder / "transformer/config.json").read_text())
    variant = SanaTransformer2DModel.from_config(config | {"interpolation_scale": 2, "qk_norm": None})
    trained = SanaTransformer2DModel.from_pretrained(MINI / "sana/transformer").state_dict()
    variant.load_state_dict(trained, strict=False)
    variant.half().save_pretrained(folder / "transformer")
    sana = on_cpu_in_float32(nbutils.Sana(nbutils.convert_sana(folder)))
    for size in (64, 96):
        picture = sana.generate(PROMPT, width=size, height=size, steps=2)
        assert nbutils.psnr(picture, torch_picture(folder, size, num_inference_steps=2)) > 40


@pytest.mark.parametrize(
    ("compression", "text_encoder", "transformer"),
    [("none", {"f16"}, {"f16"}), ("int8", {"u8"}, {"u8"}), ("int4", {"u8"}, {"i4", "u8"})],
)
def test_compression(compression, text_encoder, transformer):
    folder = nbutils.convert_sana("mini-sprint", compression)
    assert weight_types(folder, "text_encoder") == text_encoder
    assert weight_types(folder, "transformer") == transformer
    assert weight_types(folder, "vae_decoder") == {"f16"}
    assert read_picture(nbutils.Sana(folder).generate("a blue square")) == ("blue", "square")


def test_a_prompt_is_encoded_once(mini):
    with nbutils.record_inputs(mini.pipeline) as recorded:
        first = mini.generate(PROMPT, steps=2)
        second = on_cpu_in_float32(mini).generate(PROMPT, steps=2, seed=1)
    assert first != second
    assert len(recorded["text_encoder"]) == 2  # the prompt and the negative prompt


@pytest.mark.parametrize(("free", "kept"), [(1e11, True), (0, False)])
def test_a_new_prompt_reloads_the_parts_only_when_memory_is_short(mini, monkeypatch, free, kept):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1e11, available=free))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda process: SimpleNamespace(rss=0))
    mini.generate(PROMPT, steps=1)
    loaded = {name: part.request for name, part in mini.pipeline.components.items()}
    assert read_picture(mini.generate("a blue square")) == ("blue", "square")
    assert (loaded.pop("text_encoder") is not None) == kept
    assert [mini.pipeline.components[name].request is old for name, old in loaded.items()] == [kept] * 2


def test_the_mini_has_the_real_models_convolutions_and_timesteps(mini):
    nodes = mini.pipeline.vae_decoder.model.get_ops()
    kernels = [list(n.get_input_shape(1))[1:] for n in nodes if n.get_type_name() == "GroupConvolution"]
    assert [1, 1, 5, 5] in kernels
    assert mini.pipeline.transformer.config.timestep_scale == 1


@pytest.mark.parametrize("compression", ["none", "int8", "int4"])
def test_no_conversion_rounds_the_timestep_frequencies(compression):
    model = read_model(nbutils.convert_sana("mini-sprint", compression) / "transformer/openvino_model.xml")
    sines = [node for node in model.get_ordered_ops() if node.get_type_name() == "Sin"]
    inputs = [model.input(name).get_node() for name in ("timestep", "guidance")]
    compiled = nbutils.compile_model(ov.Model(sines, inputs), "CPU", {"CPU": nbutils.FLOAT32})
    expected = get_timestep_embedding(torch.tensor([999.0]), 256, downscale_freq_shift=0)[:, :128]
    assert len(sines) == 2
    for got in compiled([np.float32([999])] * 2).values():
        np.testing.assert_allclose(got, expected, atol=1e-3)


def test_a_picture_past_a_gpus_buffer_limit_is_decoded_in_tiles(mini, monkeypatch):
    size = {"width": 160, "height": 96, "steps": 4}
    whole = on_cpu_in_float32(mini).generate(PROMPT, **size)
    monkeypatch.setattr(resources, "_USUAL_BUFFER_LIMIT", 2 * 16 * 100**2)
    with nbutils.record_inputs(mini.pipeline) as recorded:
        tiled = mini.generate(PROMPT, **size)
    assert [sample["latent_sample"].shape[2:] for sample in recorded["vae_decoder"]] == [(8, 8)] * 6
    # The mini only knows shapes in the middle of a picture, so any tiling shows.
    pipeline = DiffusionPipeline.from_pretrained(MINI / "sana", torch_dtype=torch.float32)
    pipeline.vae.enable_tiling(64, 64, 56, 56)
    options = {"generator": torch.Generator().manual_seed(0), "use_resolution_binning": False}
    (theirs,) = pipeline(PROMPT, width=160, height=96, num_inference_steps=4, **options).images
    assert nbutils.psnr(tiled, whole) > max(20, nbutils.psnr(theirs, whole))


@pytest.mark.parametrize(
    ("limit", "side", "tile"), [(2**32, 2048, 2048), (2**32, 4096, 1024), (1e9, 2048, 1024), (2e8, 1024, 512)]
)
def test_the_real_decoders_tiles(monkeypatch, limit, side, tile):
    monkeypatch.setattr(resources, "_buffer_limit", lambda: limit)
    vae = {"decoder_block_out_channels": [128, 256, 512, 512, 1024, 1024]}
    assert resources.tile_size(vae, side, side) == (tile, tile)


@pytest.mark.parametrize(("height", "width"), [(9, 8), (8, 23), (30, 17)])
def test_tiles_cover_every_pixel_in_its_place(height, width):
    enlarge, latents = torch.nn.Upsample(scale_factor=4), torch.rand(1, 3, height, width)
    torch.testing.assert_close(decode_in_tiles(enlarge, latents, (32, 32), 4), enlarge(latents))


@pytest.mark.parametrize(
    "mistake",
    [{"width": 0}, {"height": 64.0}, {"steps": 0}, {"guidance": float("nan")}, {"negative_prompt": "red"}],
)
def test_mistakes_are_named(sprint_folder, mistake):
    with pytest.raises(ValueError, match=next(iter(mistake)).replace("_", " ")):
        nbutils.Sana(sprint_folder).generate(PROMPT, **mistake)
