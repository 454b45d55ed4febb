"""Each call to Habana's bridge, against the fake one. None of it has run on a card."""

import nbutils
import pytest
import torch
import transformers
from nbutils.pytorch.devices import present_devices
from nbutils.pytorch.watching.call import same_random_state


def test_the_bridge_is_loaded_when_a_device_is_asked_for(gaudi):
    assert not hasattr(torch, "hpu")
    assert nbutils.torch_device() == torch.device("hpu") and present_devices()["hpu:7"] == "GAUDI2"


@pytest.mark.parametrize("variable", [None, "0", "1", "2"])
def test_it_runs_in_the_mode_that_the_bridge_is_in(gaudi, monkeypatch, variable):
    if variable:
        monkeypatch.setenv("PT_HPU_LAZY_MODE", variable)
    torch.compiler.reset()
    model, x = torch.nn.Linear(2, 2), torch.ones(2)
    runner, name = nbutils.for_inference(model, "hpu")
    assert torch.equal(runner(x), model(x))
    nbutils.mark_step("hpu")
    nbutils.synchronize("hpu")
    if variable in (None, "0"):
        assert name.startswith("eager") and gaudi.calls == ["hpu_backend", "synchronize"]
    else:
        assert name.startswith("lazy")
        assert gaudi.calls == ["graph of input", "mark_step", "mark_step", "synchronize"]


def test_an_hpu_graph_builds_its_own_masks(gaudi, monkeypatch):
    """It outlives the cache's entries, and the bridge does not say that it is recording one."""
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    config = transformers.SwinConfig(image_size=56, embed_dim=8, depths=[2], num_heads=[1])
    model, pixels = nbutils.patch_swin(transformers.SwinModel(config)), torch.ones(1, 3, 56, 56)
    cache = next(part.mask_cache for part in model.modules() if hasattr(part, "mask_cache"))
    nbutils.for_inference(model, "hpu")[0](pixel_values=pixels)
    assert not cache.masks
    model(pixels)
    assert cache.masks


def test_compilations_under_way_are_counted(gaudi):
    assert nbutils.compilations("hpu") == 0
    gaudi.hpu.metrics.compiling += ["forward", "backward"]
    assert nbutils.compilations("hpu") == 2


def test_an_audit_gives_the_cards_random_state_back(gaudi):
    with same_random_state(nbutils.torch_device("hpu")):
        assert not gaudi.calls
    assert gaudi.calls == ["set_rng_state [7]"]
