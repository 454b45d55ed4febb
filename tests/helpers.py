import contextlib
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import nbutils
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from nbutils.store.cache import cached
from packaging.requirements import Requirement
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

ROOT = Path(__file__).parents[1]
MINI = ROOT / "notebooks" / "mini_sana"
TRANSFORMERS = tuple(map(int, metadata.version("transformers").split(".")[:2]))
X = {"x": np.full((1, 8), 100, np.float32)}
Y = 1920.0
# OpenVINO 2026.4 can crash while it fuses two small linear layers.
NO_SNIPPETS = {"SNIPPETS_MODE": "DISABLE"}
SCALE = {"ACTIVATIONS_SCALE_FACTOR": "64"}


def overflowing_model():
    """Takes X to Y by way of 240,000."""
    x = ops.parameter([1, 8], np.float32, name="x")
    grown = ops.matmul(x, np.full((8, 8), 300, np.float32), False, False, name="grow")
    return ov.Model([ops.matmul(grown, np.full((8, 8), 0.001, np.float32), False, False, name="y")], [x])


def on_cpu_in_float32(sana):
    settings = {part: {"CPU": nbutils.FLOAT32} for part in sana.pipeline.components}
    nbutils.configure_pipeline(sana.pipeline, "CPU", settings)
    return sana


def python(*arguments, env=None, timeout=900):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        cwd=ROOT,
        env=os.environ | {"PYTHONUTF8": "1"} | (env or {}),
        timeout=timeout,
    )


def link_to_folder(link, folder):
    """Whether it worked: Windows allows links only to developers, and Wine makes none."""
    with contextlib.suppress(OSError):
        link.symlink_to(folder, target_is_directory=True)
    assert link.exists() or os.name == "nt"
    return link.exists()


def needed_by(extras):
    """Every requirement that these extras bring, at any depth."""
    found, waiting = set(), [Requirement(f"accelerator-notebooks[{extras}]")]
    while waiting:
        if (wanted := waiting.pop()) not in found:
            found.add(wanted)
            for needed in map(Requirement, metadata.requires(wanted.name) or []):
                if not needed.marker or any(
                    needed.marker.evaluate({"extra": e}) for e in {"", *wanted.extras}
                ):
                    waiting.append(needed)
    return found


def run_in_float32(model, inputs):
    return nbutils.compile_model(model, "CPU", {"CPU": nbutils.FLOAT32}, NO_SNIPPETS)(inputs)[0]


def convolution_stack(gain):
    """Convolution, GroupNorm and SiLU, twice. The norms cancel `gain`, so 1 gives a healthy twin."""
    rng = np.random.default_rng(0)
    y = x = ops.parameter([1, 16, 16, 16], np.float32, name="x")
    for _ in range(2):
        weight, bias = (
            np.float32(rng.normal(0, gain / 12, shape)) for shape in ((16, 16, 3, 3), (1, 16, 1, 1))
        )
        y = ops.add(ops.convolution(y, weight, [1, 1], [1, 1], [1, 1], [1, 1]), bias)
        y = ops.swish(ops.group_normalization(y, np.ones(16, np.float32), np.zeros(16, np.float32), 4, 1e-5))
    return ov.Model([y], [x])


def picture_like(seed):
    return {"x": np.random.default_rng(seed).standard_normal((1, 16, 16, 16), np.float32)}


def healthy_mini():
    """A converted mini Sana without the gain that train.py put into its attention."""

    def build(folder):
        shutil.copytree(MINI / "sana", folder, dirs_exist_ok=True)
        file = folder / "transformer" / "diffusion_pytorch_model.safetensors"
        weights = {name: w / 64 if ".attn1.norm_" in name else w for name, w in load_file(file).items()}
        save_file(weights, file, {"format": "pt"})

    return nbutils.convert_sana(cached("healthy", {}, build))  # one folder, so that it is converted once


def from_hub(load, *arguments):
    try:
        return load(*arguments)
    except OSError as error:
        pytest.skip(f"this needs the hub once: hf download {arguments[0]} ({type(error).__name__})")


def flan_t5(part, sentence):
    """The encoder or the decoder, and the sentence as the encoder's inputs."""
    folder = from_hub(nbutils.export_model, "google/flan-t5-small", "text2text-generation-with-past")
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(sentence).ids
    ids = np.pad(tokens, (0, 32 - len(tokens)))[None]
    model = ov.Core().read_model(folder / f"openvino_{part}_model.xml")
    return model, {"input_ids": ids, "attention_mask": np.int64(ids > 0)}


def rms_norm(x):
    mean = ops.reduce_mean(ops.power(x, np.float32(2)), np.array([-1]), keep_dims=True)
    return ops.multiply(x, ops.divide(np.float32(1), ops.sqrt(ops.add(mean, np.float32(1e-6)))))


def graph(build, shape=(1, 8)):
    x = ops.parameter(shape, np.float32, name="x")
    return ov.Model([build(x)], [x])
