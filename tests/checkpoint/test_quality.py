"""The quality check: its figures are those of stock transformers, and its verdict follows them."""

import json
import signal
import weakref
from unittest.mock import Mock

import nbutils
import numpy as np
import pytest
import torch
import transformers as tf
from nbutils.__main__ import main
from nbutils.checkpoint.file_weight import FileWeight
from nbutils.checkpoint.load import open_quantized
from nbutils.checkpoint.quality_report import QualityReport
from nbutils.checkpoint.samples import read_given
from nbutils.checkpoint.streamed import load_streamed

from tests.checkpoint.models import IDS, edit_tensors, outputs, relative_error, saved, sensitive

PLAIN = {"bits": 4, "plain_rounding": True}
TEXT = "Crème brûlée costs €5 at the café on the corner.\n\nIt’s served “très froid” – naïve guests object."


@pytest.fixture
def source(tmp_path):
    sensitive("untied llama", tmp_path / "source")
    return tmp_path / "source"


def test_the_figures_are_those_of_stock_transformers(source, target):
    ids = torch.randint(3, 100, (3, 40), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(40) < torch.tensor([[40], [25], [9]])
    inputs = {"input_ids": ids, "attention_mask": mask.long()}
    report = nbutils.convert_checkpoint(source, target, **PLAIN, inputs=inputs).quality
    with torch.no_grad():
        theirs, ours = (
            tf.AutoModelForCausalLM.from_pretrained(folder)(**inputs, labels=ids.where(mask, -100))
            for folder in (source, target)
        )
    p, q = (torch.distributions.Categorical(logits=run.logits[mask].double()) for run in (theirs, ours))
    assert report.kl_divergence == pytest.approx(
        torch.distributions.kl_divergence(p, q).mean().item(), rel=1e-3
    )
    assert report.same_top_token == (p.mode == q.mode).sum().item() / 74 < 1
    assert report.original_perplexity == pytest.approx(theirs.loss.exp().item(), rel=1e-4)
    assert report.quantized_perplexity == pytest.approx(ours.loss.exp().item(), rel=1e-4)
    assert report == nbutils.check_quantized(source, target, inputs)


@pytest.mark.parametrize(
    "kind", ["llama", "gpt2", "t5", "bert", "vit", "mixtral", "gpt-oss", "clip", "whisper", "llava"]
)
def test_a_model_in_its_files_computes_what_a_loaded_one_does(kind, tmp_path, target, monkeypatch):
    monkeypatch.setattr("nbutils.checkpoint.file_weight._CHUNK", 1000)
    saved(kind, tmp_path / "source")
    nbutils.convert_checkpoint(tmp_path / "source", target, embeddings=True, check=False)
    streamed = load_streamed(open_quantized(target, "A test"), torch.device("cpu"))
    assert relative_error(outputs(streamed), outputs(nbutils.load_quantized(target, device="cpu"))) < 1e-5


def test_no_more_than_one_matrix_is_in_memory(source, target, monkeypatch):
    alive, counts, read = weakref.WeakValueDictionary(), [], FileWeight.read

    def counting(weight, *rows):
        if rows:  # of the embedding
            return read(weight, *rows)
        alive[len(counts)] = result = read(weight)
        counts.append(len(alive))
        return result

    monkeypatch.setattr(FileWeight, "read", counting)
    assert nbutils.convert_checkpoint(source, target).quality.ok
    assert len(counts) >= 15 * 2 * 6 and max(counts) == 1


def test_another_model_gets_the_error_of_its_outputs(tmp_path, target):
    original = saved("vit", source := tmp_path / "source")
    report = nbutils.convert_checkpoint(source, target)
    assert report.quality.status == "not checked" and not report.quality.ok
    assert "Quality: not checked, because no inputs can be generated" in repr(report)

    tf.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(source)
    generated = nbutils.check_quantized(source, target)
    assert generated.ok and generated.kl_divergence is None and 0 < generated.relative_error < 0.02

    pixels = torch.randn(1, 3, 16, 16)
    actual, expected = (model(pixels).logits for model in (type(original).from_pretrained(target), original))
    given = nbutils.check_quantized(source, target, pixels)
    assert given.relative_error == pytest.approx(relative_error(actual, expected), rel=0.2)
    gap = (actual - expected).abs().max().item()
    for tolerance in (gap * 1.1, gap * 0.9):
        options = {"metric": lambda a, b: np.abs(a - b).max(), "tolerance": tolerance}
        assert nbutils.check_quantized(source, target, pixels, **options).ok == (tolerance > gap)


def test_layers_that_the_inputs_miss_are_named(tmp_path, target):
    saved("llava", tmp_path / "source")
    report = nbutils.convert_checkpoint(tmp_path / "source", target, inputs={"input_ids": IDS}).quality
    assert len(report.layers_not_run) == 14 and "NOT checked, as these inputs do not reach" in repr(report)


@pytest.mark.parametrize("factor", [-1, 1e38])
def test_a_spoiled_folder_is_bad(source, target, factor):
    assert "very close to the original" in repr(nbutils.convert_checkpoint(source, target))
    name = "model.layers.0.mlp.down_proj.weight_scale"
    edit_tensors(target, lambda tensors: tensors.update({name: tensors[name] * factor}))
    report = nbutils.check_quantized(source, target)
    assert report.status == "bad" and "PAST the limit of 0.15" in repr(report)
    json.dumps(report.as_json(), allow_nan=False)


def test_a_high_tolerance_does_not_improve_the_grade():
    report = QualityReport(tolerance=10, kl_divergence=3, judged_by=("kl_divergence",))
    assert report.ok and report.verdict().startswith("Quality: ruined.")


def test_the_commands_exit_status(source, llama, tmp_path, target, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", Mock())  # the command takes SIGTERM over

    def status(*arguments):
        capsys.readouterr()
        return main([*map(str, arguments)])

    assert status("int8", source, target, "--bits=4", "--plain-rounding", "--tolerance=0.001") == 1
    assert status("check", target, "--against", source, "--tolerance=0.001") == 1
    (text := tmp_path / "my text.txt").write_text("some words of mine")
    assert status("check", target, "--against", source, "--tolerance=5", "--inputs", text, "--json") == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == 18
    assert status("int8", llama, tmp_path / "no tokenizer") == 0
    assert status("check", tmp_path / "no tokenizer", "--against", llama) == 3
    for quantized, original, cause in [
        (source, target, "already quantized"),
        (source, source, "is not quantized"),
        (tmp_path / "no tokenizer", source, "was not made from this original"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            status("check", quantized, "--against", original)
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"inputs": {"input_ids": IDS + 1000}}, "ids from 1003 to 1018 do not fit an embedding"),
        ({"inputs": {"pixels": IDS}}, "fails on your inputs .*input_ids"),
        ({"inputs": " \n"}, "the text is empty"),
        ({"inputs": "missing.txt"}, "there is no file"),
        ({"inputs": "a" * 1_000_001}, "past the limit"),
        ({"inputs": "text", "check": False}, "turned off"),
        ({"metric": "cosine"}, "metric must be a function"),
        ({"tolerance": -1}, "zero or more"),
        ({"tolerance": 0}, "no layer of .* within the quality limit"),
        ({"calibration": "text"}, "calibration is for 4 bits"),
        ({"bits": 4, "calibration": "too short"}, "gives 9 tokens"),
        ({"bits": 4, "calibration": {"input_ids": IDS + 1000}}, "cannot calibrate on your inputs"),
    ],
)
def test_a_mistake_leaves_nothing(source, tmp_path, target, options, cause):
    short = {"inputs": "some words"} if options.get("check", True) else {}
    with pytest.raises((ValueError, TypeError), match=cause):
        nbutils.convert_checkpoint(source, target, **short | options)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_text_file_as_users_save_it(tmp_path, encoding):
    (file := tmp_path / "é.txt").write_bytes(f"{TEXT}\n".replace("\n", "\r\n").encode(encoding))
    assert read_given(file) == read_given(str(file)) == ([TEXT], [])


@pytest.mark.parametrize(("text", "encoding"), [("Это русский текст. ", "cp1251"), ("这是一段中文。", "gbk")])
def test_another_code_page_is_refused(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_text(text * 20, encoding=encoding)
    with pytest.raises(ValueError, match="not text in UTF-8"):
        read_given(tmp_path / "a.txt")
