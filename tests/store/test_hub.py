import socket

import huggingface_hub
import nbutils
import pytest
from nbutils.store import hub

from tests.mock_hub import serving

MODEL = {"config.json": "{}", "model.safetensors": "weights", "tokenizer.json": "{}"}
UNWANTED = {"pytorch_model.bin": "pickle", "modeling.py": "code", "onnx/config.json": "{}"}


@pytest.fixture
def served(tmp_path, monkeypatch):
    (tmp_path / "model" / "onnx").mkdir(parents=True)
    for name, text in (MODEL | UNWANTED).items():
        (tmp_path / "model" / name).write_text(text)
    with serving(tmp_path / "model", tmp_path, monkeypatch) as state:
        yield state


def test_it_takes_no_pickles_or_code_and_then_needs_no_hub(served, monkeypatch):
    folder = nbutils.fetch_model("some/model")
    assert {path.name: path.read_text() for path in folder.iterdir()} == MODEL
    served.status = 503
    assert nbutils.fetch_model("some/model") == folder
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert nbutils.fetch_model(" 'some/model' ") == folder
    with pytest.raises(FileNotFoundError, match=r"other/model is not .* HF_HUB_OFFLINE"):
        nbutils.fetch_model("other/model")


def test_a_download_that_was_cut_short_is_not_taken_for_the_model(served):
    (nbutils.fetch_model("some/model") / "model.safetensors").unlink()
    served.status = 503
    with pytest.raises(FileNotFoundError, match="answered 503"):
        nbutils.fetch_model("some/model")
    served.status = 200
    assert (nbutils.fetch_model("some/model") / "model.safetensors").exists()


def test_refusals(served, tmp_path):
    assert nbutils.fetch_model(str(served.folder)) == served.folder
    for name in ("", "no such/folder", tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match="not a folder or a hub id"):
            nbutils.fetch_model(name)
    (served.folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="pickled ones are not read"):
        nbutils.fetch_model("some/pickles")
    served.status = 401
    with pytest.raises(FileNotFoundError, match="hf auth login"):
        nbutils.fetch_model("some/gated")


@pytest.mark.usefixtures("served")
def test_a_hub_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(hub, "_PATIENCE", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(
            huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}"
        )
        with pytest.raises(FileNotFoundError, match="out of reach"):
            nbutils.fetch_model("some/model")
