"""A tensor subclass that stores integers, and behaves as a float weight in any model's code."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from nbutils.checkpoint.read_only import REFUSAL, ReadOnly
from nbutils.checkpoint.weight_operators import OPERATORS
from nbutils.errors import ExecutionError
from nbutils.kernels.int8.linear import operators
from nbutils.kernels.int8.linear.dispatch import linear
from nbutils.kernels.int8.packed import Packed
from nbutils.kernels.int8.scheme import Scheme
from nbutils.torch_internals import make_wrapper_subclass, without_subclass_torch_function


class _FractionalSize(float):
    """Bytes per element. Multiplying by a count gives an int, which `get_memory_footprint` must return."""

    def __rmul__(self, count: float) -> Any:
        return round(float(self) * count)


def rebuild(
    codes: Any, scale: Any, bits: int, group_size: Any, inputs: int, *layout: Any
) -> "QuantizedWeight":
    """Checks all sizes, and so is safe for `torch.load`."""
    return QuantizedWeight(Packed(codes, scale, Scheme(bits, group_size), inputs), *layout)


class QuantizedWeight(ReadOnly):
    """Products and look-ups read the integers. Any other use gets floats, which last for that use only.

    Its floats are those of `packed`, viewed as `sizes`: [out, in], [experts, out, in] or a convolution's.
    With `transposed`, the last two dimensions are then exchanged.
    """

    packed: Packed
    sizes: tuple[int, ...]
    transposed: bool

    def __new__(
        cls,
        packed: Packed,
        dtype: torch.dtype,
        sizes: Sequence[int] = (),
        transposed: bool = False,
        is_parameter: bool = False,
    ) -> "QuantizedWeight":
        like = torch.empty(packed.outputs, packed.inputs, device="meta")
        sizes = tuple((like := like.view(sizes or like.shape)).shape)
        layout = (like.mT.shape, like.mT.stride()) if transposed else (like.shape,)
        with torch.inference_mode(False):  # or `detach` fails inside it
            weight = make_wrapper_subclass(cls, *layout, dtype=dtype, device=packed.codes.device)
        weight._hold(packed, sizes, transposed)
        return torch.nn.Parameter(weight, requires_grad=False) if is_parameter else weight

    def _hold(self, packed: Packed, sizes: tuple[int, ...], transposed: bool) -> None:
        self.__dict__.update(packed=packed, sizes=sizes, transposed=transposed)  # as `__setattr__` is slow
        self.__dict__.update(codes=packed.codes, scale=packed.scale, group_size=packed.scheme.group_size)

    def floats(self) -> torch.Tensor:
        floats = self.packed.floats(slice(None), self.dtype).view(self.sizes)
        return floats.mT if self.transposed else floats

    # With these two, `Module.to` swaps the whole object in place, so tied weights stay tied.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        scheme, layout = self.packed.scheme, (self.dtype, self.sizes, self.transposed)
        return ["codes", "scale"], (scheme.bits, scheme.group_size, self.packed.inputs, *layout)

    @staticmethod
    def __tensor_unflatten__(parts: Any, context: Any, *_layout: Any) -> "QuantizedWeight":
        return rebuild(parts["codes"], parts["scale"], *context)

    def _stable_hash_for_caching(self) -> str:
        """With this, `torch.compile` finds its graphs on disk again."""
        parts = [(part.shape, part.dtype, part.device) for part in (self.codes, self.scale)]
        return repr((parts, self.requires_grad, self.__tensor_flatten__()[1]))

    def __reduce_ex__(self, _protocol: Any) -> Any:
        is_parameter = isinstance(self, torch.nn.Parameter)
        return rebuild, (self.codes, self.scale, *self.__tensor_flatten__()[1], is_parameter)

    def __repr__(self, **_options: Any) -> str:
        return f"QuantizedWeight({list(self.shape)}, int{self.packed.scheme.bits} as {self.dtype})"

    def __setattr__(self, name: str, value: Any) -> None:
        """Gaudi's lazy mode gives parameters its own class, to keep them tied. This stays tied without it."""
        if not str(getattr(value, "__module__", "")).startswith("habana_frameworks."):
            super().__setattr__(name, value)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """torch's own would take the shape and the dtype of `value`, and leave the integers as they were."""
        if not isinstance(value, QuantizedWeight):
            raise ExecutionError(REFUSAL)
        torch.Tensor.data.__set__(self, value)
        self._hold(value.packed, value.sizes, value.transposed)

    def element_size(self) -> Any:
        return _FractionalSize((self.codes.nbytes + self.scale.nbytes) / self.numel())

    def share_memory_(self) -> "QuantizedWeight":
        self.codes.share_memory_()
        self.scale.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.codes.is_shared()

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_torch_function():
            if function is F.linear and not kwargs and is_plain_matrix(args[1]):
                return linear(args[0], args[1].packed, *args[2:])
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        special = OPERATORS.get(operator.name())
        if special and (result := special(*args, **kwargs or {})) is not None:
            return result
        return super().__torch_dispatch__(operator, types, args, kwargs)


def is_plain_matrix(weight: Any) -> bool:
    """A weight that is asked for a gradient goes through autograd instead, which gives it one."""
    if type(weight) is not QuantizedWeight or len(weight.sizes) != 2 or weight.transposed:
        return False
    return not (torch.is_grad_enabled() and weight.requires_grad)


class QuantizedLinear(torch.nn.Linear):
    """Only for speed: `Module.__getattr__` and `__torch_function__` take microseconds each."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self._parameters.get("weight")
        if not is_plain_matrix(weight):
            return super().forward(input)
        if torch.compiler.is_compiling():
            return operators.linear(
                input, weight.codes, weight.scale, weight.group_size, self.bias, None, None
            )
        return linear(input, weight.packed, self._parameters["bias"])


torch.serialization.add_safe_globals([rebuild])
