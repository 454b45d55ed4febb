"""Decides what becomes of each tensor, and says so in compressed-tensors' terms."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbutils.checkpoint.outline import CONVERTED, LLAMA_LIKE, Outline, by_names
from nbutils.checkpoint.source import Source
from nbutils.checkpoint.tensor_files import Tensor
from nbutils.kernels.int8.scheme import Scheme

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class Plan:
    scheme: Scheme
    model: Outline
    left_alone: Mapping[str, str]  # reasons by tensor name
    quantization_config: Mapping[str, Any] | None  # None when every tensor is left alone

    def outputs(self, tensor: Tensor) -> list[Tensor]:
        """What is stored in its place: the values first, and then their scale."""
        if tensor.name in self.model.stacked:
            return list(self.model.stacked[tensor.name])
        name = self.model.renamed.get(tensor.name, tensor.name)
        if tensor.name in self.left_alone:
            return [replace(tensor, name=name)]
        rows, inputs = tensor.shape
        groups, words = self.scheme.groups(inputs), -(-inputs * self.scheme.bits // 32)
        scale = Tensor(f"{name}_scale", tensor.dtype, (rows, groups), tensor.nbytes // inputs * groups)
        if not self.model.packable:
            return [Tensor(name, "I8", tensor.shape, rows * inputs), scale]
        values = Tensor(f"{name}_packed", "I32", (rows, words), 4 * rows * words)
        return [values, scale, Tensor(f"{name}_shape", "I64", (2,), 16)]


def outline(config: Mapping[str, Any], tensors: Sequence[Tensor]) -> Outline:
    if config.get("model_type") in LLAMA_LIKE and (named := by_names(tensors)).linear:
        return named
    from nbutils.checkpoint.skeleton import ask_transformers

    return ask_transformers(config, tensors)


def _int4_group(layers: list[Tensor]) -> int:
    """The largest usual size that leaves no more behind than a smaller one would."""
    return max((128, 64, 32), key=lambda size: sum(t.nbytes for t in layers if t.shape[1] % size == 0))


def _why_not(layer: Tensor, group_size: int | None) -> str | None:
    if layer.dtype not in FLOATS or not layer.nbytes:
        return "empty, or not float32, float16 or bfloat16"
    if group_size and layer.shape[1] % group_size:
        return f"{layer.shape[1]} inputs: compressed-tensors needs a multiple of group_size {group_size}"
    return None


def _quantization_config(model: Outline, keys: set[str], scheme: Scheme) -> dict[str, Any]:
    # Targets are names, not the class Linear, so that a new head on the same base is not taken for quantized.
    def pattern(module: str) -> str:
        return rf"re:({re.escape(model.prefix)}\.)?{re.escape(module)}$"

    def modules(keys: Collection[str]) -> set[str]:
        """Also by their stored names, which are the modules' in an older transformers."""
        stored = (model.renamed.get(key, key).removeprefix(f"{model.prefix}.") for key in keys)
        return {*(model.linear[key] for key in keys), *(key.removesuffix(".weight") for key in stored)}

    chosen = modules(keys)
    targets = sorted({re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", pattern(module)) for module in chosen})
    others = {*model.other_linear, *modules(model.linear)} - chosen
    caught = [name for name in sorted(others) if any(re.match(target[3:], name) for target in targets)]
    weights = {
        "num_bits": scheme.bits,
        "type": "int",
        "symmetric": True,
        "strategy": "group" if scheme.group_size else "channel",
        "group_size": scheme.group_size,
        "dynamic": False,
    }
    stored_as = "pack-quantized" if model.packable else "int-quantized"
    return {
        "quant_method": "compressed-tensors",
        "format": stored_as,
        "quantization_status": "compressed",
        # Otherwise the weights return at the first forward() only, which an encoder's generate() bypasses.
        "run_compressed": False,
        "config_groups": {"group_0": {"targets": targets, "weights": weights, "format": stored_as}},
        "ignore": ["lm_head", *map(pattern, caught)],
    }


def make_plan(source: Source, asked: Scheme) -> Plan:
    config = dict(source.config)
    earlier = config.pop("quantization_config", None)
    model = outline(config, source.tensors)
    if earlier and not model.stacked:
        raise ValueError(f"{source.folder} is already quantized, says its config.json; convert the original")
    if earlier:  # an earlier release's output, of which only the experts change
        kept = {tensor.name: CONVERTED for tensor in source.tensors}
        return Plan(asked, replace(model, renamed={}), kept, earlier)
    layers = [tensor for tensor in source.tensors if tensor.name in model.linear]
    scheme = Scheme(4, _int4_group(layers)) if asked == Scheme(4) else asked
    unfit = {layer.name: reason for layer in layers if (reason := _why_not(layer, scheme.group_size))}
    if layers and len(unfit) == len(layers):
        raise ValueError(f"no layer can be quantized as asked: {layers[0].name} has {unfit[layers[0].name]}")
    if scheme.bits == 4 and not model.packable:
        raise ValueError(
            f"not every transformers can load a {config['model_type']} model from packed weights, and "
            "unpacked int4 would take as much room as int8; use 8 bits"
        )
    chosen = model.linear.keys() - unfit
    if not chosen:
        return Plan(scheme, replace(model, renamed={}, stacked={}), model.left_alone, None)
    return Plan(scheme, model, {**model.left_alone, **unfit}, _quantization_config(model, chosen, scheme))
