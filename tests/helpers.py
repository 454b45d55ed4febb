import os
import subprocess
import sys
from pathlib import Path

import nbutils
import numpy as np
import openvino as ov
import openvino.opset13 as ops

ROOT = Path(__file__).parents[1]
MINI = ROOT / "notebooks" / "mini_sana"
X = {"x": np.full((1, 8), 100, np.float32)}
Y = 1920.0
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


def run_under_nbval(notebook, **variables):
    options = ["--nbval-lax", "--nbval-current-env", "--nbval-cell-timeout=300", "-x", "-q"]
    result = python("-m", "pytest", *options, notebook, env={"NBUTILS_MODEL": "mini", **variables})
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
