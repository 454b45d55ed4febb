"""Lazy mode's rule: a step computes only the tensors that are still held. The bridge has it in C++."""

import weakref

from torch.overrides import TorchFunctionMode

_pending = []
memory = {"now": 0, "peak": 0}


class Card(TorchFunctionMode):
    """Sends what is meant for `hpu` to the CPU, and counts its bytes only once a step has made it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if str(kwargs.get("device")) != "hpu":
            return func(*args, **kwargs)
        tensor = func(*args, **kwargs | {"device": "cpu"})
        _pending.append(weakref.ref(tensor))
        return tensor


def _allocate(nbytes):
    memory["now"] += nbytes
    memory["peak"] = max(memory.values())


def run_step():
    while _pending:
        if (tensor := _pending.pop()()) is not None:
            _allocate(tensor.nbytes)
            weakref.finalize(tensor, _allocate, -tensor.nbytes)
