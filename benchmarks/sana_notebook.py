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
# The first prompt loads every part. The next shows what keeping them saves.
PROMPTS = {"a blue square": None, "a green cross": None, "a black circle": False}
USE_THE_DEMO = """demo.fields["prompt"].value, sana.keep_loaded = {!r}, {}
demo.generate_button.click()
assert demo.message.value.startswith("Generated"), demo.message.value"""


def main() -> None:
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    for prompt, keep in PROMPTS.items():
        notebook.cells.append(nbformat.v4.new_code_cell(USE_THE_DEMO.format(prompt, keep)))
        notebook.cells[-1].id = f"demo-keep_loaded-{keep}-{prompt.split()[-1]}"
    client = NotebookClient(notebook, kernel_name="python3")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NBUTILS_CACHE_DIR"] = cache
        with watch_memory() as total, client.setup_kernel(cwd=str(NOTEBOOK.parent)):
            for index, cell in enumerate(notebook.cells):
                with watch_memory() as usage:
                    client.execute_cell(cell, index)
                if usage.seconds > 2:
                    print(usage, "", cell.id, flush=True)
    print(total, " in all")


if __name__ == "__main__":
    main()
