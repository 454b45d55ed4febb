"""`load_quantized`: a model or a pipeline of its library's own class, whose weights stay integers."""

from pathlib import Path
from typing import Any, NoReturn

import torch
from nbutils.checkpoint import load_transformers
from nbutils.checkpoint.compiled import compile_generate
from nbutils.checkpoint.format import schemes_of
from nbutils.checkpoint.lazy_tensors import LazyTensor
from nbutils.checkpoint.migrate import is_float_copy
from nbutils.checkpoint.source import Checkpoint, StoredModel, read_model, read_stored_tensors
from nbutils.checkpoint.weight import QuantizedLinear, QuantizedWeight
from nbutils.errors import ExecutionError, InputError, InputTypeError
from nbutils.extras import explain_missing_extra
from nbutils.models.folder import open_model
from nbutils.models.kinds import CONVERTED_KINDS, TRANSFORMERS, Kind
from nbutils.models.transformers_internals import is_model_class
from nbutils.pytorch.devices import torch_device
from nbutils.store.tensor_files import FLOATS


def _refuse_saving(*_arguments: Any, **_options: Any) -> NoReturn:
    raise ExecutionError("a model from load_quantized cannot be saved; copy the folder that it came from")


def _integers(module: torch.nn.Module) -> list[QuantizedWeight]:
    return [weight for weight in module.parameters() if isinstance(weight, QuantizedWeight)]


def _load_part(part: Checkpoint, lazy: type[LazyTensor], model_class: Any, dtype: torch.dtype) -> Any:
    stored = read_stored_tensors(part)
    if "_class_name" in part.folder.config:
        from nbutils.checkpoint.load_diffusers import load_model

        model = load_model(part.folder, {name: lazy(one) for name, one in stored.items()}, dtype)
    else:
        model = load_transformers.load_model(part.folder, stored, lazy, model_class, dtype)
    for weight in _integers(model):
        weight.requires_grad_(False)
    for module in model.modules():
        integers = _integers(module)
        if integers and type(module) is torch.nn.Linear:
            module.__class__ = QuantizedLinear
        elif integers and hasattr(module, "save_pretrained"):
            vars(module)["save_pretrained"] = _refuse_saving
    return model


def load_model(
    source: StoredModel, lazy: type[LazyTensor], dtype: torch.dtype, model_class: Any = None
) -> Any:
    with explain_missing_extra("A diffusers model", "float16"), torch.inference_mode(False):
        parts = {name: _load_part(part, lazy, model_class, dtype) for name, part in source.parts.items()}
        if not source.folder.is_pipeline:
            return parts[""]
        from nbutils.checkpoint.load_diffusers import load_pipeline

        return load_pipeline(source.folder, parts, dtype)


def open_quantized(name: str | Path, tool: str) -> StoredModel:
    kinds = *CONVERTED_KINDS, *TRANSFORMERS
    source = read_model(open_model(name, tool, kinds), tool, kinds)
    for part in source.parts.values():
        if not schemes_of(part.folder.name, part.folder.config):
            read_stored_tensors(part)  # refuses integers that config.json does not describe
            if not is_float_copy(part):
                raise InputError(
                    f"{part.folder.name} is not quantized; convert it first, with nbutils.convert_checkpoint"
                )
    return source


def _own_dtype(part: Checkpoint) -> str:
    said = str(part.folder.config.get("dtype") or part.folder.config.get("torch_dtype"))
    stored = next((FLOATS[tensor.dtype] for tensor in part.tensors if tensor.dtype in FLOATS), "float32")
    return said if said in FLOATS.values() else stored


def load_quantized(
    source: str | Path,
    model_class: Any = None,
    *,
    device: str | torch.device = "auto",
    dtype: torch.dtype | str | None = None,
    compile: bool = False,
) -> Any:
    """A transformers or diffusers model, or a pipeline, from `convert_checkpoint`'s output.

    `model_class` defaults to the class that the config names, and `dtype` as in its library: to the
    checkpoint's own for transformers, and to float32 for diffusers.
    With `compile`, the first `generate` compiles its step, and tokens then come faster.
    """
    place, named = torch_device(device), str(dtype).removeprefix("torch.")
    if dtype is not None and named not in ("auto", *FLOATS.values()):
        raise InputError(f"dtype must be torch.float32, float16, bfloat16 or None, not {dtype!r}")
    if model_class is not None and not is_model_class(model_class):
        given = model_class if isinstance(model_class, str | type) else type(model_class).__name__ + "(...)"
        raise InputTypeError(f"model_class must be a class such as transformers.AutoModel, not {given!r}")

    found = open_quantized(source, "load_quantized")
    if (is_diffusers := found.folder.kind is Kind.QUANTIZED_DIFFUSERS) and model_class:
        raise InputError(
            f"{found.folder.name} is from diffusers, and loads as its own class; leave model_class out"
        )
    named = named if named in FLOATS.values() else "float32" if is_diffusers else _own_dtype(found.parts[""])
    model = load_model(found, LazyTensor, getattr(torch, named), model_class).to(place)
    if compile:
        compile_generate(model)
    return model
