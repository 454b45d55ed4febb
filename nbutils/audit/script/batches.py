"""Tells the uploads that move a batch, which no script can avoid, from all others."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from operator import length_hint
from typing import Any

import torch
from nbutils.audit.locations import Locator
from nbutils.audit.patching import intercept
from nbutils.audit.placement.host_tensors import HostOrigin, origin_of, set_origin
from nbutils.audit.placement.report import Event
from nbutils.audit.placement.stand_in import on_host
from nbutils.pytorch.tracing import nested_tensors, tensors_in
from nbutils.torch_internals import DataLoaderIterator


@dataclass(frozen=True)
class Upload:
    """One that may move the batch. `length` is its first size, or None if it is known to be the batch."""

    length: int | None
    is_generated: bool = False
    is_labels: bool = False


class Batches:
    def __init__(self, locator: Locator) -> None:
        self.locator = locator
        self.lengths: set[int] = set()  # the first sizes of the models' inputs
        self.label_lengths: set[int] = set()  # for sequences that come first, or that the loss flattens
        self.inputs_generated: set[bool] = set()  # `is_generated` of each upload that was a largest input
        self.epochs: dict[int, bool] = {}  # by a DataLoader's length, whether it has ended

    def _mark(self, batch: Any) -> None:
        for tensor in filter(on_host, nested_tensors(batch, caches=False)):
            set_origin(
                tensor, replace(origin_of(tensor) or HostOrigin(self.locator.user_line()), is_batch=True)
            )

    def _next_batch(self, original: Callable[..., Any], iterator: Any) -> Any:
        if length := length_hint(iterator) if self.locator.calls else 0:
            self.epochs.setdefault(length, False)
        try:
            self._mark(batch := original(iterator))
        except StopIteration:
            self.epochs[length] = True
            raise
        return batch

    def watch_loaders(self, cleanup: ExitStack) -> None:
        intercept(DataLoaderIterator, "__next__", self._next_batch, cleanup)

    def note_inputs(self, inputs: Any) -> None:
        tensors = [tensor for tensor in nested_tensors(inputs, caches=False) if tensor.dim()]
        self._mark(tensors)  # the model may move them itself
        self.lengths.update(len(tensor) for tensor in tensors)
        self.label_lengths.update(
            n for x in tensors if x.dim() > 1 for n in (x.shape[1], len(x) * x.shape[1])
        )
        if tensors and self.locator.calls and (origin := origin_of(max(tensors, key=torch.numel))):
            self.inputs_generated.add(origin.is_generated and not origin.is_batch)

    def candidate(self, event: Event, args: Any, result: Any, is_between_steps: bool) -> Upload | None:
        if event.kind != "upload" or (source := next(filter(on_host, tensors_in(args)), None)) is None:
            return None
        origin = origin_of(source) or HostOrigin(self.locator.audit_line)
        if event.operation == "copy" and origin.is_batch:
            return Upload(None)
        selects_batch = event.operation == "index" and is_between_steps
        if event.phase != "other" or not source.dim() or not (event.operation == "copy" or selects_batch):
            return None
        if not selects_batch:
            set_origin(result, origin)  # to see whether it becomes a model's input
        is_labels = source.dim() == 1 and source.dtype == torch.int64
        return Upload(len(source), origin.is_generated and not selects_batch, is_labels)

    def _has_batch_length(self, upload: Upload) -> bool:
        if upload.length is None or upload.length in self.lengths:
            return True
        return upload.is_labels and upload.length in self.label_lengths

    def moving_the_batch(self, uploads: set[Upload], is_training: bool) -> set[Upload]:
        """Random numbers of a batch's size are noise, unless the script has no other data."""
        fitting = set(filter(self._has_batch_length, uploads))
        data = {upload for upload in fitting if not upload.is_generated}
        is_synthetic = self.inputs_generated == {True} and Upload(None) not in data
        return fitting if is_synthetic or (is_training and not data) else data
