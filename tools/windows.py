"""Runs Windows' own Python and wheels under Wine: `python -m tools.windows PYTHON_ARGUMENT...`.

The rules on open files, the paths and the libraries' builds are Windows'. Timings mean nothing, there is
no GPU, and a path may be of any length. Standard library only.
"""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_HOME = Path(sys.prefix) / "windows"
_PYTHON = _HOME / "python"
_RANDOM = ROOT / "tests" / "windows" / "prng.c"
_COMPILER = "x86_64-w64-mingw32-gcc"
_MICROSOFTS = "ucrtbase,msvcp140,vcruntime140,vcruntime140_1,vcomp140,concrt140"


def why_unavailable() -> str | None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the Windows stand-in needs Linux on x86-64"
    if not (shutil.which("wine") and shutil.which(_COMPILER)):
        return "the Windows stand-in needs: sudo apt-get install wine wine64 gcc-mingw-w64-x86-64-win32"
    if not shutil.which("micromamba"):
        return "the Windows stand-in needs micromamba on PATH, to get Windows' Python from conda-forge"
    return None


def set_up() -> None:
    """Does nothing if the last set-up finished, and was of the same pins."""
    sources = (ROOT / "requirements.txt", ROOT / "pyproject.toml", _RANDOM)
    done = _HOME / hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()[:16]
    if done.exists():
        return
    print("Installing the Windows stand-in.", flush=True)
    shutil.rmtree(_HOME, ignore_errors=True)
    packages = _PYTHON / "Lib" / "site-packages"
    create = ["micromamba", "create", "-qy", "--override-channels", "-c", "conda-forge", "-p", str(_PYTHON)]
    install = [sys.executable, "-m", "uv", "pip", "install", "-q", "--target", str(packages)]
    for command in (
        [*create, "--platform", "win-64", "python=3.11"],
        [*install, "--python-platform", "windows", "--python-version", "3.11", "-r", str(sources[0])],
        [*install, "--no-deps", "-e", str(ROOT)],  # for the metadata; PYTHONPATH finds the code
        [_COMPILER, "-shared", "-o", str(_PYTHON / "bcryptprimitives.dll"), str(_RANDOM), "-ladvapi32"],
    ):
        subprocess.run(command, check=True)
    for finder in packages.glob("__editable__*"):
        finder.unlink()
    done.touch()


def _environment(temporary: str) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name != "NBUTILS_TEST_CACHE"}
    return inherited | {
        "NBUTILS_WINE": "1",  # makes nbutils label the system as a stand-in
        "WINEPREFIX": str(_HOME / "prefix"),
        "WINEPATH": f"Z:{_PYTHON};Z:{_PYTHON / 'Library' / 'bin'}",
        "WINEDEBUG": "-all",
        # explorer.exe would outlive the process that needs it, and hold that one's pipes open.
        "WINEDLLOVERRIDES": f"{_MICROSOFTS}=n,b;mscoree,mshtml,explorer.exe,winemenubuilder.exe=",
        "PYTHONPATH": f"Z:{ROOT}",
        "TMPDIR": temporary,
        "MPLBACKEND": "agg",  # Tk has no screen
        "KMP_AFFINITY": "disabled",  # torch's OpenMP would ask Wine for NUMA nodes
        "HF_HUB_DISABLE_SYMLINKS": "1",  # Wine's os.symlink succeeds, and makes nothing
        "HF_HUB_DOWNLOAD_TIMEOUT": "600",  # Windows' sockets refuse a very long one
        "HF_HUB_ETAG_TIMEOUT": "600",
    }


def run(arguments: list[str]) -> int:
    set_up()
    # Through a pipe, since Windows' Python cannot start on a Linux file or terminal.
    with (
        tempfile.TemporaryDirectory() as temporary,
        subprocess.Popen(
            ["wine", _PYTHON / "python.exe", *arguments],
            env=_environment(temporary),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process,
    ):
        for line in process.stdout or ():
            sys.stdout.buffer.write(line)
            sys.stdout.flush()
    return process.returncode


if __name__ == "__main__":
    sys.exit(why_unavailable() or run(sys.argv[1:]))
