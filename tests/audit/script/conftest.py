import multiprocessing
import textwrap

import nbutils
import pytest
from nbutils.audit.script import audit as script_audit

from tests.audit.script.scripts import run_in


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, name="train.py"):
        (tmp_path / name).write_text(textwrap.dedent(text), "utf-8")
        return name

    return write


@pytest.fixture
def audit(write, tmp_path, monkeypatch):
    """The script's process is forked from one that has imported torch, which saves seconds for each."""

    def execute(arguments, _stdout):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "nbutils.audit.script.process"])
        process = context.Process(target=run_in, args=(tmp_path, arguments))
        process.start(), process.join()
        return process.exitcode

    if "forkserver" in multiprocessing.get_all_start_methods():
        monkeypatch.setattr(script_audit, "_execute", execute)
    return lambda text, *arguments, **options: nbutils.audit_script(write(text), arguments, **options)
