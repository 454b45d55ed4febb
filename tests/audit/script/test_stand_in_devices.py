"""Every way in which a script asks for an accelerator leads to the stand-in."""

import pytest
import safetensors.torch
import torch

from tests.audit.script.scripts import at, found, loop
from tests.devices import GPUS

pytestmark = pytest.mark.skipif(bool(GPUS), reason="with a GPU, scripts use that")

CHOICES = {
    "hpu": "import habana_frameworks.torch.core as core\ncore.mark_step()\ndevice = torch.device('hpu')",
    "hpu if": "import habana_frameworks.torch.hpu as hpu\ndevice = 'hpu:0' if hpu.is_available() else 'cpu'",
    "hpu unimported": "device = 'hpu' if torch.hpu.is_available() else 'cpu'",
    "cuda": "device = torch.device('cuda:1' if torch.cuda.is_available() else 'cpu')",
    "cuda index": "device = torch.cuda.current_device()\ntorch.cuda.set_device(device)",
    "cuda accelerator": "device = torch.accelerator.current_accelerator(check_available=True)",
    "cuda by default": "torch.set_default_device('cuda')\ndevice = torch.ones(1).device",
    "xpu": "device = 'xpu' if torch.xpu.is_available() else 'cpu'",
    "mps": "device = 'mps' if torch.backends.mps.is_available() else 'cpu'",
}


@pytest.mark.parametrize("name", CHOICES)
def test_each_device(audit, name):
    kind = name.split()[0]
    logging = f"assert loss.device.type == {kind!r} and loss.is_cuda == {kind == 'cuda'}\nloss.item()"
    report = audit(script := loop(logging, CHOICES[name]), steps=2)
    assert found(report) == [("sync", at(script, ".item"), 1)]
    assert (report.device, report.stands_for) == ("stand-in", kind)


def test_mixed_precision_has_its_dtype_and_its_scalers_sync(audit):
    body = """
    with torch.autocast("cuda"):
        logits = model(x.cuda(non_blocking=True))
        assert logits.dtype == torch.get_autocast_dtype("cuda") == torch.float16
    scaler.scale(logits.float().mean()).backward()
    scaler.step(optimizer)
    scaler.update(), optimizer.zero_grad()
    """
    report = audit(script := loop(before="scaler = torch.cuda.amp.GradScaler(8.0)", body=body), steps=3)
    assert found(report) == [("sync", at(script, "scaler.step"), 1)]
    assert report.findings[0].library_location.startswith("torch/amp/grad_scaler.py:")


def test_what_scripts_ask_of_a_device(audit):
    before = """
    import copy, importlib.util, os
    assert torch.cuda.device_count() == 1 and torch.cuda.is_bf16_supported() and torch.cuda.get_device_name()
    torch.cuda.manual_seed_all(0), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() < torch.cuda.get_device_properties(0).total_memory
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.device(0):
        start.record(), end.record(), end.synchronize(), start.elapsed_time(end)
    one, two = (torch.Generator(device).manual_seed(1) for _ in range(2))
    assert isinstance(torch.default_generator, torch.Generator) and one.device.type == "cuda"
    assert torch.rand(3, device=device, generator=one).equal(torch.rand(3, device=device, generator=two))
    assert X.type(torch.cuda.LongTensor).is_cuda and torch.zeros(2, pin_memory=True).is_cpu
    assert nn.LazyLinear(2).cuda()(torch.cuda.FloatTensor(1, 3).zero_()).is_cuda
    twin = copy.deepcopy(first := nn.DataParallel(nn.Linear(2, 2)).cuda())
    nn.init.zeros_(first.module.weight)
    assert twin.module.weight.is_cuda and twin.module.weight.any() and len(list(twin.parameters())) == 2
    from habana_frameworks.torch.hpex.optimizers import FusedAdamW
    from habana_frameworks.torch.hpu import wrap_in_hpu_graph
    FusedAdamW(torch.compile(wrap_in_hpu_graph(twin), backend="hpu_backend").parameters())
    """
    report = audit(loop(before=before), steps=2)
    assert report.ok and "torch.compile" in report.unseen[0]


def test_what_habanas_stand_in_lacks_is_an_error(audit):
    with pytest.raises(RuntimeError, match=r"stand-in has no habana_frameworks\.mediapipe\.fn"):
        audit(loop(before="from habana_frameworks.mediapipe import fn\nfn()"))


def test_checkpoints_hold_the_true_values_and_load_where_they_were(audit, tmp_path):
    before = """
    import safetensors.torch
    layer = nn.Linear(8, 8)
    torch.save(layer.state_dict(), "host.pt")
    torch.save(layer.cuda().state_dict(), "device.pt"), torch.save(layer, "whole.pt")
    safetensors.torch.save_file(layer.state_dict(), "device.safetensors")
    assert torch.load("host.pt")["bias"].is_cpu and torch.load("device.pt", "cpu")["bias"].is_cpu
    assert torch.load("host.pt", map_location=device)["bias"].is_cuda
    assert torch.load("device.pt")["bias"].is_cuda
    assert torch.load("whole.pt", weights_only=False)(X.cuda()).equal(layer(X.cuda()))
    assert safetensors.torch.load_file("device.safetensors", "cuda")["bias"].equal(layer.bias)
    """
    assert audit(loop(before=before), steps=2).ok
    expected = torch.load(tmp_path / "host.pt")
    torch.testing.assert_close(torch.load(tmp_path / "device.pt"), expected, rtol=0, atol=0)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "device.safetensors"), dict(expected))


def test_a_model_that_stays_on_the_cpu_is_no_all_clear(audit):
    with pytest.raises(RuntimeError, match=r"keeps the weights for AdamW\.step on the CPU"):
        audit(loop("loss.item()", "device = 'cpu'"), steps=2)


def test_a_host_tensor_is_named_with_both_lines(audit, capsys):
    forward = "state = torch.zeros(1, 8)\nreturn self.layers[0](x) + lstm(x, (state * 2, state))[0]"
    script = loop(before="lstm = nn.LSTM(8, 8).cuda()", forward=forward)
    with pytest.raises(RuntimeError, match=f"{at(script, 'lstm(x')} .* was made at {at(script, 'zeros')} "):
        audit(script)
    assert "nbutils" not in capsys.readouterr().err.partition("nbutils.audit.placement")[0]
