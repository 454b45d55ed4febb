"""A view of a quantized weight. It holds a float copy, so it refuses writes, which would be lost."""

from typing import Any

import torch
from nbutils.errors import ExecutionError
from nbutils.pytorch.tracing import written_by
from nbutils.torch_internals import make_wrapper_subclass, no_torch_function, pytree

REFUSAL = (
    "a quantized weight cannot be changed in place; change the original model and convert it again, or "
    "make this layer a float one: layer.weight = torch.nn.Parameter(layer.weight.dequantize())"
)


class ReadOnly(torch.Tensor):
    """Each operator gets `floats()` in its place."""

    __torch_function__ = no_torch_function

    def floats(self) -> torch.Tensor:
        raise NotImplementedError

    def dequantize(self) -> torch.Tensor:
        return self.floats().clone(memory_format=torch.contiguous_format)

    def tolist(self) -> Any:
        return self.floats().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.floats().numpy(force=force)
        array.flags.writeable = False
        return array

    def __setitem__(self, _index: Any, _value: Any) -> None:
        raise ExecutionError(REFUSAL)

    def storage(self) -> Any:
        """safetensors asks for this."""
        raise ExecutionError(
            "safetensors cannot store a quantized weight; copy the folder that the model came from, use "
            "torch.save, or store floats: {name: x.dequantize().clone() for name, x in state.items()}"
        )

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(tensor, ReadOnly) for tensor in written_by(operator, args, kwargs)):
            raise ExecutionError(REFUSAL)
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:  # in inference mode
            return result
        is_view = operator.is_view and isinstance(args[0], ReadOnly)
        args, kwargs = pytree.tree_map_only(ReadOnly, lambda tensor: tensor.floats(), (args, kwargs))
        result = operator(*args, **kwargs)
        return pytree.tree_map_only(torch.Tensor, WeightView, result) if is_view else result


class WeightView(ReadOnly):
    copy: torch.Tensor

    def __new__(cls, copy: torch.Tensor) -> "WeightView":
        with torch.inference_mode(False):  # as the weight, or torch refuses it as a view of that
            layout = copy.shape, copy.stride(), copy.storage_offset()
            view = make_wrapper_subclass(cls, *layout, dtype=copy.dtype, device=copy.device)
        view.copy = copy
        return view

    def floats(self) -> torch.Tensor:
        return self.copy

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["copy"], None

    @staticmethod
    def __tensor_unflatten__(parts: Any, *_layout: Any) -> "WeightView":
        return WeightView(parts["copy"])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.copy.__reduce_ex__(protocol)

    def __repr__(self, **_options: Any) -> str:
        return repr(self.copy)
