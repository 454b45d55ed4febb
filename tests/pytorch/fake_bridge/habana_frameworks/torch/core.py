import torch

from habana_frameworks.torch import calls, hpu
from habana_frameworks.torch.utils.internal import is_lazy


def mark_step(device_str="", sync=False):
    calls.append("mark_step")


def _compile(graph, example_inputs):
    calls.append("hpu_backend")
    return graph.forward


torch.hpu = hpu
if not is_lazy():
    torch._dynamo.register_backend(_compile, name="hpu_backend")
