"""Has `generate` compile its step, with a static cache, on any device."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from nbutils.errors import InputError
from nbutils.models.transformers_internals import compile_everywhere, generates_with_static_cache
from nbutils.torch_internals import maybe_mark_dynamic, pytree
from torch.overrides import TorchFunctionMode

_COMPILERS = {"darwin": "clang++", "win32": "cl"}
_STEPS: WeakKeyDictionary[Any, tuple[Any, Callable]] = WeakKeyDictionary()  # with the state it was made for


class _OneQueryAttention(TorchFunctionMode):
    """Attention for one token as sums, which compile to loops. torch's kernel needs a copy of the cache."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if function is F.scaled_dot_product_attention and len(args) == 3 and args[0].is_cpu:
            query, key, value = args
            mask, scale = options.pop("attn_mask", None), options.pop("scale", None) or key.shape[-1] ** -0.5
            if query.shape[-2] == 1 and mask is not None and not any(options.values()):
                scores = (query.float() * key.float()).sum(-1)[..., None, :] * scale
                scores = scores.where(mask, -1e30) if mask.dtype == torch.bool else scores + mask
                return (scores.softmax(-1).mT * value.float()).sum(-2, keepdim=True).to(query.dtype)
        return function(*args, **kwargs or {})


def _step(model: Any, **inputs: Any) -> Any:
    with _OneQueryAttention():
        return model(**inputs)


def _state(value: Any) -> Any:
    """What a graph may depend on: settings by value, and tensors and other objects by identity."""
    if isinstance(value, dict):
        return [
            (key, _state(item)) for key, item in value.items() if not (isinstance(item, dict) and not item)
        ]
    if isinstance(value, list | tuple | set):
        return [*map(_state, value)]
    if isinstance(value, torch.Tensor):
        return id(value), type(value), value.dtype, value.device, value.shape
    return value if isinstance(value, int | float | str | None) else (id(value), type(value))


def _allow_any_length(inputs: Mapping[str, Any]) -> None:
    """Marks the cache's length as dynamic, so that a longer answer is not compiled again."""
    layers = [layer for value in inputs.values() for layer in getattr(value, "layers", ())]  # of the cache
    lengths = [(getattr(layer, name, None), 2) for layer in layers for name in ("keys", "values")]
    for tensor, dim in lengths + [(mask, 3) for mask in pytree.tree_leaves(inputs.get("attention_mask"))]:
        if isinstance(tensor, torch.Tensor) and tensor.ndim == 4:
            maybe_mark_dynamic(tensor, dim)


def _compiled_call(model: Any, _settings: Any) -> Callable:
    """Dynamo checks each module before each token, which takes a small model a fifth of its time.

    So those checks are left out, and the modules are compared here, once for each `generate`.
    """
    own = {key: value for key, value in vars(model).items() if isinstance(value, dict)}
    state = _state([own, model.config.to_dict(), *map(vars, [*model.modules()][1:])])
    if model not in _STEPS or _STEPS[model][0] != state:
        own_step = FunctionType(_step.__code__.replace(), globals())  # Dynamo keeps its graphs with the code
        options = {
            "guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe,
            "size_asserts": False,
        }
        _STEPS[model] = state, torch.compile(own_step, options=options)
    step, is_first = _STEPS[model][1], True

    def call(**inputs: Any) -> Any:
        nonlocal is_first
        if is_first:
            _allow_any_length(inputs)
        is_first = False
        return step(model, **inputs)

    return call


def compile_generate(model: Any) -> None:
    kind, compiler = type(model).__name__, os.environ.get("CXX") or _COMPILERS.get(sys.platform, "g++")
    if not generates_with_static_cache(model):
        raise InputError(f"a {kind} does not generate with a static cache; give it to torch.compile yourself")
    if model.device.type not in ("cpu", "cuda", "xpu"):
        raise InputError(f"compile=True is for the CPU, CUDA and XPU, not for {model.device}")
    if not shutil.which(compiler):
        raise InputError(f"compile=True needs a C++ compiler, and {compiler} is not on the PATH")
    model.generation_config.cache_implementation = "static"
    model.generation_config.compile_config = compile_everywhere()
    vars(model)["get_compiled_call"] = MethodType(_compiled_call, model)
