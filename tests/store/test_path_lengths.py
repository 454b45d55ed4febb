"""By default, Windows ends a path at 259 characters. Wine does not, so these tests count."""

import errno
import os
from pathlib import Path

import pytest
from nbutils.store import cache
from nbutils.store.folders import file_sizes
from nbutils.store.writing import atomic_write

LIMIT = 259
# An account's name has at most 20 characters.
DEFAULT_CACHE = rf"C:\Users\{'u' * 20}\AppData\Local\accelerator-notebooks\Cache"
LABEL = "Sana_Sprint_0.6B_1024px_diffusers_with_a_name_longer_than_any-int8"
LONGEST_PID = 4_194_304


def longest_below(root):
    return max(len(str(path.relative_to(root))) for path in root.rglob("*"))


def test_the_longest_conversion_fits_in_the_default_cache(empty_cache, monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: LONGEST_PID)
    lengths = []

    def build(folder):  # a pipeline's part is rewritten inside the unfinished entry
        (folder / "text_encoder_2").mkdir()
        with atomic_write(folder / "text_encoder_2" / "openvino_model.xml") as unfinished:
            unfinished.touch()
            lengths.extend([longest_below(folder), len(str(folder.relative_to(empty_cache)))])

    cache.cached(LABEL, {}, build)
    inside, entry = lengths
    assert inside <= cache._LONGEST_FILE
    assert len(DEFAULT_CACHE) + 1 + entry + 1 + cache._LONGEST_FILE <= LIMIT


def test_no_file_of_a_sana_is_longer_than_the_cache_allows_for(mini_folder):
    assert max(map(len, file_sizes(mini_folder))) <= cache._LONGEST_FILE


def test_the_hidden_folder_does_not_grow_with_the_name(tmp_path):
    target = tmp_path / ("n" * 120)
    with atomic_write(target) as unfinished:
        assert len(str(unfinished)) - len(str(target)) <= 36


def test_a_cache_that_is_too_deep_is_refused_before_the_conversion(tmp_path, monkeypatch):
    mkdir = os.mkdir

    def as_on_windows(path, *arguments):
        if len(str(path)) > LIMIT:
            raise FileNotFoundError(errno.ENOENT, "The system cannot find the path specified")
        mkdir(path, *arguments)

    folder = Path(str(tmp_path / ("deep" * 50))[:150])
    monkeypatch.setenv("NBUTILS_CACHE_DIR", str(folder))
    monkeypatch.setattr(os, "mkdir", as_on_windows)
    with pytest.raises(OSError, match=r"paths of \d+ characters.*NBUTILS_CACHE_DIR to a shorter"):
        cache.cached("model", {}, pytest.fail)
    assert not [path for path in folder.iterdir() if path.is_dir()]
