"""Small modules with one fault each, and a judge that is not ours: the device's own `.half()`."""

import copy

import torch
from torch import nn


class Lines(nn.Module):
    """`step(self, x)` over the given modules."""

    def __init__(self, step, **parts):
        super().__init__()
        self.step = step
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.step(self, x)


def linear(gain=1.0, size=16, bias=True):
    layer = nn.Linear(size, size, bias)
    with torch.no_grad():
        for weight in layer.parameters():
            weight *= gain
    return layer


def spiked():
    """Its second layer overflows, and a norm cancels the scale."""
    return nn.Sequential(linear(1e3), linear(1e3), nn.LayerNorm(16), nn.GELU(), linear())


def sample(seed=0):
    return torch.randn(32, 16, generator=torch.Generator().manual_seed(seed))


def error(ours, theirs):
    return ((ours.double() - theirs).norm() / theirs.double().norm()).nan_to_num(torch.inf).item()


def half_error(model, original, x):
    x = x.to(next(model.parameters(), x).device)
    return error(copy.deepcopy(model).eval().half()(x.half()), original.eval()(x))


def changed(repaired, original):
    """The powers of two by which weights were multiplied. It fails for any other change."""
    found = {}
    for name, old in original.state_dict().items():
        if not torch.equal(new := repaired.state_dict()[name], old):
            found[name] = round((new.double().norm() / old.double().norm()).log2().item())
            assert torch.equal(new, old * 2.0 ** found[name]), name
    return found
