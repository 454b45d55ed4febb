import copy
import io
from concurrent.futures import ThreadPoolExecutor

import nbutils
import pytest
import torch
import transformers
from nbutils.pytorch.swin import masks
from torch.testing import assert_close
from transformers.models.swin.modeling_swin import SwinLayer

from tests.devices import every_device
from tests.helpers import TRANSFORMERS
from tests.pytorch.swin.models import FAMILIES, build, picture, shallow

every_family = pytest.mark.parametrize("family", FAMILIES)


@torch.no_grad()
def run(model, *size, **options):
    return model(picture(*size), **options)[0]


def cached_masks(model):
    (cache,) = {module.mask_cache for module in model.modules() if hasattr(module, "mask_cache")}
    return list(cache.masks.values())


@pytest.mark.parametrize(
    ("family", "uploads"),
    {"Swin": 0, "Swinv2": 5, "Swin2SR": 18, "DonutSwin": 0, "MaskFormerSwin": 6}.items(),
)
@every_device
def test_no_host_traffic_is_left(device, family, uploads):
    model = build(family)
    inputs = {"pixel_values": picture(model.config.image_size)}
    before = nbutils.audit_placement(model, inputs, device)
    after = nbutils.audit_placement(nbutils.patch_swin(model), inputs, device)
    expected = uploads if TRANSFORMERS <= (5, 17) else 0
    assert (len(before.uploads), before.syncs, after.events) == (expected, [], [])
    assert after.operations < before.operations
    assert torch.equal(after.output[0], before.output[0])
    assert cached_masks(model) == []


@every_family
def test_equals_a_fresh_model_in_any_order(family):
    sizes = [(224, 224), (448, 448), (232, 360)]
    expected = {size: run(shallow(family), *size) for size in sizes}
    model = nbutils.patch_swin(shallow(family))
    for size in [*sizes, (96, 96), *sizes[::-1]]:
        actual = run(model, *size)
        assert size not in expected or torch.equal(actual, expected[size])


@pytest.mark.parametrize("family", ["Swin", "DonutSwin"])
def test_the_state_bug_is_undone_in_a_model_that_has_met_it(family):
    model, expected = shallow(family), run(shallow(family), 448)
    run(model, 224)
    assert not torch.allclose(run(model, 448), expected, atol=0.01)
    for size in (96, 224):
        with pytest.raises(RuntimeError, match="must match the size"):
            run(model, size)
    assert torch.equal(run(nbutils.patch_swin(model), 448), expected)


def with_windows_cut_to(model, height, width):
    """The stock model, with each position index rebuilt for the window that its layer shrinks to."""
    for depth, stage in enumerate(model.encoder.layers):
        side = min(7, -(-min(height, width) // (4 << depth)))
        for block in stage.blocks:
            bias = block.attention.self if TRANSFORMERS == (5, 5) else block.attention.relative_position_bias
            bias.window_size, bias.window_area = (side, side), side * side
            index = bias.relative_position_index.reshape(7, 7, 7, 7)
            bias.relative_position_index = index[:side, :side, :side, :side].flatten()
    return model


@pytest.mark.parametrize("size", [(96, 96), (112, 112), (192, 192), (32, 32), (64, 300)])
def test_small_inputs_use_the_bias_of_their_true_offsets(size):
    inputs = {"pixel_values": picture(*size, batch=2), "output_attentions": True}
    expected = with_windows_cut_to(shallow("Swin", attn_implementation="eager"), *size)(**inputs)
    model = nbutils.patch_swin(shallow("Swin", attn_implementation="eager"))
    report = nbutils.audit_placement(model, inputs, "cpu")
    assert report.events == [] and len(expected.attentions) == 4
    assert_close(report.output.last_hidden_state, expected.last_hidden_state, atol=2e-4, rtol=0)
    assert_close(report.output.attentions, expected.attentions, atol=2e-4, rtol=0)


@every_family
def test_the_usual_size_works_after_small_ones(family):
    model = nbutils.patch_swin(shallow(family))
    assert all(run(model, size).isfinite().all() for size in (96, 112, 192))
    assert torch.equal(run(model, 224), run(shallow(family), 224))


def test_threads_with_different_sizes_do_not_meet():
    model, sizes = nbutils.patch_swin(shallow("Swin")), [96, 224, 256] * 4
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda size: run(model, size), sizes))
    assert_close(results, [run(model, size) for size in sizes])


def test_a_backbone_inside_a_larger_model():
    def detector():
        return torch.nn.Sequential(shallow("Swin", transformers.SwinBackbone))

    for size in (96, 224):  # a backbone always partitions
        assert_close(run(nbutils.patch_swin(detector()), size), run(detector(), size), atol=0, rtol=0)


def test_only_the_instance_changes_and_only_once():
    stock_forward, other, model = SwinLayer.forward, shallow("Swin"), shallow("Swin")
    assert nbutils.patch_swin(model) is model
    run(model, 224)
    classes, first = [type(module) for module in model.modules()], cached_masks(model)
    run(nbutils.patch_swin(model), 224)
    assert [type(module) for module in model.modules()] == classes
    assert len(first) == 3 and set(map(id, cached_masks(model))) == set(map(id, first))
    assert SwinLayer.forward is stock_forward and type(other.encoder.layers[0].blocks[0]) is SwinLayer
    assert isinstance(model.encoder.layers[0].blocks[0], SwinLayer) and repr(model) == repr(other)


def test_the_cache_is_bounded(monkeypatch):
    model = nbutils.patch_swin(shallow("Swin2SR"))
    for width in range(8, 8 * (masks.MAX_MASKS + 5), 8):
        run(model, 8, width)
    assert len(cached_masks(model)) == masks.MAX_MASKS
    monkeypatch.setattr(masks, "MAX_BYTES", 1)
    run(model, 16)
    assert len(cached_masks(model)) == 1


@every_family
@pytest.mark.parametrize("checkpointing", [False, True])
def test_trains_as_the_stock_model_after_inference_mode(family, checkpointing):
    def dropping():
        return shallow(family, hidden_dropout_prob=0.1)

    def gradients(model):
        if checkpointing:
            model.gradient_checkpointing_enable()
        torch.manual_seed(1)
        model.train()(x)[0].pow(3).mean().backward()
        return {name: weight.grad for name, weight in model.named_parameters()}

    x, model = picture(32 if family == "Swin2SR" else 224, batch=2), nbutils.patch_swin(dropping())
    with torch.inference_mode():
        model(x)
    assert not any(mask.is_inference() for mask in cached_masks(model))
    assert_close(gradients(model), gradients(dropping()), atol=1e-4, rtol=1e-4)


@every_family
def test_moves_copies_and_saves(family, tmp_path):
    model, stock = nbutils.patch_swin(shallow(family)), shallow(family)
    expected = run(model, 96)
    model.save_pretrained(tmp_path)
    for saved in (model, type(stock).from_pretrained(tmp_path)):
        assert_close(saved.state_dict(), stock.state_dict(), atol=0, rtol=0)

    file = io.BytesIO()
    torch.save(model, file)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    assert model.to(torch.bfloat16) is model and cached_masks(model) == []
    assert model(picture(96).bfloat16())[0].dtype == torch.bfloat16
    assert {mask.dtype for mask in cached_masks(model)} == {torch.bfloat16}
    assert model.to("meta")(picture(96).bfloat16().to("meta"))[0].is_meta
    assert all(cached_masks(twin) == [] and torch.equal(run(twin, 96), expected) for twin in copies)


@pytest.mark.slow
@every_family
def test_compiles_to_one_graph(family):
    torch.compiler.reset()
    model = nbutils.patch_swin(build(family, depths=[2]))
    compiled = torch.compile(model, fullgraph=True, backend="eager", dynamic=family == "Swin")
    for size in [(24, 24), (56, 72)]:
        assert_close(run(compiled, *size), run(model, *size))


@pytest.mark.slow
def test_compiles_with_the_default_back_end_and_exports():
    torch.compiler.reset()
    model = nbutils.patch_swin(build("Swin", depths=[2]))
    exported = torch.export.export(model, (picture(60),)).module()
    for twin in (torch.compile(model, fullgraph=True), exported):
        assert_close(run(twin, 60), run(model, 60), atol=1e-4, rtol=0)


def test_what_cannot_be_patched_is_refused_whole():
    with pytest.raises(ValueError, match="Linear has no Swin layers"):
        nbutils.patch_swin(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="not a str"):
        nbutils.patch_swin("microsoft/swin-tiny-patch4-window7-224")
    model = shallow("Swin")
    last = model.encoder.layers[3].blocks[1]
    last.forward = last.forward
    with pytest.raises(ValueError, match=r"encoder\.layers\.3\.blocks\.1 has its own forward"):
        nbutils.patch_swin(model)
    assert type(model.encoder.layers[0].blocks[0]) is SwinLayer
