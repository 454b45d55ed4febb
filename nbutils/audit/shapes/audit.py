"""`audit_shapes`: runs a model over batches, and counts what a static compiler would compile for each."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from nbutils.audit.call import Call, Run, own_copy
from nbutils.audit.shapes.inputs import Layout, input_sources, layout_of
from nbutils.audit.shapes.report import ShapeReport, Source
from nbutils.audit.shapes.signatures import Signatures
from nbutils.audit.undo_writes import UndoWrites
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


def _unseen(call: Call, signatures: Signatures) -> Iterator[str]:
    if len(signatures.new_per_batch) == 1:
        yield "what changes between batches: there was only one"
    yield from call.unseen()
    for origin in signatures.lines.values():
        if origin.place and not origin.added:
            yield f"other shapes at {origin.place.short_location}, which other values would give"
    yield from (f"the operations inside {name}" for name in signatures.foreign)


def _sources(signatures: Signatures, layouts: list[Layout], buckets: int) -> list[Source]:
    sources = list(input_sources(layouts, signatures.inputs.added, buckets))
    for origin in signatures.lines.values():
        if origin.place and (added := origin.added):
            sources.append(
                Source(origin.kind, origin.place.location, added.total(), list(added), origin.place)
            )
    return sorted(sources, key=lambda source: -source.signatures)


@torch.inference_mode(False)
def audit_shapes(
    model: torch.nn.Module | Callable[..., Any],
    batches: Iterable[Any],
    *,
    run: Run | None = None,
    buckets: int = 4,
) -> ShapeReport:
    """Counts the operation-and-shape signatures that each batch adds, and traces them to their sources.

    Each batch is the `inputs` of one `model(**inputs)`, without gradients, or of `run(model, inputs)`.
    An input that varies gets up to `buckets` sizes to pad to. The model and its optimizer stay as they were.
    """
    call = Call(model, run)
    _check(batches, buckets)
    device = next(iter(call.devices), torch.device("cpu"))
    signatures = Signatures(call.locator, counts_host=device.type == "cpu")
    layouts: list[Layout] = []
    combinations: set[frozenset] = set()
    recompiling = []
    with ExitStack() as cleanup:
        undo_writes = UndoWrites()
        call.prepare(device, lambda tensor: tensor, undo_writes, cleanup)
        call.locator.count_calls()
        for index, inputs in enumerate(batches):
            call.check(inputs, f"batch {index}")
            layouts.append(layout := layout_of(inputs))
            is_new = (combination := frozenset(layout.items())) not in combinations
            combinations.add(combination)
            changed = [form[0] for name, form in layout.items() if is_new and form != layouts[0].get(name)]
            signatures.begin(is_new, list(map(torch.Size, changed)))
            with undo_writes:
                own = own_copy(inputs, lambda tensor: tensor.to(device))
                with signatures:
                    call(own)
            synchronize(device)
            if index and (is_new or signatures.new_per_batch[-1]):
                recompiling.append(index)
    if not layouts:
        raise InputError("batches yielded nothing: if it is a generator, it may have been used up")
    sources, unseen = _sources(signatures, layouts, buckets), list(_unseen(call, signatures))
    return ShapeReport(str(device), signatures.new_per_batch, sources, recompiling, unseen)
