"""The commands of start.py. Standard library only."""

import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from tools.install import ROOT, Environment

NOTEBOOKS = ROOT / "notebooks"
_NEEDS = {
    "lab": ("jupyterlab", "lazy_loader"),
    "test": ("ruff", "mypy", "pytest", "nbval"),
    "refresh": ("nbclient",),
    "hardware": ("nbclient", "ipykernel", "lazy_loader"),
}


def find_notebooks(names: list[str] | None = None) -> list[Path]:
    """Every notebook, or those that the names pick: `02`, `02_sana_on_gpu` or a path."""
    everything = sorted(path for path in NOTEBOOKS.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
    chosen = []
    for name in names or []:
        is_path = name.endswith(".ipynb") and Path(name).is_file()
        found = [Path(name).resolve()] if is_path else [p for p in everything if p.name.startswith(name)]
        if not found:
            raise ValueError(
                f"no notebook matches {name!r}; there are {', '.join(p.stem for p in everything)}"
            )
        chosen += found
    return chosen or everything


def lab_command(python: Path) -> list[str]:
    return [
        *(str(python), "-m", "jupyterlab", "--ip=127.0.0.1"),
        f"--notebook-dir={NOTEBOOKS.parent}",  # so that the notebooks' links to docs/ open
        "--LabApp.default_url=/lab/tree/notebooks",
        # Left on, these call Jupyter's and PyPI's servers.
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        f"--LabApp.app_settings_dir={ROOT / 'tools' / 'lab_settings'}",  # or a pop-up still offers the news
        *(["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]


def variables(python: Path) -> dict[str, str]:
    return {
        "OPENVINO_TELEMETRY_OPTOUT": "1",
        **os.environ,
        "PATH": os.pathsep.join(filter(None, [str(python.parent), os.environ.get("PATH")])),
        # With --current-env, nbutils is not installed.
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "JUPYTER_PREFER_ENV_PATH": "1",  # or a user-wide kernel named python3 would win
    }


def _call(command: list[str], python: Path, log: IO[str] | None = None) -> int:
    with subprocess.Popen(command, cwd=ROOT, env=variables(python), stdout=log, stderr=log) as process:
        while True:
            try:
                return process.wait()
            except KeyboardInterrupt:  # the child got it too; Jupyter asks before it stops
                continue


def _failures(checks: dict[str, list[str]], python: Path, log: IO[str] | None = None) -> list[str]:
    failed = []
    for name, arguments in checks.items():
        print(f"\n== {name}", file=log, flush=True)
        if status := _call([str(python), "-m", *arguments], python, log):
            failed.append(name)
        if status == -signal.SIGINT:
            break
    return failed


def _test(python: Path) -> int:
    notebooks, on_gpu = "tests/notebooks/test_runs.py", "tests/software_gpu"
    shown = {
        "ruff": ["ruff", "check"],
        "formatting": ["ruff", "format", "--check"],
        "mypy": ["mypy"],
        "tests": ["pytest", f"--ignore={notebooks}", f"--ignore={on_gpu}"],
    }
    # Most tests use one core, so these run beside the rest.
    beside = {
        "software GPU": ["tools.software_gpu", str(python), "-m", "pytest", on_gpu],
        "notebooks": ["pytest", notebooks],
    }
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("a+", errors="replace") as log:
        os.environ.setdefault("NBUTILS_TEST_CACHE", cache)  # the pytest runs share their conversions
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # a spinning thread would starve the other run
        with ThreadPoolExecutor(1) as pool:
            others = pool.submit(_failures, beside, python, log)
            failed = _failures(shown, python) + others.result()
        log.seek(0)
        print(log.read())
    print(f"Failed: {', '.join(failed)}" if failed else "All checks passed.")
    return 1 if failed else 0


def run(command: str, names: list[str], torch: str | None, current_env: bool, devices: list[str]) -> int:
    if devices and command != "test":
        raise ValueError("only test takes --device; elsewhere, set NBUTILS_DEVICE or NBUTILS_TORCH_DEVICE")
    command = "hardware" if devices else command
    if names and command not in ("refresh", "hardware"):
        raise ValueError(f"only refresh and test --device take notebooks, so {names[0]!r} was not expected")
    notebooks = find_notebooks(names)
    if current_env:
        python = Path(sys.executable)
        if missing := [name for name in _NEEDS[command] if not importlib.util.find_spec(name)]:
            raise ValueError(
                f"--current-env installs nothing, and this needs: pip install {' '.join(missing)}"
            )
    else:
        python = Environment().set_up(torch, for_tests=command in ("test", "refresh"))
    if command == "test":
        return _test(python)
    if command == "hardware":
        options = [f"--device={device}" for device in devices]
        return _call([str(python), "-m", "tools.hardware", *options, *map(str, notebooks)], python)
    if command == "refresh":
        return _call([str(python), "-m", "tools.refresh", *map(str, notebooks)], python)
    return _call(lab_command(python), python)
