"""Each job that writes files, from start to end. test_stand_in.py runs these under Wine."""

import gc
import os
import shutil

import nbutils
import openvino as ov
import pytest
from nbutils.store import cache

from tests.checkpoint.models import saved
from tests.helpers import X, on_cpu_in_float32, overflowing_model
from tests.sana.pictures import read_picture

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.mark.parametrize(("source", "target"), [("in/model.xml", "out.xml"), ("in", "out")])
def test_a_repair_is_saved_and_holds_no_file_open(tmp_path, source, target):
    ov.save_model(overflowing_model(), tmp_path / "in" / "model.xml")
    result = nbutils.repair_float16(tmp_path / source, X, runtime="openvino", save_to=tmp_path / target)
    assert nbutils.check_float16(result, X).ok and not list(tmp_path.glob(".*"))
    shutil.rmtree(tmp_path)


def test_a_checkpoint_is_converted_and_loaded(tmp_path):
    saved("llama", tmp_path / "llama")
    report = nbutils.convert_checkpoint(tmp_path / "llama", tmp_path / "small")
    assert report.target_bytes < report.source_bytes
    assert sorted(os.listdir(tmp_path)) == ["llama", "small"]
    assert "Quantized" in str(nbutils.load_quantized(report.target, device="cpu"))


def test_the_mini_sana_is_converted_draws_and_is_cleared():
    sana = on_cpu_in_float32(nbutils.Sana(nbutils.convert_sana("mini-sprint")))
    assert read_picture(sana.generate("a red triangle")) == ("red", "triangle")
    del sana
    gc.collect()
    assert cache.clear().startswith("Freed") and cache.list_entries() == []


def test_clearing_takes_read_only_files_and_names_an_entry_that_is_in_use():
    cache.compiled_dir().mkdir(parents=True)
    (compiled := cache.compiled_dir() / "model.blob").write_text("as OpenVINO leaves it")
    compiled.chmod(0o440)
    entry = cache.cached("model", {}, lambda folder: (folder / "weights").write_text("open"))
    with (entry / "weights").open():
        said = cache.clear()
    assert (f"Could not free {entry.name}" in said) == (os.name == "nt") and not compiled.exists()
    assert cache.clear().startswith("Freed") and cache.list_entries() == []
