import contextlib
import json

import nbutils
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from nbutils.results import schema
from nbutils.results.load import to_frame

from tests.helpers import ROOT
from tests.results.samples import peft_checkout, peft_result, write


def test_old_and_new_files_of_any_task_share_a_table(tmp_path):
    pictures = peft_result(last={"test dino_similarity": 0.7, "drift": 0.2, "seed": 5, "sample": "text"})
    maths = peft_result(last={"test accuracy": 0.0, "forgetting": 0.05})
    frame = nbutils.load_results(write(tmp_path, peft_result(old=True), maths, pictures))
    for column, value in {
        "accelerator": "Card A",
        "accelerator_memory_max": 3e9,
        "accelerator_memory_reserved_avg": 1e9,
        "accelerator_memory_reserved_99th": 2e9,
        "train_time": 10,
        "train_loss": 1,
        "valid_accuracy": 0.25,
        "tokens_per_sec": 9,
        "learning_rate": 0.001,
        "dataset": "sums",
        "seed": 0,
    }.items():
        assert list(frame[column]) == [value] * 3
    assert frame.test_accuracy.dropna().to_dict() == {0: 0.5, 1: 0}
    assert frame.forgetting.dropna().to_dict() == {1: 0.05}
    assert (frame.drift[2], frame.metric_seed[2], frame["sample"][2]) == (0.2, 5, "text")
    assert "metric_train_time" not in frame  # PEFT's is that of the last few steps


def test_text_among_numbers_is_named_and_the_numbers_stay(tmp_path):
    write(tmp_path, *(peft_result(last={"score": score}) for score in (0.5, [0.25], "n/a", [1, 2])))
    with pytest.warns(UserWarning, match=r"score .* for 2 .* 'n/a' in .*2\.json") as caught:
        scores = nbutils.load_results(tmp_path).score
    assert len(caught) == 1 and scores.dtype == float and scores.dropna().to_dict() == {0: 0.5, 1: 0.25}


def test_missing_stays_missing(tmp_path):
    bare = {"run_info": {"experiment_name": "bare"}, "train_info": {"status": "failed"}}
    diverged = peft_result(last={"train loss": float("nan")}, accelerator_memory_max=None, file_size=99999999)
    frame = nbutils.load_results(write(tmp_path, bare, diverged))
    figures = frame[["train_loss", "accelerator_memory_max", "file_size"]]
    assert figures.isna().all(axis=None) and all(figures.dtypes == "float64")
    assert pd.isna(frame.accelerator[0]) and list(frame.status) == ["failed", "success"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_any_saved_form_reads_the_same(tmp_path, encoding):
    record = peft_result("größe/模型")
    text = json.dumps(record, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    text = text.replace('"r": 8', '"r": 8.0')
    (write(tmp_path, record) / "SAVED.JSON").write_bytes(text.encode(encoding))
    frame = nbutils.load_results(tmp_path).drop(columns="path")
    assert len(frame) == 2 and len(frame.drop_duplicates()) == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b'{"run_info": {', "not valid JSON.*line 1"),
        (b'{"a": "\xe9"}', "not UTF-8"),
        (b"[]", "not a JSON object"),
        (b"[" * 100_000, "nested too deeply"),
        ({"r": 8}, "no run_info"),
        ({"run_info": {}, "train_info": {}}, "no run_info.experiment_name"),
        (peft_result(train_time="10 s"), "train_info.train_time should be a number, not '10 s'"),
        (peft_result(metrics=[3]), r"metrics\[0\] should be an object"),
        (peft_result() | {"format_version": 2}, "format version 2"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    content = content if isinstance(content, bytes) else json.dumps(content).encode()
    (write(tmp_path, peft_result()) / "bad.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"bad.json: .*{cause}"):
        nbutils.load_results(tmp_path)
    with pytest.warns(UserWarning, match=f"bad.json: .*{cause}"):
        assert len(nbutils.load_results(tmp_path, skip_bad=True)) == 1


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("my rnus/0.json", r"at '.+my rnus.0.json'; did you mean '.+my runs.0.json'\?"),
        (r"my\ runs", "no file or folder"),
        ("“my runs”", "did you mean '.+my runs'"),
        ("absent", "at '.+absent'; give the path"),
        (" ", "at ''; give the path"),
        ("~typo/runs", "give the path"),
        ("long" * 100, "give the path"),
        (" 'https://github.com/huggingface/peft' ", "web address.*git clone"),
        ("github.com/huggingface/peft/tree/main", "web address"),
        ("git@github.com:huggingface/peft.git", "web address"),
    ],
    ids=range(10),
)
def test_a_mistyped_path_gets_its_cause_and_cure(tmp_path, monkeypatch, typed, message):
    monkeypatch.chdir(write(tmp_path / "my runs", peft_result()).parent)
    with pytest.raises(FileNotFoundError, match=message):
        nbutils.load_results(typed, skip_bad=True)


def test_bad_paths(tmp_path):
    with pytest.raises(ValueError, match=r"no \.json files"):
        nbutils.load_results(tmp_path)
    with pytest.raises(TypeError, match=r"\*paths"):
        nbutils.load_results([tmp_path])
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(schema.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="over 100 MB"):
        nbutils.load_results(tmp_path, skip_bad=True)


@pytest.mark.filterwarnings("error")
def test_a_tree_of_pefts_results_gives_each_once(tmp_path):
    checkout = peft_checkout(tmp_path / "my code" / "peft")
    comparison = checkout / "method_comparison"
    for paths in (
        [checkout.parent],
        [f' "{checkout}/" '],
        [comparison],
        [comparison / "maths", comparison],
    ):
        assert list(nbutils.load_results(*paths).dataset) == ["sums"] * 3 + ["cats"] * 2
    assert len(nbutils.load_results((comparison / "maths").rename(tmp_path / "copied"))) == 3


def test_format_version_1_opens():
    (run,) = nbutils.load_results(ROOT / "tests" / "results" / "version_1.json").itertuples()
    assert (run.experiment_name, run.model_id, run.dataset, run.seed) == ("LoRA", "org/tiny", "digits", 3)
    assert (run.status, run.peft_type, run.memory_kind) == ("success", "LORA", "process memory")
    assert (run.test_accuracy, run.train_time, run.learning_rate) == (0.75, 1.5, 0.01)
    assert run.accelerator_memory_max >= run.accelerator_memory_reserved_99th > 0


def _places(record):
    for key, value in record.items():
        yield record, key
        if isinstance(value, dict):
            yield from _places(value)


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data(), ANY_JSON)
def test_any_value_anywhere_loads_or_is_refused(data, value):
    record = peft_result()
    parent, key = data.draw(st.sampled_from(list(_places(record))))
    parent[key] = value
    rows = [schema.to_row(peft_result())]
    with contextlib.suppress(ValueError):
        rows.append(schema.to_row(record))
    assert all(map(pd.api.types.is_numeric_dtype, to_frame(rows)[list(schema.NUMBERS)].dtypes))
