"""Rounds one layer to int4 so that its outputs, not its weights, change least (GPTQ)."""

import torch

_DAMPING = 0.05  # of the mean diagonal; it keeps a small calibration set from being overfitted
_CORRECTION = 0.5  # the share of the earlier layers' error that this one tries to undo
_CLIPPING = torch.linspace(1.04, 0.72, 9).tolist()  # scales to try, relative to the one that clips nothing
_LOW, _HIGH = -8, 7
_BLOCK, _CHUNK = 64, 2**19  # inputs, and numbers


def add_products(hessian: torch.Tensor, x: torch.Tensor) -> None:
    """Adds x.T @ x to the lower triangle. bfloat16 sums would not stay positive definite."""
    for start in range(0, len(hessian), step := 256):
        stop = start + step
        hessian[start:stop, :stop].addmm_(x[:, start:stop].T, x[:, :stop])


def _permute_columns(matrix: torch.Tensor, order: torch.Tensor) -> None:
    for rows in matrix.split(max(1, _CHUNK // len(order))):
        rows.copy_(rows[:, order])


def factorize(hessian: torch.Tensor) -> torch.Tensor:
    """Overwrites it with its Cholesky factor, for the inputs in the returned order: the smallest first."""
    for start in range(0, len(hessian), _BLOCK):
        stop = start + _BLOCK
        hessian[:start, start:stop] = hessian[start:stop, :start].T
    diagonal = hessian.diagonal()
    diagonal += _DAMPING * diagonal.mean() + 1e-20
    order = diagonal.argsort(stable=True)
    _permute_columns(hessian, order)
    _permute_columns(hessian.T, order)
    torch.linalg.cholesky(hessian.T, upper=True, out=hessian.T)  # in LAPACK's order, so it is not copied
    return order


def _scales(weight: torch.Tensor, importance: torch.Tensor, size: int, dtype: torch.dtype) -> torch.Tensor:
    """For each group, the scale with the least weighted error. All are positive, as some kernels need."""
    groups, importance = weight.unflatten(1, (-1, size)), importance.view(-1, size)
    widest = torch.maximum(groups.amax(2, keepdim=True) / _HIGH, groups.amin(2, keepdim=True) / _LOW)
    tried = [(widest * ratio).clamp_min(torch.finfo(dtype).tiny).to(dtype).float() for ratio in _CLIPPING]
    errors = [
        (groups / s).round_().clamp_(_LOW, _HIGH).mul_(s).sub_(groups).square_().mul_(importance).sum(2)
        for s in tried
    ]
    return torch.cat(tried, 2).gather(2, torch.stack(errors, 2).argmin(2, keepdim=True))[..., 0]


def correct(drift: torch.Tensor, factor: torch.Tensor, order: torch.Tensor) -> None:
    """Turns error.T @ x into the change of weights that undoes part of that error, by least squares."""
    for rows in drift.split(max(256, _CHUNK // len(order))):
        half = torch.linalg.solve_triangular(factor, rows[:, order].T, upper=False)
        rows[:, order] = _CORRECTION * torch.linalg.solve_triangular(factor.T, half, upper=True).T


def round_with_compensation(
    weight: torch.Tensor, factor: torch.Tensor, order: torch.Tensor, group_size: int, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The integers, and the scales in `dtype`. It overwrites `weight`, which is best stored transposed.

    The inputs are rounded from the largest to the smallest. Each makes up for the errors of those before it.
    """
    pivots, inverse, count = factor.diagonal(), order.argsort(), len(order)
    importance, parts = pivots[inverse].square(), weight.split(max(1, _CHUNK // count))
    scale = torch.cat([_scales(rows.contiguous(), importance, group_size, dtype) for rows in parts])
    _permute_columns(weight, order)
    # A column of weights becomes a column of errors once it is rounded.
    columns, steps, groups = weight.T, scale.T.contiguous(), (order // group_size).tolist()
    values = torch.empty_like(columns, dtype=torch.int8)
    for stop in range(count, 0, -_BLOCK):
        start = max(0, stop - _BLOCK)
        shares = factor[start:, start:stop] / pivots[start:stop]
        wanted = columns[start:stop].addmm(shares[stop - start :].T, columns[stop:])
        for index in reversed(range(stop - start)):
            step, column = steps[groups[start + index]], columns[start + index]
            rounded = wanted[index].div_(step).round_().clamp_(_LOW, _HIGH)
            wanted[:index].addr_(shares[index, :index], column.addcmul_(rounded, step, value=-1))
        values[start:stop] = wanted
    return values[inverse].T.contiguous(), scale.to(dtype)
