"""Runs notebooks and stores their outputs. A notebook that fails is left as it was."""

import hashlib
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError
from nbutils import cache_dir

from tools import software_gpu
from tools.saving import WIDGET


def _without_widget(data: dict[str, object]) -> bool:
    """Removes a widget, which stored is a dead reference. Returns whether anything worth keeping is left."""
    return data.pop(WIDGET, None) is None or "image/png" in data


def _joined(outputs: list[nbformat.NotebookNode]) -> list[nbformat.NotebookNode]:
    """Joins neighbouring prints. nbclient's own option would also move them across a table or a picture."""
    kept: list[nbformat.NotebookNode] = []
    for output in outputs:
        if kept and output.output_type == "stream" and kept[-1].get("name") == output.name:
            kept[-1].text += output.text
        else:
            kept.append(output)
    return kept


def _name_local_folders(texts: dict[str, str], beside: Path) -> None:
    """A report gives its folder's full path, which in a stored output would be this machine's."""
    temporary = Path(tempfile.gettempdir())
    places = {"CACHE": cache_dir(), "NOTEBOOKS": beside, "TMPDIR": temporary, "HOME": Path.home()}
    for kind in [kind for kind in texts if kind.startswith("text")]:
        for name, place in places.items():
            folder = re.escape(str(place.resolve()))
            texts[kind] = re.sub(rf"(?<![\w.]){folder}(?![\w-])", name, texts[kind])


def code_digest(notebook: nbformat.NotebookNode) -> str:
    """Stored with the outputs, so that a test can tell when a cell was edited after its run."""
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    return hashlib.sha256(json.dumps(sources).encode()).hexdigest()[:16]


def execute(notebook: nbformat.NotebookNode, folder: Path) -> None:
    """Fills in the outputs. If a cell raises, those before it and its own error are there."""
    client = NotebookClient(notebook, kernel_name="python3", record_timing=False, store_widget_state=False)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    client.execute(cwd=str(folder))
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = _joined([o for o in cell.outputs if _without_widget(o.get("data", {}))])
    notebook.metadata["outputs_of"] = code_digest(notebook)


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    execute(notebook, path.parent)
    for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
        _name_local_folders(output, path.parent)
        _name_local_folders(output.get("data", {}), path.parent)
    unfinished = path.with_suffix(".partial")
    nbformat.write(notebook, unfinished)
    unfinished.replace(path)


def main(paths: list[Path]) -> int:
    # Stored outputs show the failure and the fix, so they need a GPU: the software one if it is there.
    print(software_gpu.why_unavailable() or "Running on the software GPU.", flush=True)
    os.environ.update(software_gpu.environment())
    os.environ.setdefault("NBUTILS_MODEL", "mini")
    failed = False
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("NBUTILS_CACHE_DIR", cache)
        os.environ.setdefault("NBUTILS_RESULTS", cache)  # or notebook 07 would resume, and train nothing
        for path in paths:
            print(f"Refreshing {path.name}", flush=True)
            try:
                refresh(path)
            except (CellExecutionError, DeadKernelError) as error:
                print(f"{error}\n{path.name} failed, and was left as it was.", file=sys.stderr)
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main([Path(argument) for argument in sys.argv[1:]]))
