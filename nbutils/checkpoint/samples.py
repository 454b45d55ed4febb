"""The inputs of calibration and of the quality check: our text, the user's text, or model inputs."""

import math
import os
from importlib.resources import files
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
from nbutils.errors import InputError
from nbutils.models.arguments import argument_names
from nbutils.models.input_source import InputSource, generated_from
from nbutils.models.pytorch_inputs import Sample, as_samples
from nbutils.models.pytorch_samples import SampleBuilder, generate_inputs
from nbutils.store.names import as_path

Given = tuple[list[str], list[Sample]]  # the user's texts, and the user's other inputs
_WINDOW = 256  # tokens
_BATCH_WIDTH = 4096  # batch size times hidden size, so that a wider model gets smaller batches
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # given every code page, the detection often guesses wrong
_MOST_CHARACTERS, _FEWEST_TOKENS = 1_000_000, 1024
_MOST_CHECK_WINDOWS, _MOST_CALIBRATION_WINDOWS = 32, 128


def _read_text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"there is no file {path.absolute()}")
    if path.stat().st_size > 4 * _MOST_CHARACTERS:
        raise InputError(f"{path} is past the limit of {_MOST_CHARACTERS:,} characters; give a part of it")
    if (text := charset_normalizer.from_path(path, cp_isolation=_ENCODINGS).best()) is None:
        raise InputError(f"{path} is not text in UTF-8; save it as UTF-8, or give an .npz file of inputs")
    return str(text)


def _our_text(name: str) -> str:
    return (files("nbutils.checkpoint") / "texts" / name).read_text(encoding="utf-8")


def read_given(given: Any) -> Given:
    """A string is text, unless it is the name of a file."""
    texts, others = [], []
    for item in [] if given is None else given if isinstance(given, list) and given else [given]:
        is_name = isinstance(item, str) and "\n" not in item and item.lower().endswith((".txt", ".npz"))
        if is_name or isinstance(item, os.PathLike) or (isinstance(item, str) and os.path.isfile(item)):
            item = as_path(item) if as_path(item).suffix.lower() == ".npz" else _read_text(as_path(item))
        if isinstance(item, str):
            texts.append("\n".join(item.splitlines()).strip())
        else:
            others += as_samples(item)
    if texts and not any(texts):
        raise InputError("the text is empty")
    if sum(map(len, texts)) > _MOST_CHARACTERS:
        raise InputError(f"the text is past the limit of {_MOST_CHARACTERS:,} characters; give a part of it")
    return list(filter(None, texts)), others


def _windows(builder: SampleBuilder, texts: list[str], most: int) -> list[list[int]]:
    """Each has the tokenizer's special tokens. Of too many, it takes some from all parts of the text."""
    if not (builder.tokens and "input_ids" in builder.names):
        raise InputError(f"text needs a text model with a tokenizer, and {builder.generator.folder} has none")
    tokenizer, windows = builder.generator.tokenizer, []
    framed, bare = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (True, False))
    start = max(index for index in range(len(framed)) if framed[index : index + len(bare)] == bare)
    before, after = framed[:start], framed[start + len(bare) :]
    size = min(_WINDOW, max(map(len, builder.tokens))) - len(before) - len(after)
    for ids in tokenizer(texts, add_special_tokens=False)["input_ids"]:
        parts = [ids[index : index + size] for index in range(0, max(1, len(ids) - size + 1), size)]
        windows += [before + part + after for part in parts]
    return [windows[index] for index in np.linspace(0, len(windows) - 1, min(most, len(windows)), dtype=int)]


def continues_text(model: Any) -> bool:
    names = argument_names(model)
    return "input_ids" in names and "decoder_input_ids" not in names and model.can_generate()


def check_samples(model: Any, folder: Path, given: Given) -> tuple[list[Sample], InputSource]:
    texts, samples = given
    if samples and not texts:
        return samples, InputSource()
    builder = SampleBuilder(model, folder)
    if not (texts or (builder.tokens and continues_text(model))):
        parts, source = generate_inputs(model, folder)
        return [sample for part in parts.values() for sample in part], source
    windows = _windows(builder, texts or [_our_text("check.txt")], _MOST_CHECK_WINDOWS if texts else 6)
    samples = samples + as_samples([builder.text(window) for window in windows])
    if texts:
        return samples, InputSource()
    media = list(filter(builder.runs, as_samples(builder.with_media()))) if builder.media else []
    return samples + media, generated_from("sample text", builder.origin if media else "")


def calibration_samples(model: Any, folder: Path, given: Given) -> tuple[list[Sample], str]:
    """With a description. There are none for a model that needs more than text, unless the user gave some."""
    texts, samples = given
    if samples and not texts:
        return samples, "your inputs"
    builder = SampleBuilder(model, folder)
    if not (texts or (builder.tokens and "input_ids" in builder.names)):
        return [], ""
    text = "\n\n".join(texts) or _our_text("calibration.txt")
    windows = _windows(builder, [text], _MOST_CALIBRATION_WINDOWS if texts else 32)
    if (count := sum(map(len, windows))) < _FEWEST_TOKENS and texts:
        raise InputError(
            f"the calibration text gives {count:,} tokens, and fewer than {_FEWEST_TOKENS:,} make a model "
            "worse; give more, or leave it out for ours"
        )
    hidden_size = getattr(model.config.get_text_config(), "hidden_size", _BATCH_WIDTH)
    step = min(8, math.ceil(_BATCH_WIDTH / hidden_size))
    batches = [builder.text(*windows[start : start + step]) for start in range(0, len(windows), step)]
    if not (texts or builder.runs(as_samples(builder.text(windows[0][:8]))[0])):
        return [], ""
    return as_samples(batches) + samples, f"{count:,} tokens of {'your' if texts else 'sample'} text"
