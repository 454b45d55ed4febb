"""Each call to Habana's bridge, against the fake one. None of it has run on a card."""

import copy
import time
from types import SimpleNamespace

import nbformat
import nbutils
import pytest
import torch
import transformers
from nbutils.audit.call import same_random_state
from nbutils.checkpoint.weight import QuantizedWeight
from nbutils.pytorch.devices import present_devices

from tests.checkpoint.models import outputs, relative_error, saved
from tools.commands import find_notebooks


@pytest.fixture
def lazy(gaudi, monkeypatch):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    nbutils.torch_device("hpu")
    return gaudi.lazy


def run_cells(number, *keys, **names):
    """Runs the notebook's cells that hold these texts, and returns their variables."""
    (path,) = find_notebooks([number])
    names |= {"nbutils": nbutils, "time": time, "torch": torch, "transformers": transformers}
    for key in keys:
        (source,) = [cell.source for cell in nbformat.read(path, 4).cells if key in cell.source]
        exec(source, names)
    return SimpleNamespace(**names)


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


@pytest.mark.usefixtures("lazy")
def test_quantized_weights_stay_integers_and_tied_in_lazy_mode(tmp_path):
    expected = outputs(saved("llama", tmp_path / "source"))
    nbutils.convert_checkpoint(tmp_path / "source", tmp_path / "int8", embeddings=True)
    model = nbutils.load_quantized(tmp_path / "int8", device="cpu")
    for twin in (model, copy.deepcopy(model).to(torch.bfloat16)):
        classes = [type(weight) for weight in twin.parameters()]
        assert classes.count(QuantizedWeight) == 15 and classes[-1].__name__ == "HabanaParameterWrapper"
        assert twin.lm_head.weight is twin.model.embed_tokens.weight
        assert relative_error(outputs(twin), expected) < 0.03


def test_notebook_07_finds_its_peak_in_lazy_mode(lazy):
    with lazy.Card():
        with nbutils.measure("hpu") as dropped:
            torch.ones(1000, device="hpu").sum()
        cells = run_cells(
            "07", "def work(", "a larger peak, which", picked=SimpleNamespace(torch_device="hpu")
        )
    assert (dropped.peak_bytes, cells.cost.peak_bytes) == (0, 200e6)


def test_notebook_05_times_work_that_lazy_mode_does(lazy):
    with lazy.Card():
        run_cells("05", "def seconds(").seconds(lambda: torch.ones(1000, device="hpu"), "hpu")
    assert lazy.memory["peak"] == 4000


@pytest.mark.usefixtures("lazy")
def test_notebook_07_ends_a_graph_after_each_backward_pass_and_update(gaudi, monkeypatch):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, **sizes))
    model.classifier.bias.register_hook(lambda _: gaudi.calls.append("backward"))
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda *_: gaudi.calls.append("update"))
    stock_to = torch.Tensor.to
    monkeypatch.setattr(
        torch.Tensor, "to", lambda x, where, *a: stock_to(x, str(where).replace("hpu", "cpu"), *a)
    )
    task = {"train": (torch.rand(4, 3, 16, 16), torch.tensor([0, 1, 0, 1]))}
    config = {"seed": 0, "max_steps": 2, "batch_size": 2, "optimizer_kwargs": {}, "split": None}
    train = run_cells("07", "def train(", build=lambda *_: model).train
    train(task, SimpleNamespace(train_config=config), "hpu")
    assert gaudi.calls[2:-2] == ["backward", "mark_step", "update", "mark_step"] * 2
