"""Time and peak memory of the Sana notebook, cell by cell, from an empty cache.

Usage: NBUTILS_MODEL=FOLDER python benchmarks/sana_notebook.py. random_sana.py writes a full-size FOLDER.
"""

import os
import tempfile
from pathlib import Path

import nbformat
from memory import watch_memory
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "02_sana_on_gpu.ipynb"
# A new prompt loads the text encoder again, now with the other parts in use.
USE_THE_DEMO = """demo.fields["prompt"].value = "a blue square"
demo.generate_button.click()
assert demo.message.value.startswith("Generated"), demo.message.value"""


def main() -> None:
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(USE_THE_DEMO))
    client = NotebookClient(notebook, kernel_name="python3")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NBUTILS_CACHE_DIR"] = cache
        with watch_memory() as total, client.setup_kernel(cwd=str(NOTEBOOK.parent)):
            for index, cell in enumerate(notebook.cells):
                with watch_memory() as usage:
                    client.execute_cell(cell, index)
                if usage.seconds > 2:
                    print(usage, "", cell.source.splitlines()[-1][:70], flush=True)
    print(total, " in all")


if __name__ == "__main__":
    main()
