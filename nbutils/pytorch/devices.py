"""Finds PyTorch's devices. The same calls serve every back end."""

import importlib
import importlib.util
import platform

import torch

_ACCELERATORS = ("hpu", "cuda", "xpu", "mps")


def _count(kind: str) -> int:
    if kind == "hpu" and not hasattr(torch, "hpu") and importlib.util.find_spec("habana_frameworks"):
        importlib.import_module("habana_frameworks.torch.core")  # registers torch.hpu
    backend = getattr(torch, kind, None)
    return backend.device_count() if backend is not None and backend.is_available() else 0


def present_devices() -> dict[str, str]:
    """Product names by device string, best first."""
    devices = {}
    for kind in _ACCELERATORS:
        count = _count(kind)
        for index in range(count):
            product = "Apple GPU" if kind == "mps" else getattr(torch, kind).get_device_name(index)
            devices[kind if count == 1 else f"{kind}:{index}"] = product
    return devices | {"cpu": _processor_name()}


def _processor_name() -> str:
    capabilities: dict[str, str] = getattr(torch.cpu, "get_capabilities", dict)()  # older releases lack it
    return capabilities.get("cpu_name") or platform.processor() or platform.machine()


def torch_device(name: str | torch.device = "auto") -> torch.device:
    """The named device if it is present. `"auto"` takes the first of HPU, CUDA, XPU, MPS and CPU."""
    if not isinstance(name, str | torch.device):
        raise TypeError(f"name must be a string such as 'auto', not {name!r}; for a widget, pass .value")
    text = "".join(str(name).split()).lower()
    if text == "auto":
        return torch.device(next((kind for kind in _ACCELERATORS if _count(kind)), "cpu"))
    kind, colon, index = text.partition(":")
    count = _count(kind) if kind in _ACCELERATORS else int(kind == "cpu")
    if not count or (colon and index not in map(str, range(count))):
        raise ValueError(f"torch has no device {name!r}; available devices: {', '.join(present_devices())}")
    return torch.device(text)
