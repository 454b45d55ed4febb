import torch

from habana_frameworks.torch import calls, hpu, lazy, weight_sharing
from habana_frameworks.torch.utils.internal import is_lazy


def mark_step(device_str="", sync=False):
    calls.append("mark_step")
    lazy.run_step()


def _compile(graph, example_inputs):
    calls.append("hpu_backend")
    return graph.forward


torch.hpu = hpu
if is_lazy():
    weight_sharing.enable_weight_sharing()
else:
    torch._dynamo.register_backend(_compile, name="hpu_backend")
