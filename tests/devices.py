"""A test that takes a device runs on a GPU too where there is one, and skips nothing where there is none."""

import pytest
import torch

GPUS = ["cuda"] * torch.cuda.is_available()
every_device = pytest.mark.parametrize("device", ["cpu", *GPUS])
