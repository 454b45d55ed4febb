"""Makes `torch.cuda`, `torch.hpu` and the other back ends that are absent answer as if they had a device.

Torch's own code still gets the true answers, because it would go on to call the missing driver.
"""

import os
import re
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack, nullcontext
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import psutil
import torch
from nbutils.audit.locations import caller_file, is_library
from nbutils.audit.patching import intercept, patch
from nbutils.audit.placement.device_alias import caller_is_torch

NAME = "nbutils stand-in"
# Libraries choose their code by these.
_A100 = {"major": 8, "minor": 0, "multi_processor_count": 108}
_A100 |= {"memory_clock_rate": 1_215_000, "memory_bus_width": 5120}


def nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Stream(nullcontext):
    """It is also an event, and the context that selects a device or a stream."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)
        self.record()

    def record(self, stream: Any = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: "_Stream") -> float:
        return (end.seconds - self.seconds) * 1e3

    synchronize = wait = wait_stream = wait_event = nothing


def _answers() -> dict[str, Any]:
    """What a back end's functions return, by a pattern for their names."""
    memory = psutil.virtual_memory().total
    return {
        "is_initialized|is_built|is_bf16_supported|is_macos(13)?_or_newer": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        r"current_device(_index)?|(max_)?memory_(allocated|reserved)|\w+_allocated_memory": 0,
        r"set_device(_index)?|init|synchronize|empty_cache|reset_\w+": None,
        "(manual_)?seed(_all)?|set_rng_state(_all)?": None,
        "range_push|range_pop|set_per_process_memory_fraction": None,
        "memory_stats": defaultdict(int),
        "get_device_name|memory_summary": NAME,
        "get_device_capability": (8, 0),
        "get_device_properties": SimpleNamespace(name=NAME, total_memory=memory, **_A100),
        "mem_get_info|get_memory_info": (memory, memory),
        "get_rng_state": torch.get_rng_state(),
        "get_rng_state_all": [torch.get_rng_state()],
        "current_accelerator": torch.device("cuda"),
        "current_stream|default_stream|stream|device": _Stream(),
    }


def _unless_torch_asks(answer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs) if caller_is_torch() else answer


def _is_available(kind: str, original: Callable[..., bool]) -> bool:
    """A library that saw all kinds would mix them, so it sees CUDA, and a Gaudi after Habana's import."""
    if caller_is_torch():
        return original()
    is_imported = kind == "hpu" and "habana_frameworks" in sys.modules
    return kind in ("cuda", "accelerator") or is_imported or not is_library(caller_file())


def _hpu_module() -> ModuleType:
    """Habana's has most of the functions of `torch.cuda`, which also give the answers for no device."""
    module = ModuleType("torch.hpu")
    names = filter(re.compile("|".join(_answers())).fullmatch, vars(torch.cuda))
    vars(module).update({name: getattr(torch.cuda, name) for name in names})
    vars(module).update(is_available=lambda: False, device_count=lambda: 0)
    vars(module).update(synchronize=nothing, random=module)
    return module


def _simulate(kind: str, claims_device: bool, cleanup: ExitStack) -> None:
    backend = getattr(torch, kind)
    parts = (
        getattr(torch.backends, kind, None),
        *(getattr(backend, name, None) for name in ("random", "nvtx")),
    )
    answers = _answers()
    for module in {backend, *filter(None, parts)}:
        for name in [name for name, value in vars(module).items() if callable(value)]:
            pattern = next((pattern for pattern in answers if re.fullmatch(pattern, name)), None)
            if name == "is_available" and claims_device:
                intercept(module, name, partial(_is_available, kind), cleanup)
            elif pattern and (claims_device or name != "device_count"):
                intercept(module, name, partial(_unless_torch_asks, answers[pattern]), cleanup)
    if kind != "accelerator":
        for name in ("Stream", "Event"):
            patch(backend, name, _Stream, cleanup)


def simulate_backends(present: Collection[str], cleanup: ExitStack) -> None:
    """With a real card, `is_available` tells the truth, so that the script chooses that card.

    A Mac is the exception, since a script that asks only for CUDA would choose its CPU.
    """
    claims_device = set(present) <= {"mps"}
    if not hasattr(torch, "hpu"):
        patch(torch, "hpu", _hpu_module(), cleanup)
    for kind in ("hpu", "cuda", "xpu", "mps", *([] if present else ["accelerator"])):
        if kind not in present:
            _simulate(kind, claims_device, cleanup)
    if claims_device:
        warnings.filterwarnings("ignore", "'pin_memory' argument is set as true")
        os.environ["USE_HUB_KERNELS"] = "NO"  # or transformers downloads kernels that need a real GPU
