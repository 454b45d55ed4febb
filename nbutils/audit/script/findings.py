"""Turns what was recorded of a script into ranked findings, each with its rate."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from nbutils.audit.locations import Place
from nbutils.audit.placement.report import Event
from nbutils.audit.script.recorder import ScriptRecorder
from nbutils.audit.script.report import Finding
from nbutils.audit.script.statements import statement_at
from nbutils.audit.shapes.buckets import DEFAULT_BUCKETS
from nbutils.report import listed

_KINDS = ("recompilation", "sync", "upload")  # the most costly first
_RARE = "Do it less often, or after the loop. If it has to stay, accept it in a baseline"


def _in_package(file: str) -> str:
    """Such as `transformers/trainer.py`."""
    paths = [Path(file).relative_to(folder) for folder in sys.path if Path(file).is_relative_to(folder)]
    return min(paths, key=lambda path: len(path.parts), default=Path(Path(file).name)).as_posix()


def _ordinal(number: int) -> str:
    endings = {} if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}
    return f"{number}{endings.get(number % 10, 'th')}"


def _rate(by_step: Counter[int], steps: int) -> tuple[float, str]:
    """The count per step, and the same in words."""
    seen = sorted(by_step)
    gaps, each = {after - before for before, after in pairwise(seen)}, by_step.total() / len(seen)
    period = min(gaps) if len(gaps) == 1 else 1 if steps == 1 else 0
    # A script's last step lacks what the others do to prepare the next one.
    is_regular = seen[0] <= period and seen[-1] + period >= steps
    per_step = each / period if is_regular else by_step.total() / steps
    text = f"{per_step:.3g} per step" if per_step < 100 else f"{per_step:,.0f} per step"
    if is_regular and period > 1:
        text += f" ({'' if each == 1 else f'{each:.3g} in '}every {_ordinal(period)} step)"
    elif not is_regular:
        text += f" (in {len(seen)} of {steps} steps)"
    return round(per_step, 4), text


class Findings:
    """Of the first `steps` steps. Files are named from `folder`, which holds the script."""

    def __init__(self, recorder: ScriptRecorder, steps: int, folder: Path) -> None:
        self.recorder, self.steps, self.folder = recorder, steps, folder

    def _file(self, place: Place) -> str:
        file = Path(place.user_file)
        return file.relative_to(self.folder).as_posix() if file.is_relative_to(self.folder) else file.name

    def _lines(self, places: Iterable[Place]) -> str:
        """Not as `train.py:8`, which tools would take for a finding."""
        lines = sorted({(self._file(place), place.user_line) for place in places})
        return listed([f"line {line} of {file}" for file, line in lines])

    def _finding(
        self, kind: str, operation: str, detail: str, cure: str, place: Place, by_step: Counter[int]
    ) -> Finding:
        own = f"{self._file(place)}:{place.user_line}", statement_at(place.user_file, place.user_line)
        inside = "", ""
        if place.location != place.user_location:
            inside = f"{_in_package(place.file)}:{place.line}", statement_at(place.file, place.line)
        rate = _rate(by_step, self.steps)
        return Finding(kind, operation, *own, *inside, place.phase, len(by_step), *rate, detail, cure)

    def _recompilations(self) -> Iterator[Finding]:
        shapes, step_of = self.recorder.shapes, self.recorder.step_of_call
        shapes.end()
        counted = {call for call, step in enumerate(step_of) if 0 < step <= self.steps}
        # What prepares a batch runs before its call, so a new size shows there first, even a step earlier.
        preparing = {
            self.steps,
            *(step_of[call] - lead for call in shapes.with_new_inputs for lead in (0, 1)),
        }
        for source, place in shapes.sources(DEFAULT_BUCKETS, counted):
            by_step = Counter(step_of[call] for call in source.batches)
            is_preparing = source.kind == "values" and place.phase == "other" and preparing >= set(by_step)
            if source.is_allowed or is_preparing:
                continue
            operation, detail = source.kind, source.describe(source.name)
            if source.kind == "input":
                operation = f"{'batch size' if source.is_first_axis else 'size'} of {source.name}"
            yield self._finding("recompilation", operation, detail, source.cure, place, by_step)

    def as_fields(self, after_loop: set[Event], stopped: bool) -> dict[str, Any]:
        recorder, tally = self.recorder, self.recorder.tally
        batch = recorder.batches.moving_the_batch(tally.uploads, recorder.steps.has_optimizer)
        found = list(self._recompilations())
        for event, by_step in tally.totals(batch, of_batch=False):
            cure = _RARE if len(by_step) * 2 < self.steps else event.cure
            found.append(self._finding(event.kind, event.operation, event.operation, cure, event, by_step))
        found.sort(key=lambda f: (-f.steps, _KINDS.index(f.kind), bool(f.library_location), -f.per_step))
        unseen = [*recorder.unseen, *recorder.shapes.unseen()]
        epoch = max((length for length, ended in recorder.batches.epochs.items() if not ended), default=0)
        if stopped and epoch:
            unseen.append(f"the end of an epoch, which has {epoch:,} batches: audit more steps to reach it")
        left_out = {
            "moving the batch": [event for event, _ in tally.totals(batch, of_batch=True)],
            "what happened only after the last step": after_loop,
            "a Python number that changes outside the model": recorder.shapes.sequences.outside,
        }
        return {
            "findings": list(map(vars, found)),
            "not_counted": [f"{what}, on {self._lines(lines)}" for what, lines in left_out.items() if lines],
            "unseen": unseen,
        }
