"""Sends the torch calls that name a device, but that no mode sees, to the stand-in."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from nbutils.audit.patching import intercept, patch
from nbutils.audit.placement.device_alias import DeviceAlias
from nbutils.audit.placement.stand_in import wrap
from nbutils.pytorch.tracing import nested_tensors


def _generator_class(alias: DeviceAlias) -> type:
    real = torch.Generator

    class AnyGenerator(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

    class Generator(real, metaclass=AnyGenerator):  # type: ignore[misc, valid-type]
        device = None  # which makes the attribute writable

        def __new__(cls, device: Any = "cpu") -> Any:
            if torch.device(device).type not in alias.absent:
                return real(device)
            generator = real.__new__(cls)
            generator.device = torch.device(device)
            return generator

        def __init__(self, device: Any = "cpu") -> None:
            pass

    return Generator


def _default_device(_original: Callable[..., None], device: Any) -> None:
    """Torch would put its mode under ours, where no device is translated."""
    torch.device("cpu" if device is None else device).__enter__()


def _legacy_class(name: str) -> type:
    def new(_class: type, *args: Any) -> torch.Tensor:
        return torch.empty(0, dtype=getattr(torch, name).dtype, device="cuda").new(*args)

    return type(name, (), {"__new__": new, "__module__": "torch.cuda"})


def _materialize(original: Callable[..., None], weight: Any, *args: Any, **kwargs: Any) -> None:
    original(weight, *args, **kwargs)
    if vars(weight).pop("was_on_stand_in", False):
        weight.data = wrap(weight.data)


def _load_to_stand_in(alias: DeviceAlias, cleanup: ExitStack) -> None:
    """`torch.load` moves storages, which no mode sees."""
    kinds: dict[int, str] = {}

    def restore(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
        if location.partition(":")[0] not in alias.absent:
            return None
        kinds[storage.data_ptr()] = location
        return storage

    def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        kinds.clear()
        loaded = original(*args, **kwargs)
        held = [*loaded.parameters(), *loaded.buffers()] if isinstance(loaded, torch.nn.Module) else loaded
        is_mapped = args[1:] or kwargs.get("map_location")
        for tensor in list(nested_tensors(held)):
            returns = vars(tensor).pop("was_on_stand_in", False) and not is_mapped
            kind = kinds.get(tensor.untyped_storage().data_ptr(), returns and alias.kind)
            if kind and tensor.is_cpu:
                tensor.data = tensor.data.to(kind)
        return loaded

    torch.serialization.register_package(0, lambda storage: None, restore)
    intercept(torch, "load", load, cleanup)


def translate_device_arguments(alias: DeviceAlias, cleanup: ExitStack) -> None:
    def start_scaler(init: Callable, scaler: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
        init(scaler, "cpu" if device in alias.absent else device, *args, **kwargs)  # or it turns itself off

    patch(torch, "Generator", _generator_class(alias), cleanup)
    intercept(torch.amp.GradScaler, "__init__", start_scaler, cleanup)
    intercept(torch, "set_default_device", _default_device, cleanup)
    intercept(torch.nn.parameter.UninitializedTensorMixin, "materialize", _materialize, cleanup)
    for name in ("Float", "Half", "Double", "Long", "Int", "Byte", "Bool") if "cuda" in alias.absent else ():
        patch(torch.cuda, f"{name}Tensor", _legacy_class(f"{name}Tensor"), cleanup)
    _load_to_stand_in(alias, cleanup)
