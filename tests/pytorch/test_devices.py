from types import SimpleNamespace

import nbutils
import pytest
import torch


@pytest.fixture
def pretend(monkeypatch):
    def install(**counts):
        for kind in ("hpu", "cuda", "xpu", "mps"):
            count = counts.get(kind, 0)
            backend = SimpleNamespace(
                is_available=lambda count=count: count > 0,
                device_count=lambda count=count: count,
                get_device_name=lambda index: f"Card {index}",
            )
            monkeypatch.setattr(torch, kind, backend, raising=False)

    return install


@pytest.mark.parametrize(
    ("counts", "expected"),
    [({}, "cpu"), ({"mps": 1}, "mps"), ({"xpu": 1, "cuda": 2}, "cuda"), ({"hpu": 8, "cuda": 1}, "hpu")],
)
def test_auto(pretend, counts, expected):
    pretend(**counts)
    assert nbutils.torch_device() == torch.device(expected)


def test_a_named_device_is_obeyed_or_refused(pretend):
    pretend(cuda=2)
    assert nbutils.torch_device(" CUDA: 1") == torch.device("cuda", 1)
    assert nbutils.torch_device(torch.device("cpu")) == torch.device("cpu")
    for name in ("cuda:2", "cuda:", "xpu", "gpu", ""):
        with pytest.raises(ValueError, match="available devices: cuda:0, cuda:1, cpu"):
            nbutils.torch_device(name)


def test_selector(pretend, monkeypatch):
    pretend(cuda=2)
    selector = nbutils.device_selector("torch")
    assert (selector.value, selector.label) == ("cuda:0", "cuda:0 (Card 0)")
    monkeypatch.setenv("NBUTILS_TORCH_DEVICE", "CPU")
    assert nbutils.device_selector("torch").value == "cpu"
