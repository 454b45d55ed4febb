"""`audit_shapes`: runs a model over batches, and counts what a static compiler would compile for each."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from nbutils.audit.call import Call, Run, own_copy
from nbutils.audit.shapes.buckets import DEFAULT_BUCKETS
from nbutils.audit.shapes.counter import ShapeCounter
from nbutils.audit.shapes.inputs import layout_of
from nbutils.audit.shapes.report import ShapeReport
from nbutils.audit.undo_writes import UndoAssignments, UndoWrites
from nbutils.errors import InputError, InputTypeError
from nbutils.pytorch.devices import synchronize


def _check(batches: Any, buckets: int) -> None:
    if isinstance(batches, Mapping | torch.Tensor | str) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise InputTypeError(
            f"batches must yield inputs, as a list or a DataLoader does; got a {type(batches).__name__}"
        )
    if not isinstance(buckets, int) or buckets < 1:
        raise InputError(f"buckets must be an integer from 1 up, not {buckets!r}")


def _unseen(call: Call, counter: ShapeCounter) -> Iterator[str]:
    if len(counter.signatures.new_per_batch) == 1:
        yield "what changes between batches: there was only one"
    yield from call.unseen()
    yield from counter.unseen()
    for line in {place.short_location for place in counter.sequences.outside}:
        yield f"whether {line} is compiled. If it is, a Python number that changes there compiles it again"
    yield from (f"the operations inside {name}" for name in counter.signatures.foreign)


@torch.inference_mode(False)
def audit_shapes(
    model: torch.nn.Module | Callable[..., Any],
    batches: Iterable[Any],
    *,
    run: Run | None = None,
    buckets: int = DEFAULT_BUCKETS,
) -> ShapeReport:
    """Counts the operation-and-shape signatures that each batch adds, and traces them to their sources.

    Each batch is the `inputs` of one `model(**inputs)`, without gradients, or of `run(model, inputs)`.
    An input that varies gets up to `buckets` sizes to pad to. The model and its optimizer stay as they were.
    """
    call = Call(model, run)
    _check(batches, buckets)
    device = next(iter(call.devices), torch.device("cpu"))
    counter = ShapeCounter(call.locator, counts_host=device.type == "cpu")
    with ExitStack() as cleanup:
        undo_writes = UndoWrites()
        undo_assignments = UndoAssignments(undo_writes, cleanup)
        call.prepare(device, lambda tensor: tensor, undo_writes, cleanup)
        call.locator.watch_calls(cleanup, counter.add_call)
        for index, inputs in enumerate(batches):
            call.check(inputs, f"batch {index}")
            counter.begin(layout_of(inputs))
            with undo_writes:
                own = own_copy(inputs, lambda tensor: tensor.to(device))
                with counter, undo_assignments:
                    call(own)
            synchronize(device)
        counter.end()
    if not (new_per_batch := counter.signatures.new_per_batch):
        raise InputError("batches yielded nothing: if it is a generator, it may have been used up")
    sources = sorted(
        (source for source, _ in counter.sources(buckets, range(len(new_per_batch)))),
        key=lambda source: -source.signatures,
    )
    recompiling = counter.with_new_inputs.union(*(source.batches for source in sources))
    recompiling |= {batch for batch, count in enumerate(new_per_batch) if count}
    return ShapeReport(
        str(device), new_per_batch, sources, sorted(recompiling - {0}), list(_unseen(call, counter))
    )
