"""Chooses whether a model is checked as PyTorch or as OpenVINO, and imports only that framework."""

import os
import re
import sys
from typing import TYPE_CHECKING, Any, TypeAlias

from nbutils.errors import InputError, InputTypeError
from nbutils.extras import explain_missing_extra
from nbutils.float16.options import Options
from nbutils.models.folder import open_model
from nbutils.models.kinds import EXPORTABLE, GRAPHS, TRANSFORMERS, Kind, refusal
from nbutils.store.names import Name, as_path

if TYPE_CHECKING:
    from nbutils.float16.openvino.backend import OpenVINOBackend
    from nbutils.float16.pytorch.backend import PyTorchBackend

Backend: TypeAlias = "OpenVINOBackend | PyTorchBackend"
_PYTORCH = (*TRANSFORMERS, Kind.DIFFUSERS_MODEL)
_TOOLS = {
    "auto": ("The float16 check", (*GRAPHS, *_PYTORCH, Kind.DIFFUSERS_PIPELINE)),
    "pytorch": ("The PyTorch check", _PYTORCH),
    "openvino": ("The OpenVINO check", (*GRAPHS, *EXPORTABLE)),
}
_GRAPH_SUFFIXES = {".xml": Kind.OPENVINO, ".onnx": Kind.ONNX}
_TORCH_DEVICE = re.compile(r"(cpu|(?i:cuda|xpu|mps|hpu))(:\d+)?")


def is_model_file(source: Name) -> bool:
    path = as_path(source)
    return os.path.isfile(path) or (path.suffix.lower() in _GRAPH_SUFFIXES and not os.path.isdir(path))


def _open(model: Any, runtime: str) -> tuple[Any, bool]:
    """The model, its file or its folder, and whether it is checked as PyTorch."""
    tool, accepted = _TOOLS[runtime]
    if not isinstance(model, str | os.PathLike):
        if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
            return model, runtime != "openvino"
        if runtime == "openvino" or (runtime == "auto" and type(model).__module__.startswith("openvino")):
            return model, False
        others = ", an ov.Model, a file" if runtime == "auto" else ""
        raise InputTypeError(
            f"model must be a torch.nn.Module{others}, a folder or a hub id, not {type(model).__name__}"
        )
    if is_model_file(model):
        if runtime != "pytorch":
            return model, False
        if kind := _GRAPH_SUFFIXES.get(as_path(model).suffix.lower()):
            raise refusal(tool, str(model), kind)
        raise InputError(f"{model} is a file; give the folder with its config.json, or the loaded module")
    folder = open_model(model, tool, accepted, "" if runtime == "pytorch" else ", nor an .xml or .onnx file")
    return folder, runtime != "openvino" and folder.kind in _PYTORCH


def open_backend(model: Any, inputs: Any, options: Options) -> Backend:
    """`"auto"` follows the model's format. A pipeline, or one of OpenVINO's devices, means OpenVINO."""
    is_openvino_device = options.device and not _TORCH_DEVICE.fullmatch(options.device)
    source, is_pytorch = _open(
        model, "openvino" if options.runtime == "auto" and is_openvino_device else options.runtime
    )
    with explain_missing_extra("The float16 check", "float16" if is_pytorch else None):
        if is_pytorch:
            from nbutils.float16.pytorch.backend import PyTorchBackend

            return PyTorchBackend(source, inputs, options)
        from nbutils.float16.openvino.backend import OpenVINOBackend

        return OpenVINOBackend(source, inputs, options)
