from dataclasses import dataclass, replace

import nbutils
import pytest
import torch

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@dataclass(frozen=True)
class Backend:
    """Runs on the back end's device, and brings the results to the CPU."""

    name: str
    device: str

    def quantize(self, weight, **options):
        result = nbutils.quantize(weight.to(self.device), backend=self.name, **options)
        assert result.backend == self.name
        return replace(result, values=result.values.cpu(), scale=result.scale.cpu())

    def weight_quantize(self, x, *options):
        return [
            part.cpu() for part in nbutils.weight_quantize(x.to(self.device), *options, backend=self.name)
        ]


def random_matrix(rows, columns, dtype=torch.float32, seed=0):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed)).to(dtype)


def every_finite_number(dtype):
    """Sorted by size within each sign, so that neighbours make rows of every magnitude."""
    numbers = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype)
    return numbers[numbers.isfinite()]
