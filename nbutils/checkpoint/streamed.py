"""Loads a model whose matrices stay in their files, so that its depth costs no memory."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from nbutils.checkpoint.denoising import Denoising
from nbutils.checkpoint.file_weight import FileWeight
from nbutils.checkpoint.lazy_tensors import LazyTensor
from nbutils.checkpoint.load import load_model
from nbutils.checkpoint.source import StoredModel
from nbutils.extras import explain_missing_extra
from nbutils.models.pytorch_model import quiet_libraries
from nbutils.pytorch.devices import torch_device
from nbutils.store.tensor_files import FLOATS, Tensor


class _InFile(LazyTensor):
    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        stored = self.stored
        if isinstance(stored, Tensor) and not (stored.shape[1:] and stored.nbytes and stored.dtype in FLOATS):
            return super().to(device, dtype)
        return FileWeight(stored, dtype or torch.float32)


def choose_device(name: str | torch.device) -> torch.device:
    """`"auto"` avoids HPU and MPS: each new shape is compiled there, or an operator may be missing."""
    device = torch_device(name)
    return torch.device("cpu") if name == "auto" and device.type in ("hpu", "mps") else device


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Two models get the same random numbers, as for a new head or for masking. The caller's are restored."""
    devices = [] if device.type == "cpu" else [device]
    with (
        torch.random.fork_rng(devices, device_type=device.type),
        torch.inference_mode(False),
        torch.no_grad(),
        quiet_libraries(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        if devices:
            torch.get_device_module(device).manual_seed(0)
        yield


def load_streamed(source: StoredModel, device: torch.device, dtype: torch.dtype = torch.float32) -> Any:
    if source.folder.is_pipeline or "_class_name" in source.folder.config:
        with explain_missing_extra("A diffusers model", "float16"):
            import_module("diffusers")  # first, so that `repeatable` hides its notices too
    with repeatable(device):
        model = load_model(source, _InFile, dtype).to(device)
        if source.folder.is_pipeline:
            model = Denoising(model, list(source.parts), device)
        elif hasattr(model, "set_experts_implementation"):
            model.set_experts_implementation("eager")  # which reads one expert at a time
        return model.requires_grad_(False)


def original_weights(model: Any) -> dict[str, FileWeight]:
    """By their names in the checkpoint."""
    weights = (weight for weight in model.parameters() if isinstance(weight, FileWeight))
    return {weight.stored.name: weight for weight in weights if isinstance(weight.stored, Tensor)}
