"""Small training scripts, and ways to read their reports."""

import multiprocessing
import os
import sys
import textwrap

from nbutils.audit.script.process import main

LOOP = """\
import random, torch
from torch import nn
from torch.nn import functional as F
torch.manual_seed(0), random.seed(0)
device = "cuda"
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(5))
    def forward(self, x, *others):
{forward}
X, Y = torch.randn(400, 8), torch.randint(8, (400,))
data = torch.utils.data.TensorDataset(X, Y)
batches = zip(X.split(4), Y.split(4))
{before}
model = Net().to(device)
optimizer = torch.optim.AdamW(model.parameters())
try:
    for step, (x, y) in enumerate(batches):
{body}
{logging}
finally:
{after}
"""
BODY = """
x, y = x.to(device), y.to(device)
loss = F.cross_entropy(model(x), y)
loss.backward()
optimizer.step()
optimizer.zero_grad()
"""


def loop(logging="", before="", forward="return self.layers[0](x)", body=BODY, after="pass"):
    parts = {"forward": (forward, 8), "body": (body, 8), "logging": (logging, 8), "after": (after, 4)}
    indented = {name: textwrap.indent(textwrap.dedent(text), " " * n) for name, (text, n) in parts.items()}
    return LOOP.format(before=textwrap.dedent(before), **indented)


def at(script, text):
    (number,) = [number for number, line in enumerate(script.splitlines(), 1) if text in line]
    return f"train.py:{number}"


def found(report):
    return [(finding.kind, finding.location, finding.per_step) for finding in report.findings]


def run_in(folder, arguments):
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)
    sys.argv = ["-c", *arguments]
    main()
