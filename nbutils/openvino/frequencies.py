"""Restores a diffusion model's timestep frequencies, which are rounded when it is saved in float16.

The table is multiplied by up to 999 before a sine, so its rounding error grows by the same factor.
"""

import math
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from nbutils.openvino.graph import kind, plain_constant, users
from nbutils.store.writing import atomic_write

_LONGEST_PERIOD = 10_000


def restore_frequencies(model: ov.Model) -> int:
    """Returns how many tables were replaced. The exact table must round to the stored values."""
    restored = 0
    for product in model.get_ops():
        for factor in product.inputs() if kind(product) == "Multiply" else []:
            source = factor.get_source_output()
            stored = plain_constant(source) if kind(source.node) == "Convert" else None
            if stored is None or stored.size < 2 or "Sin" not in map(kind, users(product)):
                continue
            for steps in (stored.size, stored.size - 1):  # diffusers' downscale_freq_shift is 0 or 1
                exponents = -math.log(_LONGEST_PERIOD) * np.arange(stored.size, dtype=np.float32) / steps
                exact = np.exp(exponents).reshape(stored.shape)
                if np.allclose(exact, stored, rtol=2**-10, atol=0):
                    factor.replace_source_output(ops.constant(exact).output(0))
                    restored += 1
                    break
    return restored


def restore_frequencies_in(xml: Path) -> None:
    model = ov.Core().read_model(xml)
    if restore_frequencies(model):
        with atomic_write(xml) as unfinished:
            ov.save_model(model, unfinished, compress_to_fp16=False)
            del model  # Windows cannot replace a file that is still mapped
