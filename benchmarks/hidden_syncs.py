"""Compares the audit's rules for syncs with torch's profiler, over torch's own samples for every operator.

Usage: python benchmarks/hidden_syncs.py [cuda]. It needs `pip install expecttest`, and takes a few minutes.
On CUDA, a sync is a wait in the driver. On the CPU it is a read of a scalar inside an operation, which
also lists kernels that only the CPU has.
"""

import sys
import warnings
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from nbutils.audit.placement import stand_in
from nbutils.audit.placement.rules import traffic
from nbutils.pytorch.tracing import Tracer, tensors_in
from nbutils.report import text_table
from nbutils.torch_internals import pytree
from torch.profiler import profile, record_function
from torch.testing._internal.common_methods_invocations import op_db

SAMPLES = 10  # of each operator


class Labelled(Tracer):
    """Marks each operation for the profiler, and notes whether the audit would report it."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device, self.calls = device, list[tuple[str, bool]]()

    def compute(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.calls.append((str(op), False))
        with record_function(f"call {len(self.calls) - 1}"):
            result = op(*args, **kwargs)
        seen = args, kwargs, result
        if self.device == "cpu":
            seen = pytree.tree_map_only(torch.Tensor, stand_in.wrap, seen)
        self.calls[-1] = str(op), any(nbytes for _, _, nbytes in traffic(op, *seen))
        return result


def run(operator: Any, samples: list[Any]) -> None:
    for sample in samples:
        with suppress(Exception):  # some samples do not suit the device or the dtype
            results = tensors_in([operator(sample.input, *sample.args, **sample.kwargs)])
            results = [result for result in results if result.requires_grad]
            torch.autograd.backward(results, [torch.ones_like(result) for result in results])


def compare(operator: Any, device: str) -> list[tuple[str, bool, bool]]:
    """For each call: its name, whether the audit reports it, and whether the profiler saw it wait."""
    dtypes = [dtype for dtype in (torch.float32, torch.int64) if dtype in operator.supported_dtypes(device)]
    if not dtypes or operator.name.startswith(("sparse", "to_sparse", "jiterator")):
        return []
    needs_gradient = operator.supports_autograd and dtypes[0].is_floating_point
    samples = list(islice(operator.sample_inputs(device, dtypes[0], requires_grad=needs_gradient), 60))
    samples = samples[:: max(1, len(samples) // SAMPLES)]
    run(operator, samples)  # the first call may load a library
    with profile() as profiler, Labelled(device) as mode:
        run(operator, samples)
    waited = set()
    for event in profiler.events():
        if "Synchronize" in event.name if device == "cuda" else event.name == "aten::_local_scalar_dense":
            while event and not event.name.startswith("call "):
                event = event.cpu_parent
            waited.add(event and int(event.name.removeprefix("call ")))
    return [(name, reported, index in waited) for index, (name, reported) in enumerate(mode.calls)]


def main(device: str = "cpu") -> None:
    warnings.simplefilter("ignore")
    torch.autograd.set_multithreading_enabled(False)
    calls = Counter(call for operator in op_db for call in compare(operator, device))
    names = sorted({name for name, _, _ in calls})
    print(f"{calls.total():,} calls of {len(names)} operations, on {device} with torch {torch.__version__}")
    rows: list[tuple[str, ...]] = [
        ("operation", "waits, reported", "waits, NOT reported", "reported, did not wait")
    ]
    for name in names:
        counts = calls[name, True, True], calls[name, False, True], calls[name, True, False]
        rows += [(name, *map(str, counts))] if any(counts) else []
    print(text_table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
