"""The script really runs, and nothing that the audit causes lets it save."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.audit.script.scripts import at, loop

SAVES = {
    "torch.save": "torch.save(model, 'real.pt')",
    "a file": "with open('real.pt', 'wb') as file: torch.save(model, file)",
    "safetensors": "from safetensors.torch import save_file\nsave_file(model.state_dict(), 'real.pt')",
}


@pytest.fixture
def checkpoint(tmp_path):
    (tmp_path / "real.pt").write_text("trained")
    yield
    assert (tmp_path / "real.pt").read_bytes() == b"trained"


@pytest.mark.skipif(os.name == "nt", reason="its worker is forked")
def test_the_stop_runs_no_cleanup_and_keeps_what_was_logged(audit, checkpoint, tmp_path):
    before = """
    import atexit, os
    atexit.register(os.remove, "real.pt")
    log, batches = open("log.txt", "w"), iter(torch.utils.data.DataLoader(data, 4, num_workers=1))
    print(batches._workers[0].pid, file=log)
    """
    assert audit(loop("print(step, file=log)", before, after=SAVES["a file"]), steps=3).ok
    worker, *steps = (tmp_path / "log.txt").read_text().split()
    assert steps == ["0", "1", "2", "3"]
    time.sleep(0.3)
    assert not psutil.pid_exists(int(worker)) or psutil.Process(int(worker)).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_an_error_is_shown_before_it_can_save(audit, checkpoint, save, capsys):
    script = loop("if step == 2: loss + X", after=save)
    with pytest.raises(RuntimeError, match=r"failed.* device"):
        audit(script)
    assert f'train.py", line {at(script, "+ X").split(":")[1]}, in <module>' in capsys.readouterr().err


def test_the_scripts_own_error_does_not_save_either(audit, checkpoint):
    with pytest.raises(RuntimeError, match="KeyError"):
        audit(loop("{}[step]", after=SAVES["torch.save"]))


def test_a_failed_operation_that_the_script_swallows_is_still_shown(audit, checkpoint):
    script = loop("try: loss + X\nexcept Exception: break", after=SAVES["torch.save"])
    with pytest.raises(RuntimeError, match=r"failed.* device"):
        audit(script)


@pytest.mark.parametrize("batches", ["batches = list(batches)[:9]", "batches = [(X, Y)] * 10**6"])
def test_an_optimizer_that_never_steps_does_not_keep_the_script_running(audit, checkpoint, batches):
    script = loop(before=batches, body="model(x.cuda()).sum().backward()", after=SAVES["torch.save"])
    report = audit(script, steps=3)
    assert (report.step, report.steps, report.stopped) == ("Net", 3, True) and "training" in report.unseen[-1]


def test_a_handled_error_may_save(audit, tmp_path):
    before = "try: torch.load('cache.pt')\nexcept FileNotFoundError: torch.save(X, 'cache.pt')"
    before += "\ntry: Net().module\nexcept AttributeError: Net().state_dict()"
    assert audit(loop(before=before), steps=1).ok and (tmp_path / "cache.pt").exists()


@pytest.mark.parametrize("script", [loop(forward="return 1 / 0"), "import torch\nfor x in"])
def test_the_traceback_is_the_scripts_own(audit, script, capsys):
    with pytest.raises(RuntimeError, match=r"train\.py failed.*(ZeroDivision|Syntax)Error"):
        audit(script)
    shown = capsys.readouterr().err
    assert 'train.py", line' in shown.partition("File")[2].splitlines()[0]
    assert "nbutils" not in shown and "runpy" not in shown


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("print('nothing')", "no steps to audit"),
        (loop("break"), r"after one call of AdamW\.step"),
        (loop("if step == 3: raise SystemExit(4)"), r"sys\.exit\(4\)"),
        (loop("import os; os._exit(0)"), "ended its process, with status 0"),
    ],
)
def test_a_run_that_was_not_audited_is_no_all_clear(audit, script, message):
    with pytest.raises(RuntimeError, match=message):
        audit(script)


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="it signals a process group")
def test_ctrl_c_does_not_reach_the_script(write, checkpoint):
    script = write(
        loop("import os, time; print(os.getpid(), flush=True), time.sleep(60)", after=SAVES["a file"])
    )
    command = [sys.executable, "-m", "nbutils", "audit", script]
    default = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, start_new_session=True, preexec_fn=default
    ) as process:
        pid = int(process.stdout.readline())
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == 130 and not psutil.pid_exists(pid)
