"""Finds which input axes vary between batches, and attributes new signatures to those axes."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

from nbutils.audit.shapes.buckets import Size, bucket_of, propose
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


def _proposal(
    sizes: list[Any], elements: list[int], is_first_axis: bool, most: int
) -> tuple[list[Size], float]:
    uses: Counter[Size] = Counter()
    for size, count in zip(sizes, elements, strict=True):
        uses.update({} if size is None else {size: count})
    # Full batches and one short one need one size, however much of the short one is padding.
    is_ragged = is_first_axis and len(uses) == 2 and sizes[0] == max(uses)
    return propose(uses, 1 if is_ragged else max(1, min(most, len(uses) - 1)))


def _proposals(groups: dict[tuple, list], most: int) -> dict[tuple, tuple[list[Size], float]]:
    """Buckets for each source with axes. Together they leave fewer combinations of sizes than there are."""
    series = {key: list(key[2:]) for key in groups if key[1]}
    for limit in range(most, 0, -1):
        proposals = {key: _proposal(sizes, groups[key][0][1], key[0], limit) for key, sizes in series.items()}
        padded = [
            [size and bucket_of(size, proposals[key][0]) for size in sizes] for key, sizes in series.items()
        ]
        if len(set(zip(*padded, strict=True))) < len(set(zip(*series.values(), strict=True))):
            break
    return proposals


def _plain(sizes: list[Size]) -> list[Any]:
    return [size[0] if len(size) == 1 else size for size in sizes]


def input_sources(layouts: list[Layout], added: Counter[int], most_buckets: int) -> Iterator[Source]:
    """Inputs that vary together, as ids and their mask do, are one source."""
    groups: dict[tuple, list[tuple[str, list[int]]]] = {}
    for name, axes, sizes, others in _varying(layouts):
        groups.setdefault((axes == (0,), bool(axes), *sizes), []).append((name, others))
    series, proposals = [list(key[2:]) for key in groups], _proposals(groups, most_buckets)
    for (key, members), sizes, share in zip(groups.items(), series, _shares(series, added), strict=True):
        found = "input", ", ".join(dict.fromkeys(name for name, _ in members)), share.total(), sorted(share)
        if share and key in proposals:
            (buckets, padding), seen = proposals[key], sorted(set(sizes) - {None})
            yield Source(*found, None, _plain(seen), _plain(buckets), padding, is_first_axis=key[0])
        elif share:
            yield Source(*found, sizes=sorted(set(sizes)))
