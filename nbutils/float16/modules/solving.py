"""Chooses the weights' exponents: the least change that brings every tensor into float16's range."""

import copy
import math
from collections.abc import Collection, Iterable

import numpy as np
from nbutils.float16.limits import FLOAT16_MAX, SMALLEST_NORMAL
from nbutils.float16.modules.blame import name_of
from nbutils.float16.modules.exponents import Exponent, Exponents
from nbutils.float16.modules.running import Place
from scipy import optimize, sparse

# A limit, and the cost of each power of two by which a tensor misses it. Changing a weight costs 1.
# They are wishes, because some tensors cannot move, and some infinities do no harm.
_CEILINGS = ((0.99 * FLOAT16_MAX, 1e6), (2.0**13, 1e3))
_FLOORS = ((SMALLEST_NORMAL / 32, 1e4), (SMALLEST_NORMAL, 10.0))
_WIDEST = 40  # no tensor moves further than float16's whole range
_PATIENCE = 30  # seconds

Bounds = dict[tuple[Exponent, int, float], float]  # (e, sign, cost): n stands for sign * e >= n


def _wishes(found: Exponents, in_float32: Collection[Place], lift: bool) -> Bounds:
    peaks: dict[Exponent, float] = {}
    typicals: dict[Exponent, float] = {}
    for size in found.sizes:
        if size.place not in in_float32:
            peaks[size.exponent] = max(size.peak, peaks.get(size.exponent, 0.0))
            typicals[size.exponent] = min(size.typical, typicals.get(size.exponent, math.inf))
    wishes: Bounds = {}
    for exponent, peak in peaks.items():
        for limit, cost in _CEILINGS if peak else ():
            wishes[exponent, 1, cost] = math.ceil(math.log2(peak / limit))
        for limit, cost in _FLOORS if 0 < typicals[exponent] < math.inf else ():
            short = math.ceil(math.log2(limit / typicals[exponent]))
            wishes[exponent, -1, cost] = short if lift else min(short, 0)
    return wishes


def solve(
    found: Exponents, count: int, fixed: Iterable[Exponent], in_float32: Collection[Place], *, lift: bool
) -> list[int]:
    """An exponent for each of `count` weights. With `lift`, tensors that are too small are raised."""
    wishes = _wishes(found, in_float32, lift)
    if max(wishes.values(), default=0) <= 0:
        return [0] * count
    wishes |= {(((weight, 1.0),), sign, 1.0): 0 for weight in range(count) for sign in (1, -1)}
    # Each wish has a column of its own, for how far it is missed.
    rows = [
        ([*((weight, sign * multiple) for weight, multiple in exponent), (count + index, 1)], least, math.inf)
        for index, ((exponent, sign, _), least) in enumerate(wishes.items())
    ]
    rows += [(list(exponent), 0, 0) for exponent in sorted({*found.zero, *fixed})]
    # An epsilon that counts already would change the result if its tensor grew, too.
    rows += [(list(e), 0 if most < 0 else -math.inf, max(most, 0)) for e, (most, _) in found.epsilons.items()]
    entries = [(value, row, column) for row, (terms, *_) in enumerate(rows) for column, value in terms]
    values, *indices = zip(*entries, strict=True)
    is_weight = np.arange(count + len(wishes)) < count
    matrix = sparse.csr_array((values, np.array(indices, np.int32)), shape=(len(rows), is_weight.size))
    result = optimize.milp(
        [0] * count + [cost for *_, cost in wishes],
        integrality=is_weight,
        bounds=optimize.Bounds(np.where(is_weight, -_WIDEST, 0), np.where(is_weight, _WIDEST, math.inf)),
        constraints=optimize.LinearConstraint(matrix, [row[1] for row in rows], [row[2] for row in rows]),
        options={"mip_rel_gap": 0, "time_limit": _PATIENCE},
    )
    return [0] * count if result.x is None else [round(value) for value in result.x[:count]]


def epsilon_in_the_way(found: Exponents, count: int, fixed: Iterable[Exponent], name: str) -> str | None:
    """The module whose epsilon stops the named tensor from being scaled into range, if nothing else does."""
    without = copy.copy(found)
    without.epsilons = {}
    weights = solve(without, count, fixed, (), lift=False)

    def value_of(exponent: Exponent) -> float:
        return sum(weights[weight] * multiple for weight, multiple in exponent)

    sizes = [size for size in found.sizes if size.place and name_of(size.place) == name]
    if not sizes or any(size.peak > FLOAT16_MAX * 2 ** value_of(size.exponent) for size in sizes):
        return None
    excesses = [
        (value_of(e) - most, m) for e, (most, m) in found.epsilons.items() if value_of(e) > max(most, 0)
    ]
    return max(excesses)[1] if excesses else None
