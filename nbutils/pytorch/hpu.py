"""Every call that is particular to Gaudi. It follows Habana's documents and source, and is untested."""

import copy
import importlib
import importlib.util
import os

import torch


def register() -> None:
    """Makes `torch.hpu` exist, where Habana's bridge is installed."""
    if not hasattr(torch, "hpu") and importlib.util.find_spec("habana_frameworks"):
        importlib.import_module("habana_frameworks.torch.core")


def is_lazy() -> bool:
    return os.environ.get("PT_HPU_LAZY_MODE", "0").strip() == "1"


def synchronize() -> None:
    if is_lazy():  # queued operations do not start until the step is marked
        importlib.import_module("habana_frameworks.torch.core").mark_step()
    torch.hpu.synchronize()  # it takes no device: a process holds one card


def with_graphs(model: torch.nn.Module) -> tuple[torch.nn.Module, str]:
    if not is_lazy():
        return torch.compile(model, backend="hpu_backend"), "eager, compiled with hpu_backend"
    bridge = importlib.import_module("habana_frameworks.torch.hpu")
    # A shallow copy, because the wrapper replaces the forward of the module that it is given.
    return bridge.wrap_in_hpu_graph(copy.copy(model)), "lazy, with HPU graphs"
