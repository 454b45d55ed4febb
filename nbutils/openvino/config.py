"""Builds a compile config that sends each setting to its own device, for any device string."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from nbutils.errors import InputError, InputTypeError
from nbutils.openvino.devices import parse_checked
from nbutils.openvino.strings import DeviceString, covers, family, with_index

Settings = Mapping[str, Any]
PerDevice = Mapping[str, Settings]

PRECISION = "INFERENCE_PRECISION_HINT"
# By default, a CPU computes in bfloat16 or float16 where it can, and quantizes activations
# that are multiplied by compressed weights.
FLOAT32: Settings = MappingProxyType({PRECISION: "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"})


def merge_per_device(*layers: PerDevice | None) -> dict[str, dict[str, Any]]:
    """A checked copy with normalized device names. Later layers win."""
    merged: dict[str, dict[str, Any]] = {}
    for layer in layers:
        if layer is not None and not isinstance(layer, Mapping):
            raise InputTypeError(f"per_device must be a dict like {{'GPU': {{...}}}}, not {layer!r}")
        for name, settings in (layer or {}).items():
            if not isinstance(settings, Mapping):
                raise InputError(
                    f"per_device maps each device to its settings: {{'GPU': {{{name!r}: {settings!r}}}}}"
                )
            parsed = parse_checked(name)
            if parsed.mode:
                raise InputError(f"per_device takes physical devices such as 'GPU' or 'GPU.1', not {name!r}")
            merged.setdefault(parsed.text, {}).update(settings)
    return merged


def settings_for(name: str, per_device: PerDevice) -> dict[str, Any]:
    """One physical device's settings: its family's, overridden by its own."""
    return {**per_device.get(family(name), {}), **per_device.get(with_index(name), {})}


def _may_use(parsed: DeviceString, key: str) -> bool:
    if key in parsed.excluded or family(key) in parsed.excluded:
        return False
    return not parsed.named or any(covers(name, key) or covers(key, name) for name in parsed.named)


def device_config(device: str, per_device: PerDevice | None, base: Settings | None = None) -> dict[str, Any]:
    """A config for `Core.compile_model` on `device`, in which each setting reaches only its device.

    `per_device` is like `{"GPU": {...}, "GPU.1": {...}, "CPU": {...}}`, and wins over `base`.
    The result does not depend on the machine, so it can be built for another one.
    """
    parsed = parse_checked(device)
    config = dict(base or {})
    settings = merge_per_device(config.pop("DEVICE_PROPERTIES", None), per_device)
    if parsed.mode in (None, "BATCH"):
        return config | settings_for(parsed.named[0], settings)
    routed = {
        key: settings_for(key, settings) if "." in key else settings[key]
        for key in settings
        if settings[key] and _may_use(parsed, key)
    }
    if routed:
        config["DEVICE_PROPERTIES"] = routed
    if parsed.mode == "AUTO":  # it would answer from the CPU while the GPU compiles
        config.setdefault("ENABLE_STARTUP_FALLBACK", False)
    return config
