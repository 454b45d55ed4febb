"""Resolves a device string to physical devices, on this machine or on a described one."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Literal

from nbutils.errors import InputError, InputTypeError
from nbutils.extras import explain_missing_extra
from nbutils.openvino.strings import DeviceString, covers, family, normalize_device, parse_device, with_index

if TYPE_CHECKING:
    import openvino as ov

FAMILIES = ("CPU", "GPU", "NPU")
_PCI_VENDORS = {"0x8086": "Intel", "0x10de": "NVIDIA", "0x1002": "AMD"}


@dataclass(frozen=True)
class Device:
    """A physical device. `name` is OpenVINO's, such as GPU.1; `product` is the marketing name."""

    name: str
    vendor: str = "Intel"
    kind: Literal["integrated", "discrete"] = "integrated"
    product: str = ""

    def __post_init__(self) -> None:
        if self.kind not in ("integrated", "discrete"):
            raise InputError(f"kind must be 'integrated' or 'discrete', not {self.kind!r}")
        object.__setattr__(self, "name", normalize_device(self.name))

    @property
    def is_foreign_gpu(self) -> bool:
        return family(self.name) == "GPU" and not self.vendor.lower().startswith("intel")

    @property
    def label(self) -> str:
        return self.product + (", not Intel's" if self.is_foreign_gpu else "")

    @property
    def skipped_by_auto(self) -> bool:
        """AUTO uses NPUs and other makers' GPUs only when they are named."""
        return family(self.name) == "NPU" or self.is_foreign_gpu


Available = Iterable[str | Device | Mapping[str, str]]


@cache
def core() -> "ov.Core":
    with explain_missing_extra("Finding OpenVINO's devices"):
        import openvino as ov
    return ov.Core()


def present_devices() -> list[Device]:
    return [_describe(name) for name in core().available_devices]


def _describe(name: str) -> Device:
    product = core().get_property(name, "FULL_DEVICE_NAME").strip()
    if family(name) != "GPU":
        return Device(name, product=product)
    architecture = core().get_property(name, "DEVICE_ARCHITECTURE")
    vendor = next((vendor for code, vendor in _PCI_VENDORS.items() if code in architecture), "unknown")
    if "NBUTILS_SOFTWARE_GPU" in os.environ:  # set by tools/software_gpu.py
        product = f"software GPU, a stand-in that runs on {product}"
    discrete = core().get_property(name, "DEVICE_TYPE").name == "DISCRETE"
    return Device(name, vendor, "discrete" if discrete else "integrated", product)


def _as_device(description: str | Device | Mapping[str, str]) -> Device:
    if isinstance(description, Mapping):
        return Device(**description)  # type: ignore[arg-type]
    return description if isinstance(description, Device) else Device(description)


def _listing(devices: Sequence[Device]) -> str:
    return "available devices: " + (", ".join(device.name for device in devices) or "none")


def parse_checked(device: str, devices: Sequence[Device] | None = None) -> DeviceString:
    """Parses, and rejects the typos that AUTO accepts. Queries the machine only for an unknown name."""
    try:
        parsed = parse_device(device)
        for name in (*parsed.named, *parsed.excluded):
            if family(name) == "CPU" and name != "CPU":
                raise InputError(f"the CPU takes no number, so {name!r} does not exist")
            if family(name) not in FAMILIES and not _matching(name, devices or present_devices()):
                raise InputError(f"unknown device {name!r}" + (f" in {parsed.text!r}" if parsed.mode else ""))
    except ValueError as error:
        raise InputError(f"{error}; {_listing(devices or present_devices())}") from None
    return parsed


def _matching(pattern: str, devices: Sequence[Device]) -> list[Device]:
    return [device for device in devices if covers(pattern, device.name)]


def _auto_rank(device: Device) -> int:
    if family(device.name) == "GPU":
        return 0 if device.kind == "discrete" else 1
    return 3 if device.name == "CPU" else 2


def resolve_device(device: str, available: Available | None = None) -> list[str]:
    """The physical devices that may run `device`, best first.

    `available` replaces the machine's devices: names (taken as Intel's, integrated),
    `Device` objects, or dicts of their fields. Choosing another maker's GPU gives a `RuntimeWarning`.
    """
    if isinstance(available, str):
        raise InputTypeError(f"available must be a list of devices, such as [{available!r}]")
    devices = present_devices() if available is None else [_as_device(entry) for entry in available]
    parsed = parse_checked(device, devices)
    candidates: list[Device] = []
    for name in parsed.named:
        # Under AUTO and MULTI, GPU means every GPU. Elsewhere it is another name for GPU.0.
        found = _matching(name if parsed.mode in ("AUTO", "MULTI") else with_index(name), devices)
        # AUTO's list is one of preferences, so it may name devices that only other machines have.
        if not found and parsed.mode != "AUTO":
            raise InputError(f"device {name!r} is not present; {_listing(devices)}")
        # The GPU plugin ranks every Intel GPU before any other maker's (get_device_priority in its source).
        candidates += sorted(found, key=lambda d: d.is_foreign_gpu)
    if not parsed.named:
        candidates = sorted((d for d in devices if not d.skipped_by_auto), key=_auto_rank)
    kept = [d for d in candidates if not any(covers(pattern, d.name) for pattern in parsed.excluded)]
    if not kept:
        raise InputError(f"no device that {parsed.text!r} allows is present; {_listing(devices)}")
    # AUTO chooses its first device, where the other modes use them all.
    for used in kept[:1] if parsed.mode == "AUTO" else kept:
        if used.is_foreign_gpu:
            message = f"{used.name} is not Intel's ({used.vendor}), and OpenVINO supports only Intel's GPUs"
            warnings.warn(message, RuntimeWarning, stacklevel=1)  # from one place, so that it is shown once
    return list(dict.fromkeys(d.name for d in kept))
