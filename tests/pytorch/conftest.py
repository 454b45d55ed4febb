import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo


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


@pytest.fixture
def gaudi(monkeypatch):
    """The fake bridge, installed but with its core not yet imported."""
    monkeypatch.syspath_prepend(Path(__file__).with_name("fake_bridge"))
    monkeypatch.delenv("PT_HPU_LAZY_MODE", raising=False)
    for name in ("to", "__getattr__"):  # lazy mode replaces these
        monkeypatch.setattr(torch.nn.Module, name, getattr(torch.nn.Module, name))
    import habana_frameworks.torch.hpu

    yield habana_frameworks.torch
    if vars(torch).get("hpu") is habana_frameworks.torch.hpu:
        del torch.hpu
    torch._dynamo.backends.registry._COMPILER_FNS.pop("hpu_backend", None)
    torch._dynamo.backends.registry._BACKENDS.pop("hpu_backend", None)
    for name in [name for name in sys.modules if name.startswith("habana_frameworks")]:
        del sys.modules[name]
