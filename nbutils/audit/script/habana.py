"""Stands in for `habana_frameworks`, so that a script written for a Gaudi imports and runs without one."""

import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from nbutils.audit.locations import frames, is_library
from nbutils.audit.script.backends import nothing
from nbutils.errors import ExecutionError

_PACKAGE = "habana_frameworks"


class _FusedClipNorm:
    def __init__(self, weights: Iterable[torch.Tensor], max_norm: float) -> None:
        self.max_norm = max_norm

    def clip_norm(self, weights: Iterable[torch.Tensor]) -> torch.Tensor:
        return torch.nn.utils.clip_grad_norm_(weights, self.max_norm)


class _FusedSDPA:
    @staticmethod
    def apply(
        query: Any,
        key: Any,
        value: Any,
        mask: Any = None,
        dropout: float = 0.0,
        is_causal: bool = False,
        scale: Any = None,
        *_: Any,
    ) -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal, scale=scale
        )


_WITHOUT_EFFECT = (
    *("mark_step", "hpu_set_env", "hpu_set_inference_env", "hpu_initialize", "hpu_inference_initialize"),
    *("enable_dynamic_shape", "disable_dynamic_shape", "load_habana_module", "_get_device_type"),
)
_NAMES = dict.fromkeys(_WITHOUT_EFFECT, nothing) | {
    "is_lazy": lambda: False,
    "wrap_in_hpu_graph": lambda model, *args, **kwargs: model,
    "initialize_distributed_hpu": lambda *args, **kwargs: (1, -1, -1),
    "FusedAdamW": torch.optim.AdamW,
    "FusedSGD": torch.optim.SGD,
    "FusedAdagrad": torch.optim.Adagrad,
    "FusedClipNorm": _FusedClipNorm,
    "FusedSDPA": _FusedSDPA,
}


class _Module(ModuleType):
    """Any name can be imported. One that nothing here replaces raises when it is called."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in _NAMES:
            return _NAMES[name]
        if ".hpu" in self.__name__ and name in vars(torch.hpu):
            return getattr(torch.hpu, name)
        return _Module(f"{self.__name__}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise ExecutionError(f"the stand-in has no {self.__name__}: audit this script on a Gaudi")


class HabanaFinder:
    """It goes last on `sys.meta_path`, so an installed bridge is used where there is one."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name.partition(".")[0] != _PACKAGE:
            return None
        # A library that only looks for it must not conclude that this is a Gaudi.
        stack = [frame.f_code for frame in frames()]
        is_probe = len(stack) > 2 and stack[1].co_name == "find_spec" and is_library(stack[2].co_filename)
        return None if is_probe and _PACKAGE not in sys.modules else ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    exec_module = nothing
