"""The command line, and baselines."""

import json
import subprocess
import sys

import pytest
from nbutils.__main__ import main

from tests.audit.script.scripts import at, found, loop

LOGGING = "total = loss.item() + len('a')\nif step % 10 == 0:\n    print(loss.tolist())\n"


@pytest.mark.slow
def test_json_arguments_and_spawned_workers_in_a_real_process(write, tmp_path):
    (tmp_path / "my scripts").mkdir()
    write("raise SystemExit('the working folder is not on the path')", "psutil_helper.py")
    write("def read(loss): return loss.item()", "my scripts/psutil_helper.py")
    script = """
    import sys, torch, habana_frameworks.torch.core, psutil_helper
    model = torch.nn.Linear(2, 1).to("hpu")
    if __name__ == "__main__":
        assert sys.argv[1:] == ["--steps", "9", "--json", "é"]
        data = torch.randn(40, 2)
        for x in torch.utils.data.DataLoader(data, 2, num_workers=1, multiprocessing_context="spawn"):
            print(psutil_helper.read(model(x.to("hpu")).sum()))
    """
    command = [
        "audit",
        "--steps",
        "3",
        "--json",
        write(script, "my scripts/train.py"),
        "--steps",
        "9",
        "--json",
        "é",
    ]
    done = subprocess.run([sys.executable, "-m", "nbutils", *command], capture_output=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["steps"], report["stands_for"]) == (1, False, 3, "hpu")
    assert [(one["location"], one["per_step"]) for one in report["findings"]] == [("psutil_helper.py:1", 1)]


def test_a_baseline_accepts_moved_lines_and_nothing_else(audit, write, tmp_path, capsys):
    def run(script, *options):
        status = main(["audit", *options, "--baseline", "ci/accepted.json", write(script)])
        return status, capsys.readouterr().out

    status, said = run(loop(LOGGING))
    assert status == 0 and "nothing was compared" in said and "loss.item()" in said
    stored = (file := tmp_path / "ci" / "accepted.json").read_text()
    file.write_bytes(saved_on_windows := stored.replace("\n", "\r\n").encode("utf-16"))
    moved = "# a new first line\n" + loop(LOGGING.replace("len('a')", 'len(\n    "a",  # why\n)'))
    status, said = run(moved, "--steps", "12")
    assert status == 0 and said.count("train.py:") == 0 and "accepts 2 findings" in said
    for new in (LOGGING + "loss.cpu()", LOGGING + LOGGING.splitlines()[0], LOGGING.replace("% 10", "% 2")):
        status, said = run(loop(new))
        assert status == 1 and "1 new finding" in said and said.count("train.py:") == 1
    status, said = run(loop())
    assert status == 0 and "lists 2 more" in said and file.read_bytes() == saved_on_windows


def test_a_stored_baseline_of_version_1(audit, write):
    entry = {
        "kind": "sync",
        "operation": "item",
        "source": "loss.item()",
        "library_source": "",
        "per_step": 1.0,
    }
    file = write(json.dumps({"format_version": 1, "accepted": [entry]}), "accepted.json")
    report = audit(script := loop("loss.item()"), steps=2, baseline=file)
    assert report.ok and found(report) == [("sync", at(script, ".item"), 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs a SCRIPT"),
        (["absent.py"], "does not exist"),
        (["."], "is a folder"),
        (["train.ipynb"], "not a Python script"),
        (["--steps", "0", "train.py"], "from 1 up"),
        (["--baseline", "train.py", "train.py"], "not a baseline"),
        (["--baseline", "train.ipynb", "train.py"], "lacks 'format_version'"),
        (["--baseline", "newer.json", "train.py"], "update nbutils"),
        (["--baseline", "train.py/accepted.json", "train.py"], "cannot be made"),
    ],
)
def test_a_mistake_is_one_line_before_the_script_runs(arguments, message, write, tmp_path, capsys):
    write("open('ran', 'w')"), write("{}", "train.ipynb"), write('{"format_version": 2}', "newer.json")
    with pytest.raises(SystemExit, match="2"):
        main(["audit", *arguments])
    (said,) = capsys.readouterr().err.splitlines()
    assert message in said and not (tmp_path / "ran").exists()
