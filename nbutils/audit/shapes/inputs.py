"""Finds which input axes vary between batches, and attributes new signatures to those axes."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

from nbutils.audit.shapes.buckets import Size, propose
from nbutils.audit.shapes.report import Source
from nbutils.models.arguments import flatten

Layout = dict[str, tuple[Size, str]]  # each input's shape and dtype


def layout_of(inputs: Any) -> Layout:
    leaves = flatten(inputs, "" if isinstance(inputs, Mapping) or is_dataclass(inputs) else "inputs")
    arrays = {name: leaf for name, leaf in leaves if hasattr(leaf, "shape") and hasattr(leaf, "dtype")}
    return {name: (tuple(array.shape), str(array.dtype)) for name, array in arrays.items()}


def _varying(layouts: list[Layout]) -> Iterator[tuple[str, tuple[int, ...], list[Any], list[int]]]:
    """An input's name, its axes, their sizes in each batch, and the number of elements in its other axes.

    The batch axis is reported separately. No axes means that the rank, the dtype or the presence varies.
    """
    for name in dict.fromkeys(name for layout in layouts for name in layout):
        forms = [layout.get(name) for layout in layouts]
        kinds = [form and f"{len(form[0])}-D {form[1].removeprefix('torch.')}" for form in forms]
        if len(set(kinds)) > 1:
            yield name, (), [kind or "absent" for kind in kinds], []
        shapes = [form[0] if form else () for form in forms]
        rank = max(map(len, shapes))
        varying = [axis for axis in range(rank) if len({s[axis] for s in shapes if len(s) == rank}) > 1]
        for axes in filter(None, ([a for a in varying if a == 0], [a for a in varying if a > 0])):
            sizes = [tuple(shape[a] for a in axes) if len(shape) == rank else None for shape in shapes]
            others = [math.prod(n for a, n in enumerate(shape) if a not in axes) for shape in shapes]
            yield name, tuple(axes), sizes, others


def _shares(series: list[list[Any]], added: Counter[int]) -> list[Counter[int]]:
    """A batch's signatures go to the axes whose sizes are new in it, or else to those that are unusual."""
    shares: list[Counter[int]] = [Counter() for _ in series]
    firsts = [{size: batch for batch, size in reversed(list(enumerate(sizes)))} for sizes in series]
    for batch, count in added.items():
        new = [at for at, sizes in enumerate(series) if firsts[at][sizes[batch]] == batch]
        blamed = new or [at for at, sizes in enumerate(series) if sizes[batch] != sizes[0]]
        for turn, at in enumerate(blamed):
            shares[at][batch] = (count + turn) // len(blamed)
    return shares


def input_sources(layouts: list[Layout], added: Counter[int], most_buckets: int) -> Iterator[Source]:
    """Inputs that vary together, as ids and their mask do, are one source."""
    groups: dict[tuple, list[tuple[str, list[int]]]] = {}
    for name, axes, sizes, others in _varying(layouts):
        groups.setdefault((axes == (0,), bool(axes), *sizes), []).append((name, others))
    series = [list(key[2:]) for key in groups]
    for (key, members), sizes, share in zip(groups.items(), series, _shares(series, added), strict=True):
        is_first_axis, has_axes = key[:2]
        name = ", ".join(dict.fromkeys(name for name, _ in members))
        if not share.total():
            continue
        if not has_axes:
            yield Source("input", name, share.total(), sorted(share), sizes=sorted(set(sizes)))
            continue
        uses: Counter[Size] = Counter()
        for size, elements in zip(sizes, members[0][1], strict=True):
            uses.update({} if size is None else {size: elements})
        # Full batches and one short one need one size, however much of the short one is padding.
        is_ragged = is_first_axis and len(uses) == 2 and sizes[0] == max(uses)
        proposed, padding = propose(uses, 1 if is_ragged else most_buckets)
        seen, buckets = ([s[0] if len(s) == 1 else s for s in given] for given in (sorted(uses), proposed))
        yield Source("input", name, share.total(), sorted(share), None, seen, buckets, padding, is_first_axis)
