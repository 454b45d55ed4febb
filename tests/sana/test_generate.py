import itertools
import json
import shutil

import nbutils
import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline, SanaTransformer2DModel
from nbutils.openvino.models import load_model

from notebooks.mini_sana import shapes
from tests.helpers import MINI, on_cpu_in_float32

pytestmark = pytest.mark.slow
PROMPT = "a green triangle"


def read_picture(picture):
    """The nearest colour, and the shape whose outline fits best. No model is involved."""
    pixels = np.asarray(picture, dtype=float)
    ink = np.linalg.norm(pixels - shapes.BACKGROUND, axis=-1) > 100
    colour = min(shapes.COLOURS, key=lambda c: np.linalg.norm(np.median(pixels[ink], 0) - shapes.COLOURS[c]))
    rows, columns = np.nonzero(ink)
    x, y = ((found.min() + found.max() + 1) / 2 for found in (columns, rows))

    def overlap(shape):
        places = itertools.product((y - 4, y - 2, y), range(16, 25))  # a blunt tip lowers the box's centre
        ideals = (np.asarray(shapes.draw("black", shape, x, *place))[..., 0] < 128 for place in places)
        return max((ideal & ink).sum() / (ideal | ink).sum() for ideal in ideals)

    shape = max(shapes.SHAPES, key=overlap)
    return (colour, shape) if overlap(shape) > 0.7 else None


def torch_picture(folder, size=64, **options):
    pipeline = DiffusionPipeline.from_pretrained(folder, torch_dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    return pipeline(
        PROMPT, height=size, width=size, generator=generator, use_resolution_binning=False, **options
    ).images[0]


def weight_types(folder, part):
    nodes = load_model(folder / part / "openvino_model.xml").get_ops()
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


def test_a_prompt_is_encoded_once_and_the_encoder_is_unloaded(mini):
    with nbutils.record_inputs(mini.pipeline) as recorded:
        first = mini.generate(PROMPT, steps=2)
        second = on_cpu_in_float32(mini).generate(PROMPT, steps=2, seed=1)
    assert first != second
    assert len(recorded["text_encoder"]) == 2  # the prompt and the negative prompt
    assert mini.pipeline.text_encoder.request is None


@pytest.mark.parametrize(
    "mistake",
    [{"width": 0}, {"height": 64.0}, {"steps": 0}, {"guidance": float("nan")}, {"negative_prompt": "red"}],
)
def test_mistakes_are_named(sprint_folder, mistake):
    with pytest.raises(ValueError, match=next(iter(mistake)).replace("_", " ")):
        nbutils.Sana(sprint_folder).generate(PROMPT, **mistake)
