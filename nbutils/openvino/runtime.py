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
    failures = []
    for attempt in _auto_attempts(candidates, config) if parsed.mode == "AUTO" else [parsed.text]:
        try:
            compiled = core().compile_model(model, attempt, config)
        except RuntimeError as error:  # such as a setting's bad value, or an operation that the device lacks
            failures.append(error)
        else:
            _report_fallback(parsed, candidates[0], execution_devices(compiled), failures)
            return compiled
    cause = failures[-1]
    raise ExecutionError(f"{parsed.text} cannot compile this model: {last_line(cause)}") from cause


def _auto_attempts(candidates: list[str], config: Settings) -> list[str]:
    """AUTO gets one device at a time: given several, it hides the cause, and can switch in mid-run."""
    if str(config.get("PERFORMANCE_HINT")).endswith("CUMULATIVE_THROUGHPUT"):  # asks for all at once
        return [f"AUTO:{','.join(candidates[start:])}" for start in range(len(candidates))]
    return [f"AUTO:{name}" for name in candidates]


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


def _report_fallback(parsed: DeviceString, best: str, used: list[str], failures: list[RuntimeError]) -> None:
    if parsed.named and not any(covers(parsed.named[0], name) for name in core().available_devices):
        reason = f"{parsed.named[0]} is not present"
    elif with_index(best) not in {with_index(name.strip("()")) for name in used}:
        detail = f": {last_line(failures[0])}" if failures else f"; compile for {best!r} to see why"
        reason = f"{best} did not take it{detail}"
    else:
        return
    message = f"{parsed.text} runs this model on {', '.join(used)}, because {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=3)
