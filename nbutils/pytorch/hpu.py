"""All calls that are specific to Gaudi. They follow Habana's documents and source, and are untested."""

import copy
import importlib
import importlib.util
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch

# wrap_in_hpu_graph records without setting the flag that is_current_stream_capturing reads.
is_in_graph = ContextVar("is_in_graph", default=False)


def _bridge(module: str) -> Any:
    return importlib.import_module(f"habana_frameworks.torch.{module}")


def register() -> None:
    """Makes `torch.hpu` exist, where Habana's bridge is installed."""
    if not hasattr(torch, "hpu") and importlib.util.find_spec("habana_frameworks"):
        _bridge("core")


def is_lazy() -> bool:
    return _bridge("utils.internal").is_lazy()


def mark_step() -> None:
    if is_lazy():  # in eager mode it does nothing but warn
        _bridge("core").mark_step()


def synchronize() -> None:
    mark_step()
    torch.hpu.synchronize()  # it takes no device: a process holds one card


def compilations() -> int | None:
    synchronize()  # graphs are compiled on other threads
    metric = _bridge("hpu.metrics").metric_global("graph_compilation")
    return None if metric is None else dict(metric.stats())["TotalNumber"]


def with_graphs(model: torch.nn.Module) -> tuple[torch.nn.Module, str]:
    if not is_lazy():
        return torch.compile(model, backend="hpu_backend"), "eager, compiled with hpu_backend"
    wrapped = copy.copy(model)  # because the wrapper replaces the forward of the module that it is given
    forward = wrapped.forward

    @wraps(forward)  # the wrapper reads its signature
    def flagged_forward(*args: Any, **kwargs: Any) -> Any:
        token = is_in_graph.set(True)
        try:
            return forward(*args, **kwargs)
        finally:
            is_in_graph.reset(token)

    wrapped.forward = flagged_forward
    return _bridge("hpu").wrap_in_hpu_graph(wrapped), "lazy, with HPU graphs"
