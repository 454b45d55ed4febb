import errno
import os
import subprocess
import sys
import time
from unittest.mock import Mock

import pytest
from nbutils.__main__ import main
from nbutils.store import cache

KEY = {"source": "model"}
SLOW_BUILD = """
import sys, time
from pathlib import Path
from nbutils.store.cache import cached

def build(folder):
    (folder / "weights").write_text("half")
    print("building", flush=True)
    while not Path(sys.argv[1]).exists():
        time.sleep(0.02)
    (folder / "weights").write_text("whole")

print((cached("model", {"source": "model"}, build) / "weights").read_text())
"""


@pytest.fixture
def builder(empty_cache, tmp_path):
    """Starts processes whose build lasts until `finish` exists."""
    started = []

    def start():
        command = [sys.executable, "-c", SLOW_BUILD, tmp_path / "finish"]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def build(folder):
    (folder / "weights").write_text("whole")


def states():
    return [entry.state for entry in cache.list_entries()]


def test_one_build_for_each_key(empty_cache):
    folder = cache.cached("model", KEY, build)
    assert folder.parent == empty_cache
    assert cache.cached("model", KEY, pytest.fail) == folder
    assert cache.cached("model", KEY | {"revision": 2}, build) != folder


@pytest.mark.parametrize("file", ["weights", "nbutils-entry.json"])
@pytest.mark.parametrize("damage", [lambda path: path.write_text("wh"), lambda path: path.unlink()])
def test_a_damaged_entry_is_rebuilt(empty_cache, file, damage):
    damage(cache.cached("model", KEY, build) / file)
    assert states() == ["damaged"]
    assert (cache.cached("model", KEY, build) / "weights").read_text() == "whole"
    assert states() == ["ready"]


def test_a_killed_build_is_replaced(builder):
    process = builder()
    assert process.stdout.readline() == "building\n"
    process.kill()
    process.wait()
    assert states() == ["unfinished"]
    assert (cache.cached("model", KEY, build) / "weights").read_text() == "whole"
    assert states() == ["ready"]


def test_two_processes_build_once_and_clear_spares_the_build(builder, tmp_path):
    first = builder()
    assert first.stdout.readline() == "building\n"
    second = builder()
    assert "waiting" in second.stdout.readline()
    assert "Kept" in cache.clear()
    time.sleep(0.1)
    (tmp_path / "finish").touch()
    assert first.stdout.read() == second.stdout.read() == "whole\n"


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (OSError(errno.ENOSPC, "full"), "no space left.*NBUTILS_CACHE_DIR"),
        (KeyboardInterrupt("stop"), "stop"),
    ],
)
def test_a_full_disk_or_an_interrupt_leaves_nothing(empty_cache, failure, message):
    def failing(folder):
        build(folder)
        raise failure

    with pytest.raises(type(failure), match=message):
        cache.cached("model", KEY, failing)
    assert states() == []


def test_compiled_models_stay_within_their_limit_and_the_least_recently_used_go(empty_cache, monkeypatch):
    inside = (
        cache.cached("model", KEY, build) / "transformer" / "model_cache"
    )  # where optimum-intel puts them
    ages = {"read today": (1, 9), "new": (2, 2), "inside": (3, 3), "old": (4, 4)}  # of reading and of writing
    files = {name: (inside if name == "inside" else cache.compiled_dir()) / name for name in ages}
    for name, file in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(1000))
        file.chmod(0o440)
        os.utime(file, tuple(time.time() - days * 86400 for days in ages[name]))
    # Wine cannot set the time of reading.
    by_age = [] if "NBUTILS_WINE" in os.environ else [("0.0000035", 3), (".000002", 2)]
    for limit, kept in (("", 4), *by_age, ("0", 0)):
        monkeypatch.setenv("NBUTILS_COMPILED_GB", limit)
        cache.cached("model", KEY, pytest.fail)
        assert [name for name, file in files.items() if file.exists()] == list(ages)[:kept]
    monkeypatch.setenv("NBUTILS_COMPILED_GB", "4 GB")
    with pytest.raises(ValueError, match="NBUTILS_COMPILED_GB='4 GB': expected a number"):
        cache.trim_compiled()


def test_an_interrupted_removal_is_listed_and_cleared(empty_cache, monkeypatch):
    cache.cached("model", KEY, build)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache.shutil, "rmtree", Mock(side_effect=KeyboardInterrupt))
        cache.clear()
    assert states() == ["unfinished"]
    cache.clear()
    assert not [path for path in empty_cache.iterdir() if path.is_dir()]


def test_the_command_lists_and_clears_only_its_own_folders(empty_cache, capsys):
    first, second = (cache.cached(label, KEY, build) for label in ("../first", "second"))
    (empty_cache / "nbutils-notes").mkdir()
    assert main(["cache"]) == 0
    listing = capsys.readouterr().out
    assert first.name in listing
    assert "notes" not in listing
    main(["cache", "clear", "FIRST"])
    assert (first.exists(), second.exists()) == (False, True)
    main(["cache", "clear"])
    assert [path.name for path in empty_cache.iterdir() if path.is_dir()] == ["nbutils-notes"]
