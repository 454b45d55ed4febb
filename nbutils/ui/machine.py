"""Describes this machine's devices, and explains why a runtime may not see its GPU."""

import ctypes.util
import os
import platform
import sys
from pathlib import Path

from nbutils.errors import InputError
from nbutils.extras import explain_missing_extra, versions
from nbutils.openvino import devices as openvino_devices
from nbutils.openvino.strings import family
from nbutils.report import text_table

_LIBRARIES = ("openvino", "optimum-intel", "nncf", "torch", "transformers", "diffusers")


def why_no_openvino_gpu(system: str = sys.platform, root: Path = Path("/")) -> list[str]:
    if system == "darwin":
        return ["OpenVINO has no GPU plugin for macOS."]
    if system == "win32":
        return ["It needs an Intel GPU and Intel's current graphics driver; look in Device Manager."]
    reasons = []
    nodes = sorted(root.glob("dev/dri/renderD*"))
    if not nodes and not (root / "dev/dxg").exists():  # WSL reaches the GPU through dxg
        reasons.append(
            "There is no /dev/dri/renderD*: no GPU, no kernel driver, or a container that lacks /dev/dri."
        )
    elif nodes and not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        reasons.append(
            "You may not open /dev/dri/renderD*: run `sudo usermod -aG render $USER` and log in again."
        )
    if not ctypes.util.find_library("OpenCL"):
        reasons.append("libOpenCL is missing: install ocl-icd-libopencl1.")
    if not any(root.glob("etc/OpenCL/vendors/intel*.icd")):
        reasons.append("Intel's OpenCL driver is missing: install intel-opencl-icd.")
    return reasons or ["The drivers are installed, but may be older than the GPU: update intel-opencl-icd."]


def why_no_torch_gpu(build: str, system: str = sys.platform) -> list[str]:
    """`build` is cuda, xpu or cpu."""
    if system == "darwin":
        return ["MPS needs Apple silicon and an arm64 Python."]
    intel = "An Intel GPU needs the XPU build: python start.py --torch xpu."
    nvidia = "An NVIDIA GPU needs the CUDA build: python start.py --torch cuda."
    reasons = {
        "cuda": ["This is a CUDA build: check the NVIDIA driver with nvidia-smi.", intel],
        "xpu": ["This is an XPU build: it needs Intel's GPU driver with Level Zero.", nvidia],
        "cpu": ["This build runs on the CPU only.", intel, nvidia],
    }[build]
    masks = ("CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "HABANA_VISIBLE_DEVICES")
    return reasons + [f"{name}={os.environ[name]!r} may hide it." for name in masks if name in os.environ]


def _openvino_lines(advice: bool) -> list[str]:
    devices = openvino_devices.present_devices()
    rows = [
        (d.name, d.label, ("(AUTO skips it unless it is named)" if d.skipped_by_auto else ""))
        for d in devices
    ]
    lines = [*text_table(rows).splitlines(), f"AUTO picks {openvino_devices.resolve_device('AUTO')[0]}."]
    if advice and not any(family(d.name) == "GPU" and not d.skipped_by_auto for d in devices):
        lines.append("No Intel GPU is listed. If you expected one:")
        lines += [f"- {why}" for why in why_no_openvino_gpu()]
    return lines


def _torch_lines(advice: bool) -> list[str]:
    with explain_missing_extra("Finding PyTorch's devices"):
        import torch

    from nbutils.pytorch.devices import present_devices, torch_device

    devices = present_devices()
    lines = [*text_table(list(devices.items())).splitlines(), f"auto picks {torch_device()}."]
    if advice and list(devices) == ["cpu"]:
        build = "cuda" if torch.version.cuda else "xpu" if getattr(torch.version, "xpu", None) else "cpu"
        lines.append("No accelerator is listed. If you expected one:")
        lines += [f"- {why}" for why in why_no_torch_gpu(build)]
    return lines


def describe_machine(runtime: str | None = None, *, advice: bool = True) -> str:
    """Versions and devices, for `"openvino"`, `"torch"` or both. `advice` explains a missing GPU."""
    sections = {"openvino": ("OpenVINO", _openvino_lines), "torch": ("PyTorch", _torch_lines)}
    if runtime is not None and runtime not in sections:
        raise InputError(f"runtime must be 'openvino', 'torch' or None, not {runtime!r}")
    lines = [f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"]
    if "NBUTILS_WINE" in os.environ:  # set by tools/windows.py
        lines[0] += " under Wine, a stand-in"
    installed = versions("accelerator-notebooks", *_LIBRARIES)
    lines.append(", ".join(f"{name} {version}" for name, version in installed.items() if version))
    for title, find_lines in sections.values() if runtime is None else [sections[runtime]]:
        try:
            found = find_lines(advice)
        except (ImportError, OSError, RuntimeError) as error:  # one broken runtime must not hide the other
            found = [str(error)]
        lines += ["", f"{title} devices", *(f"  {line}" for line in found)]
    return "\n".join(lines)
