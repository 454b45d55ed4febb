"""Runs OpenVINO's real GPU plugin on a machine with no GPU: `python -m tools.software_gpu COMMAND...`.

Values are a GPU's, overflow included. Timings mean nothing. Standard library only.
"""

import ctypes.util
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "tests" / "software_gpu"
_LIB = Path(sys.prefix) / "lib"


def system_lacks() -> str | None:
    """What pip cannot install, with the command that gets it."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the software GPU needs Linux on x86-64; on Windows, `wsl --install` provides it"
    if not (
        shutil.which("cc")
        and Path("/usr/include/CL/cl_layer.h").exists()
        and ctypes.util.find_library("OpenCL")
    ):
        return "the software GPU needs: sudo apt-get install gcc ocl-icd-libopencl1 opencl-c-headers"
    return None


def why_unavailable() -> str | None:
    if (_LIB / "libintelocl.so").exists():
        return system_lacks()
    return system_lacks() or "the software GPU needs: pip install -r tests/software_gpu/requirements.txt"


def _layer() -> Path:
    source = FOLDER / "layer.c"
    layer = _LIB / f"software-gpu-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}.so"
    if not layer.exists():
        unfinished = layer.with_suffix(f".{os.getpid()}")
        subprocess.run(["cc", "-shared", "-fPIC", "-O2", "-Wall", source, "-o", unfinished], check=True)
        unfinished.replace(layer)
    return layer


def environment() -> dict[str, str]:
    """The variables that a process needs from its start. Empty where the software GPU cannot be had."""
    if why_unavailable():
        return {}
    return {
        "NBUTILS_SOFTWARE_GPU": "1",  # makes nbutils label the device as a stand-in
        "OCL_ICD_VENDORS": str(_LIB / "libintelocl.so"),
        "OPENCL_LAYERS": str(_layer()),
        "LD_PRELOAD": str(_LIB / "libtbb.so.12"),  # the runtime needs its own TBB, not OpenVINO's
        "CL_CONFIG_CPU_SUB_GROUP_CONSTRUCTION": "-1",  # without it MatMul is silently wrong
        # Neither changes a value. Unrolling the plugin's loops makes compiling six times as slow, and
        # allocating registers well a third slower again.
        "CL_CONFIG_LLVM_OPTIONS": "-pragma-unroll-threshold=0 -unroll-threshold=0 -optimize-regalloc=false",
    }


if __name__ == "__main__":
    if reason := why_unavailable():
        print(f"Running without a GPU: {reason}", file=sys.stderr, flush=True)
    sys.exit(subprocess.call(sys.argv[1:], env=os.environ | environment()))
