"""What goes wrong with real folders and disks. Nothing may be left behind."""

import errno
import json
import os
import re
import shutil
import signal
import tracemalloc
from types import SimpleNamespace
from unittest.mock import Mock

import nbutils
import pytest
import torch
import transformers as tf
from nbutils.__main__ import main
from nbutils.store import tensor_files

from tests.checkpoint.models import contents, edit_json, edit_tensors
from tests.helpers import link_to_folder, python
from tests.mock_hub import serving

INDEX, LAYER = "model.safetensors.index.json", "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def refuses(tmp_path, target):
    def check(source, cause, error=(ValueError, OSError), into=target, **options):
        before = sorted(tmp_path.rglob("*")), contents(tmp_path)
        with pytest.raises(error, match=cause):
            nbutils.convert_checkpoint(source, into, **options)
        assert (sorted(tmp_path.rglob("*")), contents(tmp_path)) == before

    return check


def second_shard(folder):
    return next(folder.glob("model-00002-*"))


def test_missing_shard(sharded, refuses):
    second_shard(sharded).unlink()
    refuses(sharded, "missing 1 of its shards, first model-00002")
    (sharded / INDEX).unlink()
    refuses(sharded, "missing 1 of its shards, first model-00002")


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_truncated_shard(sharded, refuses, keep):
    second_shard(sharded).write_bytes(second_shard(sharded).read_bytes()[:keep])
    refuses(sharded, "model-00002.* is truncated")


def test_git_lfs_pointer(llama, refuses):
    (llama / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    refuses(llama, "git lfs pull")


def test_bad_index(sharded, refuses):
    listed = json.loads((sharded / INDEX).read_text())["weight_map"]
    shutil.copy(second_shard(sharded), sharded / "again.safetensors")
    for weight_map, cause in [
        ({}, "no weight_map"),
        (listed | {LAYER: "../model.safetensors"}, "not a safetensors file beside it"),
        (listed | {"ghost.weight": listed[LAYER]}, "ghost.weight.*missing"),
        (
            listed | {"model.norm.weight": "again.safetensors", LAYER: second_shard(sharded).name},
            "more than one",
        ),
    ]:
        edit_json(sharded / INDEX, weight_map=weight_map)
        refuses(sharded, cause)


def test_a_stray_single_file_beside_shards(sharded, llama, tmp_path, refuses, monkeypatch):
    edit_tensors(llama, lambda tensors: tensors.update({LAYER: tensors[LAYER] * 0}))
    shutil.copy(llama / "model.safetensors", sharded)
    assert not tf.AutoModelForCausalLM.from_pretrained(sharded).get_parameter(LAYER).any()  # it wins
    conflict = "two sets of weights.*model.safetensors, and the shards from model-00001"
    refuses(sharded, f"{conflict}.*{INDEX}")
    with serving(sharded, tmp_path, monkeypatch) as hub, pytest.raises(ValueError, match=conflict):
        nbutils.convert_checkpoint("some/llama", tmp_path / "no")
    assert all(name.endswith(".json") for name in hub.downloaded)
    (sharded / INDEX).unlink()
    refuses(sharded, conflict)


def test_shards_without_an_index_may_count_from_zero(sharded, tmp_path):
    expected = nbutils.convert_checkpoint(sharded, tmp_path / "indexed").errors
    (sharded / INDEX).unlink()
    shards = sorted(sharded.glob("*.safetensors"))
    for number, shard in enumerate(shards):
        shard.rename(sharded / f"model-{number:05}-of-{len(shards) - 1:05}.safetensors")
    assert nbutils.convert_checkpoint(sharded, tmp_path / "from zero").errors == expected


def test_an_index_and_a_single_file_that_do_not_conflict(sharded, llama, tmp_path):
    expected = nbutils.convert_checkpoint(llama, tmp_path / "plain").errors
    shutil.copy(sharded / INDEX, llama)  # left over, without its shards
    assert nbutils.convert_checkpoint(llama, tmp_path / "stale").errors == expected
    name = second_shard(sharded).name
    (sharded / name).rename(sharded / "model.safetensors")
    (sharded / INDEX).write_text((sharded / INDEX).read_text().replace(name, "model.safetensors"))
    assert nbutils.convert_checkpoint(sharded, tmp_path / "listed").errors == expected


def test_pickles_only(llama, refuses):
    (llama / "model.safetensors").rename(llama / "pytorch_model.bin")
    refuses(llama, r"only pickled weights \(pytorch_model.bin\)")


def test_bad_config(llama, refuses):
    config = llama / "config.json"
    edit_json(config, model_type="homemade", auto_map={"AutoModel": "modeling.Model"})
    refuses(llama, "'homemade'.*own code is never run")
    edit_json(config, model_type="bert", num_attention_heads=7)
    refuses(llama, "cannot make a bert model")
    for text, cause in [("{", "config.json is not valid JSON"), ("[]", "must hold a JSON object")]:
        config.write_text(text)
        refuses(llama, cause)
    config.rename(llama / "adapter_config.json")
    refuses(llama, "a peft adapter; merge it")


def test_already_quantized(llama, tmp_path, refuses):
    once = nbutils.convert_checkpoint(llama, tmp_path / "once").target
    refuses(once, "is already quantized")
    shutil.copy(llama / "config.json", once)
    refuses(once, r"already quantized \(model.layers")
    edit_tensors(llama, lambda tensors: tensors.update({LAYER: tensors[LAYER].to(torch.float8_e4m3fn)}))
    refuses(llama, r"already quantized \(model.layers")


@pytest.mark.parametrize(
    ("dtype", "value", "cause"),
    [
        (torch.bfloat16, torch.nan, "nan, which cannot be quantized"),
        (torch.float32, -torch.inf, "-inf, which cannot be quantized"),
        (torch.float16, 65504, "65504, which would load as infinity"),
    ],
)
def test_a_bad_weight_is_located(llama, refuses, monkeypatch, dtype, value, cause):
    def spoil(tensors):
        tensors[LAYER] = tensors[LAYER].to(dtype)
        tensors[LAYER][70, 3] = value

    monkeypatch.setattr(tensor_files, "_BLOCK", 1000)
    edit_tensors(llama, spoil)
    refuses(llama, rf"{LAYER}\[70, 3\] is {cause}")


def test_bad_arguments(llama, tmp_path, refuses):
    linked = [tmp_path / "link" / "int8"] if link_to_folder(tmp_path / "link", llama) else []
    for into in (llama, llama / "config.json"):
        refuses(llama, "already exists", FileExistsError, into)
    for into in (llama / "int8", llama / "a" / "b", *linked):
        refuses(llama, "inside the source", into=into)
    refuses(llama, "is a file", into=llama / "config.json" / "int8")
    refuses(llama / "model.safetensors", "give the folder")
    for nowhere in (tmp_path / "nowhere", "./nowhere", ""):
        refuses(nowhere, "not a folder or a hub id")
    refuses(llama, "empty string", into=" ")
    refuses(llama, "8 or 4", bits=2)
    refuses(llama, "no layer can be quantized.*group_size 50", group_size=50)


def test_an_empty_target_stays_the_same_folder(llama, tmp_path, target, refuses, monkeypatch):
    expected = contents(nbutils.convert_checkpoint(llama, tmp_path / "clean").target)
    (target / ".ipynb_checkpoints").mkdir(parents=True)
    monkeypatch.chdir(target)
    with monkeypatch.context() as patch:
        patch.setattr(tensor_files.Writer, "append", Mock(side_effect=OSError(errno.ENOSPC, "full")))
        refuses(llama, f"no space left on the disk for {re.escape(str(target))}, which")
    assert nbutils.convert_checkpoint(llama, ".").target == target
    assert contents(target) == expected and {*os.listdir()} == {*expected, ".ipynb_checkpoints"}


def test_padded_names_and_the_full_path(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = nbutils.convert_checkpoint(f"{llama.name} ", "int8 ")
    assert {*os.listdir()} == {llama.name, "int8"}
    assert all(str(tmp_path / "int8") in text for text in (str(report), report._repr_html_()))


def test_a_first_mistake_gets_one_line(llama, target, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", Mock())  # the command takes SIGTERM over
    nbutils.convert_checkpoint(llama, target)
    for source, into, cause in [
        (llama, target, "already exists and holds files"),
        (target, target.with_name("twice"), "already quantized.*load_quantized"),
    ]:
        with pytest.raises((ValueError, OSError), match=cause) as caught:
            nbutils.convert_checkpoint(source, into)
        assert caught.value._render_traceback_() == [str(caught.value)]
        capsys.readouterr()
        with pytest.raises(SystemExit, match="2"):
            main(["int8", str(source), str(into)])
        assert capsys.readouterr().err == f"nbutils: {caught.value}\n"


def test_a_disk_that_is_too_small_is_refused_at_once(llama, refuses, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    monkeypatch.delattr(tensor_files.Writer, "append")
    refuses(llama, "no space left on the disk for .*needs [0-9.]+ kB", OSError)


@pytest.mark.parametrize(
    ("fault", "cause"), [(OSError(errno.ENOSPC, "full"), "no space left"), (KeyboardInterrupt(), None)]
)
def test_a_fault_halfway(sharded, refuses, monkeypatch, fault, cause):
    append = tensor_files.Writer.append

    def failing(writer, name, block):
        if name.startswith(LAYER):
            raise fault
        append(writer, name, block)

    monkeypatch.setattr(tensor_files.Writer, "append", failing)
    refuses(sharded, cause, type(fault))


def signalled_halfway(source, target, number):
    code = f"""if True:
        import os, signal, sys
        from nbutils.__main__ import main
        from nbutils.checkpoint import job
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        job.write_config = lambda *_: signal.raise_signal({int(number)})
        sys.exit(main(sys.argv[1:]))
    """
    return python("-c", code, "int8", source, target, "--no-check")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_and_kill(llama, tmp_path, target, number):
    result = signalled_halfway(llama, target, number)
    assert result.returncode == 130 and "interrupted" in result.stderr and "Traceback" not in result.stderr
    assert list(tmp_path.iterdir()) == [llama]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGKILL")
def test_the_next_run_clears_what_a_killed_one_left(llama, tmp_path, target):
    signalled_halfway(llama, target, signal.SIGKILL)
    assert not target.exists() and len(list(tmp_path.glob(".*partial*"))) == 1
    nbutils.convert_checkpoint(llama, target)
    assert set(tmp_path.iterdir()) == {llama, target.parent}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(sharded, tmp_path, target, encoding):
    clean = contents(nbutils.convert_checkpoint(sharded, tmp_path / "clean").target)
    for file in (sharded / "config.json", sharded / INDEX):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    assert contents(nbutils.convert_checkpoint(sharded, target).target) == clean


def test_a_large_tensor_is_never_held_whole(llama, tmp_path, target):
    nbutils.convert_checkpoint(llama, tmp_path / "warm")
    edit_tensors(llama, lambda tensors: tensors.update({n: torch.ones(4096, 4096) for n in (LAYER, "other")}))
    tracemalloc.start()
    nbutils.convert_checkpoint(llama, target)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1e6 < peak < 4096 * 4096


def test_the_hub(sharded, tmp_path, target, monkeypatch):
    expected = contents(nbutils.convert_checkpoint(sharded, tmp_path / "local").target)
    for name in ("pytorch_model.bin", "consolidated.safetensors"):
        (sharded / name).write_text(name)
    with serving(sharded, tmp_path, monkeypatch) as hub:
        assert contents(nbutils.convert_checkpoint("some/llama", target).target) == expected
        assert set(hub.downloaded) == set(expected)

        hub.status = 403
        assert contents(nbutils.convert_checkpoint("some/llama", tmp_path / "cached").target) == expected
        with pytest.raises(FileNotFoundError, match="answered 403"):
            nbutils.convert_checkpoint("some/gated", tmp_path / "no")

        hub.status, hub.downloaded[:] = 200, []
        (sharded / INDEX).unlink()
        with pytest.raises(ValueError, match="no index to say which"):
            nbutils.convert_checkpoint("some/pickles", tmp_path / "no")
        hub.folder = target
        with pytest.raises(ValueError, match="already quantized"):
            nbutils.convert_checkpoint("some/int8", tmp_path / "no")
        assert all(name.endswith(".json") for name in hub.downloaded)


def test_a_shard_named_as_qwens(llama, tmp_path, target, refuses, monkeypatch):
    expected = contents(nbutils.convert_checkpoint(llama, tmp_path / "local").target)
    shard = shutil.copy(llama / "model.safetensors", llama / "model.safetensors-00001-of-00001.safetensors")
    refuses(llama, "two sets of weights")
    (llama / "model.safetensors").unlink()
    (llama / INDEX).write_text(json.dumps({"weight_map": {LAYER: shard.name}}))
    with serving(llama, tmp_path, monkeypatch):
        assert contents(nbutils.convert_checkpoint("some/llama", target).target) == expected


def test_the_command(llama, target):
    arguments = ["-m", "nbutils", "int8", llama, target, "--bits", "4", "--group-size", "64"]
    arguments += ["--plain-rounding", "--no-check"]
    result = python("-X", "importtime", *arguments)
    assert result.returncode == 0 and "Quantizing" in result.stderr
    for said in (
        LAYER,
        "12 layers to int4 in groups of 64",
        "96 inputs",
        "of the original's size",
        str(target),
    ):
        assert said in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numba" in imported and not imported & {"torch", "transformers", "openvino"}

    again = python(*arguments)
    assert (again.returncode, len(again.stderr.splitlines())) == (2, 1)


def test_names_stay_text_in_html(llama, target):
    edit_tensors(llama, lambda tensors: tensors.update({"<script>": torch.ones(2, 2)}))
    html = nbutils.convert_checkpoint(llama, target)._repr_html_()
    assert "&lt;script&gt;" in html and LAYER in html
