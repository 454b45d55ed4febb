"""Runs optimum's command line in a subprocess, and fails if the export uses a weight that the files lack."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from diffusers import ModelMixin
from nbutils.openvino.graph import is_float, kind
from optimum.commands.optimum_cli import main
from transformers import PreTrainedModel

_ORIGINALS = {base: vars(base)["from_pretrained"].__func__ for base in (PreTrainedModel, ModelMixin)}
_missing: list[str] = []  # a message for each missing weight


def _from_pretrained(cls: type, *arguments: Any, **options: Any) -> Any:
    """Fills missing weights with NaN, so that the export shows whether it uses any of them."""
    load = next(load for base, load in _ORIGINALS.items() if issubclass(cls, base))
    model, info = load(cls, *arguments, **options | {"output_loading_info": True})
    for key, tensor in model.state_dict().items():
        if key in info["missing_keys"] and tensor.is_floating_point():
            _missing.append(f"it lacks weights of {cls.__name__}, such as {key}")
            if tensor.is_meta:  # diffusers allocates no memory for it, so the export cannot succeed
                sys.exit(_missing[-1])
            tensor.fill_(np.nan)
    return (model, info) if options.get("output_loading_info") else model


def _has_nan(xml: Path) -> bool:
    nodes = ov.Core().read_model(xml).get_ops()
    floats = [node for node in nodes if kind(node) == "Constant" and is_float(node.output(0))]
    return any(np.isnan(node.get_data(dtype=np.float32, copy=True)).any() for node in floats)


if __name__ == "__main__":
    for base in _ORIGINALS:
        base.from_pretrained = classmethod(_from_pretrained)
    main()
    if _missing and any(map(_has_nan, Path(sys.argv[-1]).rglob("*.xml"))):
        sys.exit(_missing[0])
