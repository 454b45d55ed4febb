"""Detects the installed OpenVINO release, and warns if the emulation was not tested against it."""

import openvino as ov

_COMPARED = ("2026.4", "2026.5")  # by tests/software_gpu/test_verdict.py
_INSTALLED = ".".join(ov.get_version().split(".")[:2])
# 2026.5 made SoftPlus stable, and added kernels for norms over the channels.
SINCE_2026_5 = tuple(map(int, _INSTALLED.split("."))) >= (2026, 5)


def release_warning() -> list[str]:
    """One line if the rules were not compared with the installed plugin, and otherwise none."""
    if _INSTALLED in _COMPARED:
        return []
    return [
        f"The emulation was compared with OpenVINO {' and '.join(_COMPARED)}, not with your {_INSTALLED}: "
        "confirm this on your GPU."
    ]
