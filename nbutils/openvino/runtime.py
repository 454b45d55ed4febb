"""Compiles a model, and warns if it does not run on the preferred device."""

import difflib
import warnings

import openvino as ov
from nbutils.errors import ExecutionError, InputError, last_line
from nbutils.openvino.config import PerDevice, Settings, device_config, merge_per_device, settings_for
from nbutils.openvino.devices import core, resolve_device
from nbutils.openvino.models import ModelSource, read_model
from nbutils.openvino.strings import DeviceString, covers, parse_device, with_index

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
        _check_setting_names(name, settings_for(name, merge_per_device(per_device)))
    parsed = parse_device(device)
    model = read_model(model)
    try:
        if parsed.mode == "AUTO":
            compiled, failure = _compile_on_first_that_works(model, candidates, config)
        else:
            compiled, failure = core().compile_model(model, parsed.text, config), ""
    except RuntimeError as error:  # such as a setting's bad value, or an operation that the device lacks
        raise ExecutionError(f"{parsed.text} cannot compile this model: {last_line(error)}") from error
    _report_fallback(parsed, candidates[0], execution_devices(compiled), failure)
    return compiled


def _compile_on_first_that_works(
    model: ov.Model, candidates: list[str], config: Settings
) -> tuple[ov.CompiledModel, str]:
    """Also returns why the first one failed.

    AUTO gets one device at a time: given several, it hides the cause, and can switch in mid-run.
    """
    shared = str(config.get("PERFORMANCE_HINT")).endswith("CUMULATIVE_THROUGHPUT")  # asks for all at once
    device = f"AUTO:{','.join(candidates if shared else candidates[:1])}"
    try:
        return core().compile_model(model, device, config), ""
    except RuntimeError as error:
        if len(candidates) == 1:
            raise
        failure = last_line(error)
    return _compile_on_first_that_works(model, candidates[1:], config)[0], failure


def _check_setting_names(name: str, settings: Settings) -> None:
    """AUTO silently drops a setting that the device does not know."""
    if not settings:
        return
    known = {*core().get_property(name, "SUPPORTED_PROPERTIES"), *_CORE_SETTINGS}
    for key in settings:
        if key not in known:
            close = difflib.get_close_matches(str(key).upper(), known, n=1, cutoff=0.8)
            hint = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(sorted(known))}"
            raise InputError(f"{name} has no setting {key!r}; {hint}")


def _report_fallback(parsed: DeviceString, best: str, used: list[str], failure: str) -> None:
    if parsed.named and not any(covers(parsed.named[0], name) for name in core().available_devices):
        reason = f"{parsed.named[0]} is not present"
    elif with_index(best) not in {with_index(name.strip("()")) for name in used}:
        detail = f": {failure}" if failure else f"; compile for {best!r} to see why"
        reason = f"{best} did not take it{detail}"
    else:
        return
    message = f"{parsed.text} runs this model on {', '.join(used)}, because {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=3)
