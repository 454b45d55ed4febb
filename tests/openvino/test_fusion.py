from collections import Counter

import nbutils
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
import torch
from diffusers.models.autoencoders.vae import Decoder
from nbutils.openvino.graph import plain_constant

from tests.helpers import run_in_float32

RNG = np.random.default_rng(0)
SHAPE = (2, 6, 4, 6)


def kinds(model):
    return Counter(node.get_type_name() for node in model.get_ops())


def noise(*shape):
    return RNG.standard_normal(shape, np.float32) + 1


def decomposed(
    shape=SHAPE, split=(0, 3, -1), axes=(2,), back=lambda x: x, scale=(6, 1, 1), bias=(1, 6, 1, 1),
    inner=False, tap=None, mode="inside_sqrt", variance=True,
):  # fmt: skip
    x = ops.parameter(shape, np.float32, name="x")
    steps = [ops.reshape(x, split(x) if callable(split) else np.array(split), True)]
    steps.append(ops.mvn(steps[-1], np.array(axes), variance, 1e-2, mode))
    if inner:
        steps.append(ops.add(ops.multiply(steps[-1], noise(3, 1)), noise(1, 3, 1)))
    steps.append(ops.reshape(steps[-1], ops.shape_of(back(x)) if callable(back) else np.array(back), True))
    if scale is not None:
        steps.append(ops.multiply(scale(x) if callable(scale) else noise(*scale), steps[-1]))
    if bias is not None:
        steps.append(ops.add(steps[-1], bias(x) if callable(bias) else noise(*bias)))
    steps[-1].friendly_name = "last"
    steps[-1].output(0).set_names({"y", "alias"})
    return ov.Model([steps[-1], *([tap(steps)] if tap else [])], [x])


def batch_of(x):
    return ops.concat([ops.gather(ops.shape_of(x), [0], 0), ops.constant(np.array([3, -1]))], 0)


DYNAMIC = (-1, 6, -1, -1)
FORMS = {
    "plain": {},
    "static": {"split": (2, 3, 48), "back": SHAPE, "axes": (-1,)},
    "five dimensions": {"split": (2, 3, 2, 4, 6), "axes": (2, 3, 4)},
    "a spare axis": {"split": (0, 3, 1, -1), "axes": (3,)},
    "dynamic": {"shape": DYNAMIC},
    "dynamic channels": {"shape": (-1,) * 4},
    "batch from its shape": {"shape": DYNAMIC, "split": batch_of},
    "batch left over": {"shape": (-1, 6, 4, 6), "split": (-1, 3, 48), "back": (-1, 6, 4, 6)},
    "scaled by group too": {"inner": True},
    "no bias": {"bias": None},
    "a residual": {"bias": lambda x: x},
    "no affine": {"scale": None, "bias": None},
    "one group": {"split": (0, 1, -1)},
    "the result used twice": {"tap": lambda steps: ops.relu(steps[-1])},
}
LOOK_ALIKES = {
    "the groups' axis": {"axes": (1,)},
    "groups included": {"axes": (1, 2)},
    "some axes only": {"split": (2, 3, 2, 24), "axes": (3,)},
    "LayerNorm": {"split": (2, 24, 6), "scale": (6,), "bias": (6,)},
    "eps outside": {"mode": "outside_sqrt"},
    "mean only": {"variance": False},
    "scale by column": {"scale": (6,)},
    "scale by place": {"scale": (6, 4, 6)},
    "scale by sample": {"scale": (2, 6, 1, 1)},
    "one scale": {"scale": (1,)},
    "scale from the input": {"scale": lambda x: x},
    "bias by column": {"bias": (6,)},
    "samples mixed": {"split": (1, 3, -1)},
    "samples mixed unless there is one": {"shape": DYNAMIC, "split": (1, 3, -1)},
    "groups cut a channel": {"split": (0, 4, -1)},
    "another shape after": {"back": (2, 6, 6, 4)},
    "a fixed shape after": {"shape": DYNAMIC, "back": SHAPE},
    "the shape of a relative": {"shape": DYNAMIC, "back": lambda x: ops.transpose(x, [0, 1, 3, 2])},
    "its shape is an output": {"shape": DYNAMIC, "tap": lambda steps: ops.shape_of(steps[1])},
} | {f"step {i} is used twice": {"tap": lambda steps, i=i: ops.relu(steps[i])} for i in range(4)}


def assert_same_function(model, original, shape):
    x = noise(*shape)
    np.testing.assert_allclose(run_in_float32(model, x), run_in_float32(original, x), atol=2e-5)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_fuses(form):
    original = decomposed(**form)
    model = original.clone()
    assert (nbutils.fuse_group_norm(model), nbutils.fuse_group_norm(model)) == (1, 0)
    assert kinds(model)["GroupNormalization"] == 1 and not {"MVN", "Reshape", "Multiply"} & set(kinds(model))
    assert model.output(0).names == {"y", "alias"}
    assert model.results[0].input_value(0).node.friendly_name == "last"
    assert_same_function(model, original, SHAPE)


@pytest.mark.parametrize("form", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_leaves_alone(form):
    model = decomposed(**form)
    before = kinds(model)
    assert nbutils.fuse_group_norm(model) == 0 and kinds(model) == before


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(6, 8, 1)
        self.first, self.second = torch.nn.GroupNorm(2, 8), torch.nn.GroupNorm(4, 8, affine=False)
        self.flat, self.layer_norm = torch.nn.GroupNorm(2, 8, eps=0.1), torch.nn.LayerNorm(8)
        for weight in self.parameters():
            torch.nn.init.normal_(weight)

    def forward(self, x):
        x = self.convolution(x)
        x = x + self.second(self.first(x))
        return self.layer_norm(self.flat(x.flatten(2)).transpose(1, 2))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_onnx_routes(dynamo, dynamic, tmp_path):
    torch.manual_seed(0)
    onnx, compressed = tmp_path / "block.onnx", tmp_path / "block.xml"
    axes = {"x": {0: "batch", 2: "height", 3: "width"}} if dynamic else None
    torch.onnx.export(
        Block().eval(), torch.randn(SHAPE), onnx, dynamo=dynamo, input_names=["x"], dynamic_axes=axes
    )
    ov.save_model(ov.convert_model(onnx), compressed, compress_to_fp16=True)
    for original in (ov.Core().read_model(onnx), ov.convert_model(onnx), ov.Core().read_model(compressed)):
        model = original.clone()
        assert nbutils.fuse_group_norm(model) == 3 and kinds(model)["MVN"] == 1
        ov.save_model(model, tmp_path / "fused.xml", compress_to_fp16=False)
        saved = ov.Core().read_model(tmp_path / "fused.xml")
        assert saved.output().names == original.output().names
        assert_same_function(saved, original, (3, 6, 5, 7) if dynamic else SHAPE)


@pytest.mark.filterwarnings("ignore")
def test_a_decoder_whose_shapes_the_converter_takes_from_earlier_tensors(tmp_path):
    torch.manual_seed(0)
    decoder = Decoder(4, 3, ("UpDecoderBlock2D",) * 2, (8, 16), norm_num_groups=4).eval()
    for weight in decoder.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    axes, file = {"x": {0: "batch", 2: "height", 3: "width"}}, tmp_path / "decoder.onnx"
    torch.onnx.export(
        decoder, torch.randn(1, 4, 4, 4), file, dynamo=False, input_names=["x"], dynamic_axes=axes
    )
    original = ov.convert_model(file)
    model = original.clone()
    assert nbutils.fuse_group_norm(model) == sum(isinstance(m, torch.nn.GroupNorm) for m in decoder.modules())
    assert_same_function(model, original, (2, 4, 3, 5))


@pytest.mark.parametrize("precision", [ov.Type.f16, ov.Type.bf16])
def test_a_model_in_half_precision(precision):
    x = ops.parameter(SHAPE, precision)
    y = ops.reshape(
        ops.mvn(ops.reshape(x, [0, 3, -1], True), [2], True, 1e-5, "inside_sqrt"), list(SHAPE), True
    )
    scale = ops.convert(np.arange(6, dtype=np.float32).reshape(6, 1, 1), precision)
    model = ov.Model([ops.multiply(y, scale)], [x])
    assert nbutils.fuse_group_norm(model) == 1
    assert plain_constant(model.results[0].input_value(0).node.input_value(1)).tolist() == [
        0,
        1,
        2,
        3,
        4,
        5,
    ]


def test_a_path_is_refused():
    with pytest.raises(TypeError, match="changed in place"):
        nbutils.fuse_group_norm("model.xml")


def test_a_file_is_fused_into_a_new_one_without_rounding_or_overwriting(tmp_path):
    original, source, target = decomposed(), tmp_path / "a model.xml", tmp_path / "new" / "fused.xml"
    ov.save_model(original, source, compress_to_fp16=False)
    assert nbutils.fuse_group_norm(f' "{source}" ', save_to=target) == 1
    saved = ov.Core().read_model(target)
    assert kinds(saved)["GroupNormalization"] == 1 and not kinds(saved)["Convert"]
    assert_same_function(saved, original, SHAPE)

    (tmp_path / "taken.bin").touch()
    files = sorted(tmp_path.rglob("*"))
    assert nbutils.fuse_group_norm(target, save_to=tmp_path / "again.xml") == 0
    for name, cause in {
        "a model.xml": "never overwritten",
        "taken.xml": "taken.bin",
        "a.onnx": "end in",
    }.items():
        with pytest.raises((FileExistsError, ValueError), match=cause):
            nbutils.fuse_group_norm(source, save_to=tmp_path / name)
    assert sorted(tmp_path.rglob("*")) == files
