import nbutils
import pytest
import torch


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


def test_other_devices_are_waited_for_and_get_the_model_itself(pretend, monkeypatch):
    pretend(cuda=2, xpu=1, mps=1)
    calls, model = [], torch.nn.Identity()
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: calls.append("start"))
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: calls.append(str(device)))
    for device in ("cuda:1", "xpu", "mps", "cpu"):
        nbutils.synchronize(device)
        assert nbutils.for_inference(model, device) == (model, "eager")
        assert nbutils.mark_step(device) is None and nbutils.compilations(device) is None
    assert calls == ["start", "cuda:1", "start", "xpu", "start", "mps"]
