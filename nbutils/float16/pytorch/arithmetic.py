"""`gpu_arithmetic` emulates a GPU's 16-bit kernels on a CPU, and `half_except` casts a model in part."""

import copy
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from nbutils.errors import InputError, InputTypeError
from nbutils.float16.roundings import dither
from nbutils.models.arguments import cast_floats
from nbutils.pytorch.tracing import Tracer, tensors_in
from nbutils.torch_internals import disable_dynamo, dispatch_modes

# MPS has a kernel for `linear`, which other devices turn into `mm` or `addmm`.
MATRIX_PRODUCTS = {
    *("convolution", "linear", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv"),
    *("_grouped_mm", "grouped_mm_fallback"),
}
# A CPU's own 16-bit kernels for these are very slow, or round on the way.
_IN_FLOAT32 = {*MATRIX_PRODUCTS, "_scaled_dot_product_flash_attention_for_cpu", "native_group_norm"}
# One seed gives each dtype other numbers.
_RANDOM = {
    *("rand", "randn", "rand_like", "randn_like", "normal", "uniform", "bernoulli", "multinomial"),
    *("exponential", "log_normal", "cauchy", "poisson", "_standard_gamma"),
}
HALF_DTYPES = (torch.float16, torch.bfloat16)
_CASTS = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float32: "float"}


class Arithmetic(Tracer):
    # The user's code may be compiled, and Dynamo must not trace this.
    __torch_dispatch__ = disable_dynamo(Tracer.__torch_dispatch__)
    rng: np.random.Generator | None = None  # dithers the rounding of sums, on any device

    def compute(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        is_random = name.removesuffix("_") in _RANDOM
        if "out" in kwargs or not (is_random or (name in _IN_FLOAT32 and (args[0].is_cpu or self.rng))):
            return op(*args, **kwargs)
        dtypes = {t.dtype for t in tensors_in([*args, *kwargs.values()]) if t.is_floating_point()}
        dtype, *others = [kwargs["dtype"]] if kwargs.get("dtype") else dtypes or [None]
        if dtype not in HALF_DTYPES or others:  # a mixture must fail as it does on a GPU
            return op(*args, **kwargs)
        kwargs = kwargs | {"dtype": torch.float32} if kwargs.get("dtype") else kwargs
        result = op(*cast_floats(args, torch.float32), **cast_floats(kwargs, torch.float32))
        if self.rng and not is_random:
            first = tensors_in([result])[0]
            first *= torch.from_numpy(dither(first.numel(), self.rng)).to(first.device).view(first.shape)
        return args[0].copy_(result) if name.endswith("_") else cast_floats(result, dtype)


def gpu_arithmetic() -> AbstractContextManager[Any]:
    """Inside this block a CPU does float16 and bfloat16 as a GPU does, at about float32's speed.

    Products are summed in float32 and stored in 16 bits. Other devices use their own kernels.
    """
    is_on = any(isinstance(mode, Arithmetic) for mode in dispatch_modes())
    return nullcontext() if is_on else Arithmetic()  # a second would hide the dtypes from a check's


def copy_of(
    model: torch.nn.Module, dtype: torch.dtype | None = None, *, share: bool = False
) -> torch.nn.Module:
    """With `share`, parameters that already have the dtype keep their memory."""
    # The older weight_norm leaves a computed tensor on its module, which deepcopy refuses.
    held = (value for module in model.modules() for value in vars(module).values())
    memo = {id(t): t.detach().clone() for t in held if isinstance(t, torch.Tensor) and not t.is_leaf}
    for weight in model.parameters():
        if type(weight) is torch.nn.Parameter and weight.is_floating_point():  # one write, not two
            data = weight.data.to(dtype=dtype, copy=not share)
            memo[id(weight)] = torch.nn.Parameter(data, weight.requires_grad)
    with torch.no_grad():  # or a scripted module's copy would refer to the original
        result = copy.deepcopy(model, memo)
    if dtype:  # torch's own, as transformers and diffusers override these to warn
        getattr(torch.nn.Module, _CASTS[dtype])(result)
    return result


def check_names(model: torch.nn.Module, names: Collection[str], *, weights_too: bool = False) -> None:
    if isinstance(names, str):
        raise InputTypeError(f"give a list of names, such as [{names!r}]")
    known = {name for name, _ in model.named_modules(remove_duplicate=False) if name}
    if unknown := sorted(set(names) - known - set(model.state_dict() if weights_too else ())):
        raise InputError(f"{type(model).__name__} has no module {unknown[0]!r}; see its named_modules()")


def is_inside(name: str, modules: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def half_except(model: torch.nn.Module, names: Collection[str]) -> torch.nn.Module:
    """A float16 copy, in which the named modules compute in float32. Hooks cast what goes in and out."""
    check_names(model, names)
    result = copy_of(model, torch.float16)
    for name in sorted(set(names)):
        if not is_inside(name, set(names) - {name}):
            kept = copy_of(model.get_submodule(name), torch.float32)
            kept.register_forward_pre_hook(lambda _, *x: cast_floats(x, torch.float32), with_kwargs=True)
            kept.register_forward_hook(lambda _, __, output: cast_floats(output, torch.float16))
            result.set_submodule(name, kept)
    return result
