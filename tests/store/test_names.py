"""Every function that takes a place takes it as it is pasted."""

import shutil

import nbutils
import numpy as np
import openvino as ov
import pytest
from nbutils.__main__ import main
from nbutils.store.names import as_path, locate

from tests.checkpoint.models import saved
from tests.helpers import MINI, X, link_to_folder, overflowing_model
from tests.results.samples import peft_result, write

PASTED = ['"~/{}"', " ~/{} ", "'~/{}'\n"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("pasted", PASTED)
def test_sources_and_targets(home, pasted, monkeypatch):
    typed = pasted.format
    saved("llama", home / "my llama")
    assert nbutils.fetch_model(typed("my llama")) == home / "my llama"
    assert nbutils.convert_checkpoint(typed("my llama"), typed("small")).target == home / "small"

    sana = MINI / "sana"
    if not link_to_folder(home / "sana", sana):
        sana = shutil.copytree(sana, home / "sana")
    assert nbutils.find_sana(typed("sana")).folder == sana

    ov.save_model(overflowing_model(), home / "model.xml")
    np.savez(home / "x.npz", **X)
    assert nbutils.find_overflow(typed("model.xml"), X).hot
    assert main(["check", typed("model.xml"), "--inputs", typed("x.npz"), "--repair", typed("out.xml")]) == 1
    assert (home / "out.xml").exists() and (home / "out.bin").exists()

    write(home / "runs", peft_result())
    nbutils.run_sweep(lambda *_: {}, [nbutils.Experiment("a")], typed("runs"), "cpu")
    assert len(nbutils.load_results(typed("runs"))) == 2

    monkeypatch.setenv("NBUTILS_CACHE_DIR", typed("cache"))
    assert nbutils.cache_dir() == home / "cache"


def test_an_odd_name_is_kept_where_it_is_meant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "padded ").mkdir()
    assert locate("padded ").name == "padded " and as_path("the students'").name == "the students'"


def test_a_hub_id_is_text_that_names_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("gpt2", "model.safetensors"):
        (tmp_path / name).touch()
    assert [locate(name) for name in (' "org/model" ', "gpt2")] == ["org/model", "gpt2"]
    for caught in (NotADirectoryError, FileNotFoundError):
        with pytest.raises(caught, match="is a file"):
            locate("model.safetensors")


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("https://huggingface.co/org/model/tree/main?x=1", "give the id org/model$"),
        ("https://example.org/model.onnx", "download it"),
        ("./no/such/folder", "a relative path starts in"),
        ("~nobody of that name/model", "is not a folder or a hub id"),
        ("org/two--dashes", "allows no such id"),
        ("a" * 300, "is not a folder or a hub id"),
    ],
)
def test_a_name_that_leads_nowhere_gets_its_cure(name, cure):
    with pytest.raises(FileNotFoundError, match=cure):
        nbutils.fetch_model(name)
