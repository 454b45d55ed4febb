"""Decides whether a model is checked as PyTorch or as OpenVINO."""

import os
import re
import sys
from pathlib import Path

from nbutils.errors import InputError, InputTypeError
from nbutils.extras import explain_missing_extra
from nbutils.store.folders import file_sizes, is_export
from nbutils.store.names import as_path, locate

RUNTIMES = ("auto", "pytorch", "openvino")
_AS_OPENVINO = 'check it with runtime="openvino"'


def is_file(source: str | os.PathLike[str]) -> bool:
    path = as_path(source)
    return os.path.isfile(path) or (path.suffix.lower() in (".xml", ".onnx") and not os.path.isdir(path))


def _why_not_pytorch(source: str | os.PathLike[str], others: str) -> str:
    if is_file(source):
        if as_path(source).suffix.lower() in (".xml", ".onnx"):
            return f"is a file for OpenVINO; {_AS_OPENVINO}"
        return "is a file; give the folder with its config.json, or load it and give the module"
    if isinstance(found := locate(source, others), Path):
        files = file_sizes(found)
    else:
        with explain_missing_extra("Checking a hub id", "float16"):
            from nbutils.store.hub import known_files, look_up
        files = dict(known_files(look_up(found)))
    if "model_index.json" in files and not is_export(files):
        return "is a whole pipeline, so give the folder of one part, such as its vae"
    return f"is an OpenVINO export; {_AS_OPENVINO}" if is_export(files) else ""


def is_pytorch(model: object, runtime: str, device: str | None = None) -> bool:
    """`"auto"` takes a model as what it is stored as, unless it is a pipeline or `device` is OpenVINO's."""
    if runtime not in RUNTIMES:
        raise InputError(f"runtime must be 'auto', 'pytorch' or 'openvino', not {runtime!r}")
    if runtime == "openvino":
        return False
    if not isinstance(model, str | os.PathLike):
        is_module = "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)
        if not is_module and (runtime == "pytorch" or not type(model).__module__.startswith("openvino")):
            others = ", an ov.Model, a file" if runtime == "auto" else ""
            raise InputTypeError(
                f"model must be a torch.nn.Module{others}, a folder or a hub id, not {type(model).__name__}"
            )
        return is_module
    if runtime == "auto" and device and not re.fullmatch(r"(cpu|(?i:cuda|xpu|mps|hpu))(:\d+)?", device):
        return False
    others = ", nor an .xml or .onnx file" if runtime == "auto" else ""
    if (reason := _why_not_pytorch(model, others)) and runtime == "pytorch":
        raise InputError(f"PyTorch needs a transformers or diffusers model, and {model} {reason}")
    return not reason
