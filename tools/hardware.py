"""Runs the notebooks that fit a device on it, and prints that device's row for docs/hardware.md."""

import argparse
import os
import platform
import re
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import nbformat
import nbutils
from nbclient.exceptions import CellExecutionError, DeadKernelError

from tools.commands import find_notebooks
from tools.install import ROOT
from tools.refresh import execute

RUNS = ROOT / "hardware_runs"
_VARIABLES = {"OpenVINO": "NBUTILS_DEVICE", "PyTorch": "NBUTILS_TORCH_DEVICE"}
_SELECTORS = {"OpenVINO": r'device_selector\(("openvino")?\)', "PyTorch": r'device_selector\("torch"\)'}
# What a notebook prints when a part of its run was not the real thing.
_SUBSTITUTES = {
    "The mini is a stand-in": "the mini",
    "ran on an emulated GPU": "the GPU emulated",
    "on the stand-in device": "the audit's stand-in",
    "its layers, with random weights": "random weights",
}


@dataclass(frozen=True)
class Target:
    name: str
    product: str
    runtimes: tuple[str, ...]

    def fits(self, notebook: nbformat.NotebookNode) -> bool:
        code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
        if self.name.startswith("NPU") and re.search("OVModelForCausalLM|convert_sana", code):
            return False  # an NPU needs fixed shapes
        return any(re.search(_SELECTORS[runtime], code) for runtime in self.runtimes)


def find_target(text: str) -> Target:
    """Raises unless the device is present. The CPU is both runtimes' device."""
    kind = re.split(r"[:.]", text.strip().lower())[0].strip()
    if kind in ("cpu", "cuda", "xpu", "mps", "hpu"):
        nbutils.require("torch")
        from nbutils.pytorch.devices import present_devices

        device, products = nbutils.torch_device(text), present_devices()
        product = products.get(device.type) or products[f"{device.type}:{device.index or 0}"]
        return (
            Target("cpu", product, (*_VARIABLES,))
            if kind == "cpu"
            else Target(str(device), product, ("PyTorch",))
        )
    if kind not in ("gpu", "npu"):
        raise ValueError(
            f"--device takes one device, such as cpu, GPU, GPU.1, NPU, cuda, xpu, mps or hpu, not {text!r}"
        )
    name = nbutils.resolve_device(text)[0]
    from nbutils.openvino import devices

    return Target(name, next(d.product for d in devices.present_devices() if d.name == name), ("OpenVINO",))


def _verdict(notebook: nbformat.NotebookNode, target: Target) -> str:
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    if errors := [output for output in outputs if output.output_type == "error"]:
        print(f"  {errors[0].ename}: {errors[0].evalue}")
        return "untested" if errors[0].ename in ("MissingExtraError", "UnavailableError") else "failed"
    if "stand-in" in target.product or "NBUTILS_WINE" in os.environ:
        return "stand-in"
    said = str(outputs)
    used = [name for sign, name in _SUBSTITUTES.items() if sign in said]
    return f"real, with {' and '.join(used)}" if used else "real"


def run_on(target: Target, path: Path) -> str:
    """The notebook's cell in the row. The run is kept in `RUNS`, whether it passed or not."""
    notebook = nbformat.read(path, as_version=4)
    if not target.fits(notebook):
        return "-"
    print(f"Running {path.name} on {target.name}", flush=True)
    for runtime, variable in _VARIABLES.items():
        os.environ[variable] = target.name if runtime in target.runtimes else "cpu"
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as results:
        os.environ["NBUTILS_RESULTS"] = results  # or notebook 07 would resume, and train nothing
        try:
            execute(notebook, path.parent)
            verdict = _verdict(notebook, target)
        except CellExecutionError:
            verdict = _verdict(notebook, target)
        except DeadKernelError:
            print("  The kernel died.")
            verdict = "failed"
    print(f"  {verdict}, after {time.monotonic() - start:.0f} s", flush=True)
    folder = RUNS / target.name.replace(":", "_")
    folder.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, folder / path.name)
    return verdict


def row(target: Target, verdicts: dict[Path, str]) -> str:
    system = (
        "Windows (Wine)" if "NBUTILS_WINE" in os.environ else platform.system().replace("Darwin", "macOS")
    )
    cells = [target.product, " and ".join(target.runtimes), system]
    for path in find_notebooks():
        cells.append(verdicts.get(path) or ("untested" if target.fits(nbformat.read(path, 4)) else "-"))
    return f"| {' | '.join(cells)} |"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="start.py")
    parser.add_argument("--device", action="append", required=True)
    parser.add_argument("notebooks", nargs="+", type=Path)
    asked = parser.parse_args(arguments)
    try:
        targets = [find_target(device) for device in asked.device]
    except (ValueError, ModuleNotFoundError) as error:
        parser.exit(2, f"start.py: {error}\n")
    os.environ.setdefault("NBUTILS_MODEL", "mini")
    print(nbutils.describe_machine(advice=False), end="\n\n", flush=True)
    verdicts = {target: {path: run_on(target, path) for path in asked.notebooks} for target in targets}
    found = {verdict for of_target in verdicts.values() for verdict in of_target.values()}
    if found == {"-"}:
        parser.exit(2, f"start.py: none of these notebooks uses {' or '.join(asked.device)}\n")
    print(f"\nThe runs are in {RUNS.name}/. For docs/hardware.md:\n")
    print(*(row(target, verdicts[target]) for target in targets), sep="\n")
    return int("failed" in found or found <= {"-", "untested"})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
