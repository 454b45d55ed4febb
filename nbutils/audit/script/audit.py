"""The public `audit_script` function: starts the script's process, and applies a baseline."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
from nbutils.audit.script.baseline import compare, read_baseline, record
from nbutils.audit.script.report import Finding, ScriptReport
from nbutils.errors import ExecutionError, InputError, InputTypeError, UnavailableError
from nbutils.extras import require
from nbutils.store.names import Name, as_path, as_text, where_to_look

STEPS = 30  # what happens every tenth step then happens three times
# With -m, a file in the working folder could hide one of our imports.
_START = "import sys; sys.path[0] = sys.argv.pop(1); from nbutils.audit.script.process import main; main()"


def _checked_script(script: Name) -> Path:
    path = as_path(script)
    if not os.path.isfile(path):
        cause = "is a folder" if os.path.isdir(path) else f"does not exist{where_to_look(as_text(script))}"
        raise UnavailableError(f"the script '{path}' {cause}")
    if path.suffix in (".ipynb", ".sh", ".bat"):
        raise InputError(f"{path} is not a Python script: give the .py file that trains or samples")
    return path


def _kill(pids: list[int]) -> None:
    for pid in pids:
        with suppress(psutil.Error):
            psutil.Process(pid).kill()


def _execute(arguments: list[str], stdout: int | None) -> int:
    # Ctrl-C must not reach the script, which may answer it by saving its model.
    process = subprocess.Popen(
        [sys.executable, "-c", _START, str(Path(__file__).parents[3]), *arguments],
        stdout=stdout,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
    try:
        return process.wait()
    finally:
        if process.poll() is None:
            _kill([process.pid, *(child.pid for child in psutil.Process(process.pid).children(True))])
            process.wait()


def _run(command: list[str], steps: int, stdout: int | None) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        status = _execute([str(result), str(steps), *command], stdout)
        if not result.exists():
            raise ExecutionError(f"{command[0]} ended its process, with status {status}, during the audit")
        outcome = json.loads(result.read_bytes())
    _kill(outcome["children"])  # such as a DataLoader's workers
    if "error" in outcome:
        print(outcome.get("traceback", ""), end="", file=sys.stderr)
        raise ExecutionError(f"{command[0]} {outcome['error']}")
    return outcome["report"]


def audit_script(
    script: Name,
    arguments: Sequence[str] = (),
    *,
    steps: int = STEPS,
    baseline: Name | None = None,
    output_to_stderr: bool = False,
) -> ScriptReport:
    """Runs `python script *arguments` for its first step and `steps` more, and gives both audits of those.

    Findings that the file `baseline` lists are accepted. If it does not exist, it is written.
    """
    require("torch")
    if isinstance(arguments, str):
        raise InputTypeError(f"arguments must be a list, such as {arguments.split()}")
    if not isinstance(steps, int) or steps < 1:
        raise InputError(f"steps must be an integer from 1 up, not {steps!r}")
    command = [str(_checked_script(script)), *map(str, arguments)]
    file = None if baseline is None else as_path(baseline)
    accepted = None if file is None else read_baseline(file)
    found = _run(command, steps, 2 if output_to_stderr else None)
    report = ScriptReport(findings=[Finding(**finding) for finding in found.pop("findings")], **found)
    if file is None:
        return report
    return record(report, file) if accepted is None else compare(report, accepted, file)
