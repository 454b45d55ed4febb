"""Decides whether a model is checked as PyTorch or as OpenVINO."""

import os
import re
import sys
from pathlib import Path

from nbutils.extras import naming_missing_extra
from nbutils.store.folders import file_sizes, is_export
from nbutils.store.names import as_path, locate

RUNTIMES = ("auto", "pytorch", "openvino")


def is_file(source: str | os.PathLike[str]) -> bool:
    path = as_path(source)
    return path.is_file() or (path.suffix.lower() in (".xml", ".onnx") and not path.is_dir())


def _why_not_pytorch(source: str | os.PathLike[str]) -> str:
    if is_file(source):
        return "is a file"
    if isinstance(found := locate(source, ", nor an .xml or .onnx file"), Path):
        files = file_sizes(found)
    else:
        with naming_missing_extra("Checking a hub id", "float16"):
            from nbutils.store.hub import known_files, look_up
        files = dict(known_files(look_up(found)))
    if "model_index.json" in files and not is_export(files):
        return "is a whole pipeline, so give the folder of one part, such as its vae"
    return "is an OpenVINO export" * is_export(files)


def is_pytorch(model: object, runtime: str, device: str | None = None) -> bool:
    """`"auto"` takes a model as what it is stored as, unless it is a pipeline or `device` is OpenVINO's."""
    if runtime not in RUNTIMES:
        raise ValueError(f"runtime must be 'auto', 'pytorch' or 'openvino', not {runtime!r}")
    if runtime == "openvino":
        return False
    if not isinstance(model, str | os.PathLike):
        is_module = "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)
        if not is_module and (runtime == "pytorch" or not type(model).__module__.startswith("openvino")):
            others = ", an ov.Model, a file" * (runtime == "auto")
            raise TypeError(
                f"model must be a torch.nn.Module{others}, a folder or a hub id, not {type(model).__name__}"
            )
        return is_module
    if runtime == "auto" and device and not re.fullmatch(r"(cpu|(?i:cuda|xpu|mps|hpu))(:\d+)?", device):
        return False
    if (reason := _why_not_pytorch(model)) and runtime == "pytorch":
        raise ValueError(f"PyTorch needs a transformers or diffusers model, and {model} {reason}")
    return not reason
