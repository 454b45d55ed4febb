"""JupyterLab as start.py starts it, in a real browser: nbval draws no widget and clicks no button."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tools import commands

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(
    not BROWSER, reason="this needs Chromium on PATH: sudo apt-get install chromium"
)


@pytest.fixture
def lab_url(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "NOTEBOOKS", shutil.copytree(commands.NOTEBOOKS, tmp_path / "notebooks"))
    for folder in ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR"):
        monkeypatch.setenv(folder, str(tmp_path / folder))
    monkeypatch.setenv("NBUTILS_MODEL", "mini")
    python, log = Path(sys.executable), tmp_path / "log"
    command = [*commands.lab_command(python), "--no-browser", "--expose-app-in-browser"]
    with log.open("w") as file, subprocess.Popen(command, stderr=file, env=commands.variables(python)) as lab:
        try:
            while not (
                url := re.search(r"http://127\.0\.0\.1:\d+/lab/tree/notebooks\?token=\w+\s", log.read_text())
            ):
                assert lab.poll() is None, log.read_text()
                time.sleep(0.2)
            yield url[0].strip()
        finally:
            lab.terminate()


@pytest.mark.usefixtures("mini_folder")
def test_run_all_then_generate_and_save(lab_url, tmp_path):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        page = browser.new_page(viewport={"width": 1300, "height": 12000})  # cells out of view are not drawn
        page.set_default_timeout(240_000)
        page.goto(lab_url.replace("?", "/02_sana_on_gpu.ipynb?"))
        page.get_by_text("| Idle").wait_for()
        page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells') }")
        expect(page.get_by_label("device", exact=True)).to_contain_text("CPU (", timeout=60_000)
        page.get_by_role("button", name="Generate").click()
        page.get_by_text("Generated on").wait_for()
        page.get_by_role("button", name="Save as PNG").click()
        page.get_by_text("Saved as").wait_for()
        page.screenshot(path=os.fspath(tmp_path / "notebook.png"))
    assert len(list((tmp_path / "notebooks" / "pictures").glob("*.png"))) == 1
