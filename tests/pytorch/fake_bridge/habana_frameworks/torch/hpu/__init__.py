import inspect

import torch

from habana_frameworks.torch import calls, lazy
from habana_frameworks.torch.hpu import metrics
from habana_frameworks.torch.utils.internal import is_lazy


def is_available():
    return True


def device_count():
    return 8


def get_device_name(device=None):
    return "GAUDI2"


def synchronize():
    calls.append("synchronize")
    metrics.compiled += metrics.compiling
    metrics.compiling.clear()


def is_current_stream_capturing():
    return False  # also inside wrap_in_hpu_graph


def get_rng_state(device="hpu"):
    return torch.tensor([7], dtype=torch.uint8)


def set_rng_state(new_state, device="hpu"):
    calls.append(f"set_rng_state {new_state.tolist()}")


def memory_allocated(device=None):
    return lazy.memory["now"]


def max_memory_allocated(device=None):
    return lazy.memory["peak"]


def reset_peak_memory_stats(device=None):
    lazy.memory["peak"] = 0


def wrap_in_hpu_graph(
    module,
    asynchronous=False,
    disable_tensor_cache=False,
    dry_run=None,
    max_graphs=None,
    free_inplace=True,
    verbose=False,
    log_frequency=100,
):
    assert is_lazy()
    forward = module.forward

    def replay(*args, **kwargs):
        calls.append(f"graph of {', '.join(inspect.signature(forward).bind(*args, **kwargs).arguments)}")
        return forward(*args, **kwargs)

    module.forward = replay
    return module
