import json
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import nbutils
import psutil
import pytest
from nbutils import convert_sana, find_sana
from nbutils.sana.catalog import weights_of
from nbutils.store import cache
from safetensors.numpy import load_file, save_file

SPRINT = "Efficient-Large-Model/Sana_Sprint_0.6B_1024px_diffusers"
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


@pytest.mark.slow
def test_the_default_comes_from_the_hub_then_from_each_cache(hub, monkeypatch):
    monkeypatch.setattr("nbutils.sana.convert._LARGE", 0)  # a process for each part, as the real one gets
    shutil.copy(hub.folder / WEIGHTS, hub.folder / WEIGHTS.replace(".safe", ".fp16.safe"))
    source = find_sana()
    assert (source.name, source.scale_factors) == (SPRINT, {"transformer": 96, "vae_decoder": 2560})
    assert hub.downloaded == []
    folder = convert_sana(source)
    assert WEIGHTS not in hub.downloaded  # the fp16 variant is enough
    assert nbutils.Sana(folder).generate("a red square").size == (64, 64)

    hub.status = 403
    assert "cached copy" in find_sana().note
    assert find_sana().folder.is_relative_to(hub.cache)
    shutil.rmtree(hub.cache)
    assert convert_sana("auto") == folder
    with pytest.raises(FileNotFoundError, match="other options"):
        convert_sana("auto", "int8")


def test_only_auto_falls_back_to_the_mini_and_says_why(hub):
    hub.status = 403
    assert find_sana("auto").name == "mini"
    assert all(word in str(find_sana("auto")) for word in (SPRINT, "403", "stand-in", "induced"))
    with pytest.raises(FileNotFoundError, match=r"403.*'mini' needs no download"):
        find_sana(SPRINT)


def test_an_npu_is_refused_before_any_download(hub, monkeypatch):
    monkeypatch.setattr("nbutils.openvino.devices.present_devices", lambda: [nbutils.Device("NPU")])
    with pytest.raises(ValueError, match="NPU needs fixed shapes"):
        convert_sana(SPRINT, device="AUTO:NPU,CPU")
    assert hub.downloaded == []


@pytest.mark.parametrize("scarce", ["memory", "disk"])
def test_space_is_checked_before_the_weights_are_downloaded(hub, monkeypatch, scarce):
    if scarce == "memory":
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=5e8, available=5e8))
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2e6))
    with pytest.raises((MemoryError, OSError), match=f"needs .* {scarce}"):
        convert_sana(SPRINT)
    assert hub.downloaded
    assert not any(name.endswith(".safetensors") for name in hub.downloaded)
    assert cache.list_entries() == []


def test_a_half_finished_download_is_not_a_cached_copy(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2e6))
    with pytest.raises(OSError, match="disk"):
        convert_sana("auto")
    hub.status = 404
    assert find_sana("auto").name == "mini"


def test_shards_and_variants(tmp_path):
    plain = ["t/model.safetensors.index.json", "t/model-00001-of-00002.safetensors"]
    plain += ["t/model-00002-of-00002.safetensors"]
    half = ["t/model.safetensors.index.fp16.json", *(name.replace("l-", "l.fp16-") for name in plain[1:])]
    (tmp_path / "t").mkdir()
    for index, *shards in (plain, half):
        (tmp_path / index).write_text(json.dumps({"weight_map": {shard: shard[2:] for shard in shards}}))
    assert weights_of("t", [*plain, *half, "t/model.int4.safetensors"], tmp_path) == ("fp16", half)
    assert weights_of("t", plain + half[:2], tmp_path) == (None, plain)
    assert weights_of("t", plain[:2], tmp_path) == (None, [])


def test_a_changed_folder_has_another_revision(copy_of_mini):
    before = find_sana(f' "{copy_of_mini}" ')
    assert "borrows" in before.note
    (copy_of_mini / WEIGHTS).touch()
    assert find_sana(copy_of_mini).revision != before.revision


def drop_a_weight(folder):
    weights = load_file(folder / "text_encoder/model.safetensors")
    del weights["norm.weight"]
    save_file(weights, folder / "text_encoder/model.safetensors")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "not a folder"),
        (lambda folder: (folder / "vae/config.json").unlink(), "no vae/config.json"),
        (lambda folder: (folder / "vae/config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda folder: (folder / WEIGHTS).rename(folder / "transformer/model.bin"), "pickled"),
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]), "truncated"),
        (
            lambda folder: (folder / "model_index.json").write_text(json.dumps({"_class_name": "Flux"})),
            "Flux",
        ),
        pytest.param(drop_a_weight, "text_encoder.* failed.*lack norm.weight", marks=pytest.mark.slow),
    ],
)
def test_a_bad_source_is_named_and_leaves_nothing(copy_of_mini, empty_cache, damage, cause):
    damage(copy_of_mini)
    with pytest.raises((ValueError, FileNotFoundError, RuntimeError), match=cause):
        convert_sana(copy_of_mini)
    assert cache.list_entries() == []


def test_an_unknown_compression():
    with pytest.raises(ValueError, match="none, int8, int4"):
        convert_sana("mini", "int2")


@pytest.mark.slow
def test_a_killed_kernel_leaves_no_exporter_and_no_entry(empty_cache):
    kernel = subprocess.Popen([sys.executable, "-c", "import nbutils; nbutils.convert_sana('mini')"])
    try:
        while not (exporters := psutil.Process(kernel.pid).children()):
            assert kernel.poll() is None
            time.sleep(0.05)
    finally:
        kernel.kill()
        kernel.wait()
    psutil.wait_procs(exporters, timeout=60)
    assert not list(empty_cache.rglob("*.bin"))
    assert [entry.state for entry in cache.list_entries()] == ["unfinished"]
