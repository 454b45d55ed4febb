"""A tensor subclass that stores integers, and behaves as a float weight in any model's code."""

from typing import Any

import torch
import torch.nn.functional as F
from nbutils.errors import ExecutionError
from nbutils.kernels.int8.linear.dispatch import linear
from nbutils.kernels.int8.packed import Packed
from nbutils.torch_internals import make_wrapper_subclass, pytree, schema, without_subclass_torch_function

aten = torch.ops.aten
_READ_ONLY = "a quantized weight cannot be changed in place; change the original model, and convert it again"


class _FractionalSize(float):
    """Bytes per element. Multiplying by a count gives an int, which `get_memory_footprint` must return."""

    def __rmul__(self, count: float) -> Any:
        return round(float(self) * count)


class QuantizedWeight(torch.Tensor):
    """Products and look-ups read the integers. Any other use gets floats, which last for that use only."""

    packed: Packed

    def __new__(cls, packed: Packed, dtype: torch.dtype) -> "QuantizedWeight":
        with torch.inference_mode(False):  # or `detach` fails inside it
            shape, device = (len(packed.codes), packed.inputs), packed.codes.device
            weight = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight._hold(packed)
        return weight

    def _hold(self, packed: Packed) -> None:
        self.packed, self.codes, self.scale = packed, packed.codes, packed.scale

    # With these two, `Module.to` swaps the whole object in place, so tied weights stay tied.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["codes", "scale"], (self.packed.scheme, self.packed.inputs, self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: Any, context: Any, *_layout: Any) -> "QuantizedWeight":
        return QuantizedWeight(Packed(parts["codes"], parts["scale"], *context[:2]), context[2])

    def __repr__(self, **_options: Any) -> str:
        return f"QuantizedWeight({list(self.shape)}, int{self.packed.scheme.bits} as {self.dtype})"

    def __setattr__(self, name: str, value: Any) -> None:
        """Gaudi's lazy mode gives parameters its own class, to keep them tied. This stays tied without it."""
        if not str(getattr(value, "__module__", "")).startswith("habana_frameworks."):
            super().__setattr__(name, value)

    def __setitem__(self, _index: Any, _value: Any) -> None:
        raise ExecutionError(_READ_ONLY)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """torch's own would take the shape and the dtype of `value`, and leave the integers as they were."""
        if not isinstance(value, QuantizedWeight):
            raise ExecutionError(_READ_ONLY)
        torch.Tensor.data.__set__(self, value)
        self._hold(value.packed)

    def element_size(self) -> Any:
        return _FractionalSize((self.packed.codes.nbytes + self.packed.scale.nbytes) / self.numel())

    def _moved(self, device: torch.device, copy: bool) -> Packed:
        """The scale keeps its dtype, since rounding it would change every weight."""
        codes, scale = (part.to(device, copy=copy) for part in (self.packed.codes, self.packed.scale))
        return Packed(codes, scale, self.packed.scheme, self.packed.inputs)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear:
            given = dict(zip(("input", "weight", "bias"), args, strict=False), **kwargs or {})
            if isinstance(given["weight"], cls):
                return linear(given["input"], given["weight"].packed, given.get("bias"))
        with without_subclass_torch_function():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:  # in inference mode
            return result
        if operator in (aten.detach.default, aten.alias.default):
            return cls(first.packed, first.dtype)
        if operator in (aten._to_copy.default, aten.clone.default):
            device, dtype = kwargs.get("device") or first.device, kwargs.get("dtype") or first.dtype
            if dtype.is_floating_point:
                return cls(first._moved(device, copy=operator is aten.clone.default), dtype)
        if operator is aten.embedding.default:
            # torch's embedding refuses a negative id. Indexing would wrap it round.
            rows = args[1].flatten()
            rows = rows.where(rows >= 0, len(first.packed.codes))
            return first.packed.floats(rows, first.dtype).view(*args[1].shape, first.packed.inputs)
        if operator in (aten.copy_.default, aten.equal.default) and all(isinstance(a, cls) for a in args[:2]):
            ours, theirs = first.packed, args[1].packed
            if operator is aten.equal.default and ours.scheme == theirs.scheme:  # asked of tied weights
                return ours.codes.equal(theirs.codes) and ours.scale.equal(theirs.scale)
            if operator is aten.copy_.default and first.shape == args[1].shape:  # load_state_dict
                first._hold(args[1]._moved(first.device, copy=True))
                return first
        if schema(operator).is_mutable and isinstance(kwargs.get("out", first), cls):
            raise ExecutionError(_READ_ONLY)
        args, kwargs = pytree.tree_map_only(
            cls, lambda weight: weight.packed.floats(slice(None), weight.dtype), (args, kwargs)
        )
        return operator(*args, **kwargs)


class QuantizedLinear(torch.nn.Linear):
    """Only for speed: `Module.__getattr__` and `__torch_function__` take microseconds each."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        parameters = self._parameters
        weight = parameters.get("weight")
        if type(weight) is not QuantizedWeight:  # someone has replaced it
            return super().forward(input)
        return linear(input, weight.packed, parameters["bias"])
