"""Parses OpenVINO's device strings, without querying the machine."""

import re
from dataclasses import dataclass

from nbutils.errors import InputError, InputTypeError

MODES = ("AUTO", "MULTI", "HETERO", "BATCH")
_ENTRY = re.compile(r"(?P<minus>-?)(?P<name>[A-Z][A-Z0-9_]*(\.[0-9]+)?)(?P<count>\([1-9][0-9]*\))?")


@dataclass(frozen=True)
class DeviceString:
    """`AUTO:GPU,-GPU.0` has the mode AUTO, names GPU and excludes GPU.0. `GPU` has no mode."""

    text: str
    mode: str | None
    named: tuple[str, ...]
    excluded: tuple[str, ...]


def normalize_device(device: str) -> str:
    """A device string as OpenVINO spells it: `" auto: gpu"` gives `"AUTO:GPU"`."""
    if not isinstance(device, str):
        raise InputTypeError(f"device must be text such as 'AUTO', not {device!r}; for a widget, pass .value")
    text = re.sub(r"\s*([:,.()-])\s*", r"\1", device.strip()).upper().rstrip(":,")
    if not text:
        raise InputError(f"device {device!r} is empty; use one such as 'CPU', 'GPU' or 'AUTO'")
    return text


def family(name: str) -> str:
    return name.partition(".")[0]


def with_index(name: str) -> str:
    return name if "." in name else f"{name}.0"


def covers(pattern: str, name: str) -> bool:
    """GPU covers every GPU; GPU.0 also covers the only GPU of a machine, which is listed as GPU."""
    return pattern in (family(name), with_index(name))


def parse_device(device: str) -> DeviceString:
    text = normalize_device(device)
    head, colon, tail = text.partition(":")
    if colon and head not in MODES:
        raise InputError(f"{head!r} in {text!r} is not one of {', '.join(MODES)}")
    mode = head if head in MODES else None
    named: list[str] = []
    excluded: list[str] = []
    for entry in [text] if mode is None else tail.split(",") if tail else []:
        match = _ENTRY.fullmatch(entry)
        if match is None or match["name"] in MODES:
            raise InputError(f"cannot read {entry!r} in {text!r}; write it like GPU.1 or AUTO:GPU,CPU")
        if match["minus"] and mode not in ("AUTO", "MULTI"):
            raise InputError(f"only AUTO and MULTI can exclude a device, so {text!r} cannot")
        if match["count"] and mode in (None, "HETERO"):
            raise InputError(f"{text!r} cannot take a count; write it like BATCH:GPU(4)")
        (excluded if match["minus"] else named).append(match["name"])
    if mode == "BATCH" and len(named) != 1:
        raise InputError(f"{text!r} needs exactly one device, as in BATCH:GPU(4)")
    if mode in ("MULTI", "HETERO") and not tail:
        raise InputError(f"{text!r} needs a list of devices, as in {mode}:GPU,CPU")
    for name in named:
        # OpenVINO would ignore the exclusion and use the device.
        if family(name) in excluded or name in excluded:
            raise InputError(f"{text!r} both names and excludes {name}")
    return DeviceString(text, mode, tuple(named), tuple(excluded))
