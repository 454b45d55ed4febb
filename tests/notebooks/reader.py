"""A notebook in a reader's hands: one live kernel, whose cells can be run in any order."""

import os
import time
from contextlib import ExitStack
from dataclasses import dataclass

import nbformat
import pytest
from nbclient import NotebookClient

from tests.notebooks.running import offline_variables
from tools.commands import find_notebooks


@dataclass
class Answer:
    text: str
    refusal: str  # the message of an error that came with no traceback


class Reader:
    def __init__(self, number, folder, **variables):
        (path,) = find_notebooks([number])
        self.cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
        self.folder, self.variables = folder, offline_variables(path, folder) | variables
        self.client = NotebookClient(
            nbformat.v4.new_notebook(), kernel_name="python3", allow_errors=True, timeout=600
        )

    def __enter__(self):
        self.stack = ExitStack()
        self.client.reset_execution_trackers()
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.variables.items():
                patch.setenv(name, value)
            self.stack.enter_context(self.client.setup_kernel(cwd=str(self.folder)))
        return self

    def __exit__(self, *_):
        self.stack.close()

    def execute(self, source):
        """Fails on a traceback. pytest shows what each cell said, and how long it took, with -s."""
        cell, cells, start = nbformat.v4.new_code_cell(source), self.client.nb.cells, time.monotonic()
        cells.append(cell)
        self.client.execute_cell(cell, len(cells) - 1)
        errors = [output for output in cell.outputs if output.output_type == "error"]
        for error in errors:
            assert len(error.traceback) == 1, "\n".join([source, *error.traceback])
        said = [o.get("text") or o.get("data", {}).get("text/plain", "") + "\n" for o in cell.outputs]
        answer = Answer("".join(said).lstrip("\n"), errors[0].traceback[0] if errors else "")
        print(f"[{time.monotonic() - start:.1f} s] {source[:60]!r}\n{answer.text[:600]}{answer.refusal}")
        return answer

    def find(self, key):
        """The cell with this id, or the only one that holds this text."""
        found = [c for c in self.cells if c.id == key] or [c for c in self.cells if key in c.source]
        assert len(found) == 1, f"{len(found)} cells match {key!r}"
        return found[0]

    def run(self, *keys):
        """Stops at a refusal, as Jupyter does."""
        for key in keys:
            if (answer := self.execute(self.find(key).source)).refusal:
                break
        return answer

    def run_all(self):
        """Runs the cells, those tagged `repeat` twice, and returns the last answers by cell id."""
        answers = {}
        for cell in self.cells:
            repeat = "repeat" in cell.metadata.get("tags", []) or os.environ.get("NBUTILS_REPEAT_ALL")
            for _ in range(2 if repeat else 1):
                answers[cell.id] = self.execute(cell.source)
                assert not answers[cell.id].refusal, f"{answers[cell.id].refusal}\n{cell.source}"
        return answers

    def pick_another_card(self):
        """Offers `cuda:7` as the torch device, as a machine with more devices would, and picks it."""
        self.execute("torch_device.options += (('another card', 'cuda:7'),)")
        self.pick("torch_device", "cuda:7")

    def pick(self, name, value):
        assert not self.execute(f"nbutils.ui.picks._newest[{name!r}].value = {value!r}").refusal
