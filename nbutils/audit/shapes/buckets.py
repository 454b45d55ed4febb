"""Chooses a few bucket sizes to pad inputs to."""

import math
from collections import Counter
from collections.abc import Mapping

Size = tuple[int, ...]

DEFAULT_BUCKETS = 4
ACCEPTABLE_PADDING = 0.1  # padding below this is not worth another compilation
_MAX_CANDIDATES = 100  # keeps the search short however many sizes there are


def _covering(sizes: list[Size]) -> Size:
    return tuple(map(max, zip(*sizes, strict=True)))


def bucket_of(size: Size, buckets: list[Size]) -> Size:
    """The smallest that fits."""
    return min((bucket for bucket in buckets if _covering([size, bucket]) == bucket), key=math.prod)


def _padding(uses: Mapping[Size, int], buckets: list[Size]) -> float:
    """Added elements, as a share of the real ones."""
    padded = sum(count * math.prod(bucket_of(size, buckets)) for size, count in uses.items())
    real = sum(count * math.prod(size) for size, count in uses.items())
    return (padded - real) / (real or 1)


def propose(uses: Counter[Size], most: int) -> tuple[list[Size], float]:
    """The fewest buckets that need little padding, or else the best `most` of them; and their padding.

    It cuts the sorted sizes into runs by dynamic programming, which is exact for one axis.
    """
    sizes = sorted(uses)
    step = math.ceil(len(sizes) / _MAX_CANDIDATES)
    runs = [sizes[start : start + step] for start in range(0, len(sizes), step)]
    parts = [(_covering(run), sum(uses[size] for size in run)) for run in runs]
    # best[n] is the lowest cost of the first n parts, with its buckets.
    best: list[tuple[float, list[Size]]] = [(0, [])] + [(math.inf, [])] * len(parts)
    for _ in range(most):
        for end in range(len(parts), 0, -1):
            bucket, count = parts[end - 1][0], 0
            for start in range(end - 1, -1, -1):
                bucket, count = _covering([bucket, parts[start][0]]), count + parts[start][1]
                if (cost := best[start][0] + count * math.prod(bucket)) < best[end][0]:
                    best[end] = cost, [*best[start][1], bucket]
        if (padding := _padding(uses, best[-1][1])) <= ACCEPTABLE_PADDING:
            break
    return best[-1][1], padding
