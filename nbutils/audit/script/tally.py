"""Counts a script's events by line and by step."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from nbutils.audit.placement.report import Event
from nbutils.audit.script.batches import Upload


class Tally:
    """An event stays pending until it is known to belong to a step, and not to what follows the loop."""

    def __init__(self) -> None:
        self._pending: Counter[tuple[Event, Upload | None, int]] = Counter()
        self._counts: dict[tuple[Event, Upload | None], Counter[int]] = defaultdict(Counter)
        self._seen: set[Event] = set()

    def restart(self) -> None:
        self.commit()
        self._counts.clear()

    def add(self, event: Event, upload: Upload | None, step: int) -> None:
        self._pending[replace(event, nbytes=0, module=""), upload, step] += 1

    def commit(self) -> None:
        pending, self._pending = self._pending, Counter()
        for (event, upload, step), count in pending.items():
            self._seen.add(event)
            if step:
                self._counts[event, upload][step] += count

    def close(self, last_step: int) -> set[Event]:
        """For a script that has ended. Returns the events that happened only after its last step."""
        after = {event for event, _, _ in self._pending if event not in self._seen}
        self._pending = Counter(
            {k: n for k, n in self._pending.items() if k[0] not in after and k[2] <= last_step}
        )
        self.commit()
        return after

    @property
    def uploads(self) -> set[Upload]:
        return {upload for _, upload in self._counts if upload}

    def totals(self, batch: set[Upload], of_batch: bool) -> Iterator[tuple[Event, Counter[int]]]:
        """Each event with its count in each step: either those that move the batch, or the others."""
        merged: dict[Event, Counter[int]] = defaultdict(Counter)
        for (event, upload), by_step in self._counts.items():
            if (upload in batch) == of_batch:
                merged[event].update(by_step)
        yield from merged.items()
