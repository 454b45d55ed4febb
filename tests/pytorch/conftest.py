from types import SimpleNamespace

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
