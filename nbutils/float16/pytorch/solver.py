"""Solves an integer program for the powers of two that scale the weights into float16's range."""

import copy
import math
from collections.abc import Collection, Sequence

import numpy as np
from nbutils.float16.limits import FLOAT16_MAX, SAFE_PEAK, SMALLEST_NORMAL
from nbutils.float16.pytorch.causes import name_of
from nbutils.float16.pytorch.exponents import Exponent, Exponents
from nbutils.float16.pytorch.runner import Location
from scipy import optimize, sparse

# A limit, and the cost of each power of two by which a tensor misses it. Changing a weight costs 1.
# They are soft constraints, because some tensors cannot move, and some infinities do no harm.
_CEILINGS = ((0.99 * FLOAT16_MAX, 1e6), (FLOAT16_MAX / 2, 1e5), (SAFE_PEAK, 1e3))
_FLOORS = ((SMALLEST_NORMAL / 32, 1e4), (SMALLEST_NORMAL, 10.0))
# A spike that passes a GroupNorm grows with the image's width: tenfold in SDXL's VAE, from 64 to 1024 px.
# So what must shrink anyway goes further, while it stays clear of underflow and of the epsilons.
_TARGET_PEAK, _TARGET_FLOOR, _CLEAR_OF_EPSILON = 2.0**9, 16 * SMALLEST_NORMAL, 10
# Scaling a tensor that users see, and scaling a variance apart from its epsilon.
_VISIBLE_COST, _INEXACT_COST = 5.0, 1.5
_MAX_EXPONENT = 40  # no tensor moves further than float16's whole range
_TIMEOUT = 30  # seconds

SoftConstraint = tuple[Exponent, int, float, float]  # (e, sign, n, cost) stands for sign * e >= n
HardConstraint = tuple[Exponent, float, float]  # e lies between the two
Ranges = dict[Exponent, tuple[float, float]]  # the largest peak and the smallest typical value


def value_of(exponent: Exponent, weights: Sequence[int]) -> float:
    return sum(weights[weight] * multiple for weight, multiple in exponent)


def _halvings(value: float, limit: float) -> int:
    return math.ceil(math.log2(value / limit))


def _solve_milp(
    count: int, movable: Collection[int], soft: list[SoftConstraint], hard: list[HardConstraint]
) -> list[int] | None:
    soft = soft + [(((weight, 1.0),), sign, 0, 1) for weight in movable for sign in (1, -1)]
    # Each soft constraint has a slack variable, for how far it is missed.
    rows = [
        ([*((weight, sign * multiple) for weight, multiple in exponent), (count + index, 1)], least, math.inf)
        for index, (exponent, sign, least, _) in enumerate(soft)
    ]
    rows += [(list(exponent), least, most) for exponent, least, most in hard]
    entries = [(value, row, column) for row, (terms, *_) in enumerate(rows) for column, value in terms]
    values, *indices = zip(*entries, strict=True)
    is_weight = np.arange(count + len(soft)) < count
    reach = _MAX_EXPONENT * np.isin(np.arange(is_weight.size), list(movable))
    matrix = sparse.csr_array((values, np.array(indices, np.int32)), shape=(len(rows), is_weight.size))
    result = optimize.milp(
        [0] * count + [cost for *_, cost in soft],
        integrality=is_weight,
        bounds=optimize.Bounds(-reach, np.where(is_weight, reach, math.inf)),
        constraints=optimize.LinearConstraint(matrix, [row[1] for row in rows], [row[2] for row in rows]),
        options={"mip_rel_gap": 0, "time_limit": _TIMEOUT},
    )
    return None if result.x is None else [round(value) for value in result.x[:count]]


def _with_margin(least: list[int], found: Exponents, ranges: Ranges, hard: list[HardConstraint]) -> list[int]:
    """Moves only weights that have moved, and takes no tensor closer to a limit than it may safely be."""
    movable, hard = {weight for weight, exponent in enumerate(least) if exponent}, list(hard)
    soft: list[SoftConstraint] = []
    for exponent, (peak, typical) in ranges.items():
        if peak and any(weight in movable for weight, _ in exponent):
            now, wanted = value_of(exponent, least), _halvings(peak, _TARGET_PEAK)
            room = -_halvings(_TARGET_FLOOR, typical) if typical < math.inf else math.inf
            hard.append((exponent, min(now, wanted), max(now, room)))
            if now > 0 and peak > SAFE_PEAK:
                soft.append((exponent, 1, wanted, 1e3))
    for exponent, (most, _) in found.epsilons.items():
        hard.append((exponent, -math.inf, max(value_of(exponent, least), most - _CLEAR_OF_EPSILON)))
    return (_solve_milp(len(least), movable, soft, hard) if soft else None) or least


def _ranges(found: Exponents, in_float32: Collection[Location]) -> Ranges:
    ranges: Ranges = {}
    for size in found.sizes:
        if size.location not in in_float32:
            peak, typical = ranges.get(size.exponent, (0.0, math.inf))
            ranges[size.exponent] = max(size.peak, peak), min(size.typical, typical)
    return ranges


def _solve(
    found: Exponents, ranges: Ranges, fixed: set[Exponent], visible: set[Exponent], lift: bool
) -> list[int]:
    soft: list[SoftConstraint] = [(e, sign, 0, _VISIBLE_COST) for e in sorted(visible) for sign in (1, -1)]
    for exponent, (peak, typical) in ranges.items():
        soft += [(exponent, 1, _halvings(peak, limit), cost) for limit, cost in _CEILINGS if peak]
        for limit, cost in _FLOORS if 0 < typical < math.inf else ():
            short = _halvings(limit, typical)
            soft.append((exponent, -1, short if lift else min(short, 0), cost))
    soft += [(e, sign, 0, _INEXACT_COST) for e in found.epsilons for sign in (1, -1)]
    unchanged = [0] * found.count
    if all(least <= 0 for _, _, least, _ in soft):
        return unchanged
    hard: list[HardConstraint] = [(exponent, 0, 0) for exponent in sorted(found.fixed | fixed)]
    # An epsilon that already matters would also change the result if its tensor grew.
    hard += [(e, 0 if most < 0 else -math.inf, max(most, 0)) for e, (most, _) in found.epsilons.items()]
    least = _solve_milp(found.count, range(found.count), soft, hard)
    return _with_margin(least or unchanged, found, ranges, hard)


def solve(
    found: Exponents,
    fixed: set[Exponent],
    in_float32: Collection[Location],
    *,
    visible: set[Exponent],
    in_config: set[Exponent],
    lift: bool,
) -> list[int]:
    """A value for each variable. With `lift`, tensors that are too small are raised.

    Tensors that are `visible` to users, and then the epsilons `in_config`, change only if that is needed.
    """
    ranges = _ranges(found, in_float32)

    def excess(solution: list[int]) -> float:
        """The powers of two by which tensors miss float16's range, with a margin of two at its top."""
        total = 0.0
        for exponent, (peak, typical) in ranges.items():
            value = value_of(exponent, solution)
            total += max(0, _halvings(peak, FLOAT16_MAX / 2) - value) if peak else 0
            total += (
                max(0, _halvings(_FLOORS[0][0], typical) + value) if lift and 0 < typical < math.inf else 0
            )
        return total

    solutions = []
    for unchanged in dict.fromkeys(map(frozenset, (visible | in_config, in_config, ()))):
        solutions.append(_solve(found, ranges, fixed | unchanged, visible, lift))
        if not excess(solutions[-1]):
            break
    return min(solutions, key=excess)


def limiting_epsilon(found: Exponents, fixed: set[Exponent], name: str) -> str | None:
    """The module whose epsilon stops the named tensor from being scaled into range, if nothing else does."""
    without = copy.copy(found)
    without.epsilons = {}
    weights = _solve(without, _ranges(found, ()), fixed, set(), lift=False)
    sizes = [size for size in found.sizes if size.location and name_of(size.location) == name]
    if not sizes or any(size.peak > FLOAT16_MAX * 2 ** value_of(size.exponent, weights) for size in sizes):
        return None
    limits = ((value_of(exponent, weights), *limit) for exponent, limit in found.epsilons.items())
    excesses = [(value - most, module) for value, most, module in limits if value > max(most, 0)]
    return max(excesses)[1] if excesses else None
