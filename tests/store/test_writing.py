import os

import pytest
from nbutils.store.writing import whole, write_whole


def test_neighbours_come_along_and_nothing_shows_before(tmp_path):
    target = tmp_path / "new" / "model.xml"
    with whole(target) as unfinished:
        unfinished.write_text("graph")
        unfinished.with_suffix(".bin").write_text("weights")
        assert not target.parent.exists()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["model.bin", "model.xml", "new"]


def test_a_failure_leaves_the_old_file(tmp_path):
    write_whole(target := tmp_path / ("é" * 125), b"old")  # nearly the longest name
    with pytest.raises(KeyError), whole(target) as unfinished:
        unfinished.write_bytes(b"new")
        raise KeyError
    assert (os.listdir(tmp_path), target.read_bytes()) == ([target.name], b"old")
