import os

import pytest
from nbutils.store import writing
from nbutils.store.writing import atomic_write, atomic_write_bytes


def test_neighbours_come_along_and_nothing_shows_before(tmp_path):
    target = tmp_path / "new" / "model.xml"
    with atomic_write(target) as unfinished:
        unfinished.write_text("graph")
        unfinished.with_suffix(".bin").write_text("weights")
        assert not target.parent.exists()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["model.bin", "model.xml", "new"]


def test_a_failure_leaves_the_old_file(tmp_path):
    atomic_write_bytes(target := tmp_path / ("é" * 125), b"old")  # nearly the longest name
    with pytest.raises(KeyError), atomic_write(target) as unfinished:
        unfinished.write_bytes(b"new")
        raise KeyError
    assert (os.listdir(tmp_path), target.read_bytes()) == ([target.name], b"old")


def test_a_file_that_windows_has_locked_is_waited_for(tmp_path, monkeypatch):
    replace, refusals = os.replace, [PermissionError(13, "used by another process")] * 2

    def scanned(source, target):
        if refusals:
            raise refusals.pop()
        replace(source, target)

    monkeypatch.setattr(os, "replace", scanned)
    monkeypatch.setattr(writing, "_PAUSES", (0, 0))
    atomic_write_bytes(tmp_path / "result", b"new")
    assert (tmp_path / "result").read_bytes() == b"new" and not refusals
