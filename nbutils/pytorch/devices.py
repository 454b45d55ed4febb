"""Lists, selects and synchronizes PyTorch's devices, with the same calls for every back end."""

import platform

import torch
from nbutils.errors import InputError, InputTypeError
from nbutils.pytorch import hpu

ACCELERATORS = ("hpu", "cuda", "xpu", "mps")


def device_count(kind: str) -> int:
    if kind == "hpu":
        hpu.register()
    backend = getattr(torch, kind, None)
    return backend.device_count() if backend is not None and backend.is_available() else 0


def present_devices() -> dict[str, str]:
    """Product names by device string, best first."""
    devices = {}
    for kind in ACCELERATORS:
        count = device_count(kind)
        for index in range(count):
            product = "Apple GPU" if kind == "mps" else getattr(torch, kind).get_device_name(index)
            devices[kind if count == 1 else f"{kind}:{index}"] = product
    return devices | {"cpu": _processor_name()}


def product_name(device: torch.device) -> str:
    products = present_devices()
    return products.get(device.type) or products[f"{device.type}:{device.index or 0}"]


def _processor_name() -> str:
    capabilities: dict[str, str] = getattr(torch.cpu, "get_capabilities", dict)()  # older releases lack it
    return capabilities.get("cpu_name") or platform.processor() or platform.machine()


def torch_device(name: str | torch.device = "auto") -> torch.device:
    """The named device if it is present. `"auto"` takes the first of HPU, CUDA, XPU, MPS and CPU."""
    if not isinstance(name, str | torch.device):
        raise InputTypeError(f"name must be a string such as 'auto', not {name!r}; for a widget, pass .value")
    text = "".join(str(name).split()).lower()
    if text == "auto":
        return torch.device(next((kind for kind in ACCELERATORS if device_count(kind)), "cpu"))
    kind, colon, index = text.partition(":")
    count = device_count(kind) if kind in ACCELERATORS else int(kind == "cpu")
    if not count or (colon and index not in map(str, range(count))):
        raise InputError(f"torch has no device {name!r}; available devices: {', '.join(present_devices())}")
    return torch.device(text)


def synchronize(device: str | torch.device) -> None:
    """Returns when the device has done all the work that it was given."""
    device = torch_device(device)
    if device.type == "hpu":
        hpu.synchronize()
    elif device.type != "cpu":
        torch.accelerator.current_device_index()  # starts the back end; until then, synchronize does nothing
        torch.accelerator.synchronize(device)


def mark_step(device: str | torch.device) -> None:
    """Ends a graph in Gaudi's lazy mode, as it needs after `backward()` and `step()`. Else a no-op."""
    if torch_device(device).type == "hpu":
        hpu.mark_step()


def compilations(device: str | torch.device) -> int | None:
    """The number of graphs that this process has compiled, as Habana counts them. None on other devices."""
    return hpu.compilations() if torch_device(device).type == "hpu" else None


def for_inference(model: torch.nn.Module, device: str | torch.device) -> tuple[torch.nn.Module, str]:
    """What to call for a model that is already on `device`, and the name of its execution mode.

    Gaudi gets the graphs that suit `PT_HPU_LAZY_MODE`. Other devices get the model as it is.
    """
    return hpu.with_graphs(model) if torch_device(device).type == "hpu" else (model, "eager")
