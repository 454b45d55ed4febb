"""Compiles a model, and makes sure that the user knows where it runs."""

import difflib
import warnings

import openvino as ov

from nbutils.openvino.config import PerDevice, Settings, device_config, merge_per_device, settings_for
from nbutils.openvino.devices import core, resolve_device
from nbutils.openvino.models import ModelSource, load_model
from nbutils.openvino.strings import covers, parse_device, with_index

# The Core handles these itself, so a device need not list them.
_CORE_SETTINGS = {"CACHE_DIR", "CACHE_MODE", "CACHE_ENCRYPTION_CALLBACKS", "ENABLE_MMAP", "WEIGHTS_PATH"}


class FallbackWarning(RuntimeWarning):
    """A model runs on another device than the one that was asked for."""


def execution_devices(compiled: ov.CompiledModel) -> list[str]:
    devices = compiled.get_property("EXECUTION_DEVICES")
    return [devices] if isinstance(devices, str) else list(devices)  # the NPU answers with a string


def compile_model(
    model: ModelSource, device: str, per_device: PerDevice | None = None, base: Settings | None = None
) -> ov.CompiledModel:
    """Compiles with `device_config`. Warns with `FallbackWarning` if the preferred device is not used."""
    candidates = resolve_device(device)
    config = device_config(device, per_device, base)
    for name in candidates:
        _refuse_unknown_settings(name, settings_for(name, merge_per_device(per_device)))
    parsed = parse_device(device)
    # OpenVINO fails on a named device whose driver is missing, even when others are listed.
    has_absent = any(not any(covers(name, found) for found in candidates) for name in parsed.named)
    target = f"{parsed.mode}:{','.join(candidates)}" if has_absent else parsed.text
    compiled = core().compile_model(load_model(model), target, config)
    _report_fallback(device, candidates, execution_devices(compiled))
    return compiled


def _refuse_unknown_settings(name: str, settings: Settings) -> None:
    """AUTO drops a setting that the device does not know, without a word."""
    if not settings:
        return
    known = {*core().get_property(name, "SUPPORTED_PROPERTIES"), *_CORE_SETTINGS}
    for key in settings:
        if key not in known:
            close = difflib.get_close_matches(str(key).upper(), known, n=1, cutoff=0.8)
            hint = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(sorted(known))}"
            raise ValueError(f"{name} has no setting {key!r}; {hint}")


def _report_fallback(device: str, candidates: list[str], used: list[str]) -> None:
    parsed = parse_device(device)
    preferred = parsed.named[0] if parsed.named else candidates[0]
    if not covers(preferred, candidates[0]):
        reason = f"{preferred} is not present"
    elif with_index(candidates[0]) not in {with_index(name.strip("()")) for name in used}:
        reason = f"{candidates[0]} did not take it; compile for {candidates[0]!r} alone to see why"
    else:
        return
    message = f"{parsed.text} runs this model on {', '.join(used)}, because {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=3)
