"""`gpu_arithmetic` emulates a GPU's 16-bit kernels on a CPU, and `half_except` casts a model in part."""

import copy
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from nbutils.errors import InputError, InputTypeError
from nbutils.models.arguments import cast_floats
from nbutils.pytorch.tracing import Tracer, tensors_in
from nbutils.torch_internals import disable_dynamo, dispatch_modes

# MPS has a kernel for `linear`, which other devices turn into `mm` or `addmm`.
MATRIX_PRODUCTS = {"convolution", "linear", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv"}
# A CPU's own 16-bit kernels for these are very slow, or round on the way.
_IN_FLOAT32 = {*MATRIX_PRODUCTS, "_scaled_dot_product_flash_attention_for_cpu", "native_group_norm"}
_RANDOM = {"rand", "randn", "rand_like", "randn_like"}  # one seed gives each dtype other numbers
HALF_DTYPES = (torch.float16, torch.bfloat16)


class Arithmetic(Tracer):
    # The user's code may be compiled, and Dynamo must not trace this.
    __torch_dispatch__ = disable_dynamo(Tracer.__torch_dispatch__)

    def compute(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        if (
            name in _RANDOM
            and (dtype := kwargs.get("dtype") or getattr(args[0], "dtype", None)) in HALF_DTYPES
        ):
            return op(*args, **kwargs | {"dtype": torch.float32}).to(dtype)
        if name in _IN_FLOAT32 and args[0].is_cpu and args[0].dtype in HALF_DTYPES and "out" not in kwargs:
            dtypes = {tensor.dtype for tensor in tensors_in([*args, *kwargs.values()])}
            if len(dtypes) == 1:  # a mixture must fail as it does on a GPU
                return cast_floats(
                    op(*cast_floats(args, torch.float32), **cast_floats(kwargs, torch.float32)), args[0].dtype
                )
        return op(*args, **kwargs)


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
        (torch.nn.Module.half if dtype == torch.float16 else torch.nn.Module.float)(result)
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
