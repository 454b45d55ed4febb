"""Loads Gemma, three quarters of Sana's weights, in as little memory as possible."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from nbutils.openvino.devices import resolve_device
from nbutils.openvino.pipelines import saved_model
from openvino.op.util import Variable, VariableInfo


def _keep_weights_in_float16(model: ov.Model) -> None:
    """Adds a counter that nothing reads.

    Computing in float32, the CPU plugin widens every weight to float32, unless the model
    looks like a language model: one with attention and a state. This saves Gemma 4 GB.
    """
    info = VariableInfo()
    info.variable_id, info.data_shape, info.data_type = "calls", ov.PartialShape([1]), ov.Type.f32
    counter, one = Variable(info), np.ones(1, np.float32)
    model.add_sinks([ops.assign(ops.add(ops.read_value(ops.constant(one), counter), one), counter)])
    model.add_variables([counter])


@contextmanager
def temporary_model(part: Any) -> Iterator[None]:
    """Gives the part a fresh model to compile, and drops it afterwards.

    The pipeline's own model is a memory-mapped file, which uses no memory until it is read.
    """
    with patch.object(part, "model", saved_model(part)):
        if resolve_device(part._device)[0] == "CPU":
            _keep_weights_in_float16(part.model)
        yield
