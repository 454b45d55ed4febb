"""Decides for each tensor whether it is quantized, copied, renamed or stacked."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nbutils.checkpoint.format import describe
from nbutils.checkpoint.layers import COPY, LLAMA_LIKE, SENSITIVE, ConfigPath, LayerMap, layers_from_names
from nbutils.checkpoint.source import Checkpoint, refuse_quantized_tensors
from nbutils.errors import InputError
from nbutils.kernels.int8.scheme import Scheme
from nbutils.store.tensor_files import FLOATS, Tensor, same_bytes


@dataclass(frozen=True)
class Plan:
    scheme: Scheme  # as asked
    model: LayerMap
    left_alone: Mapping[str, str]  # reasons by tensor name
    descriptions: Mapping[ConfigPath, Any]  # for config.json; none when every tensor is left alone
    schemes: Mapping[str, Scheme] = field(default_factory=dict)  # by the name of each tensor to quantize

    def with_more_bits(self, keys: Iterable[str]) -> "Plan":
        """These layers go from 4 bits to 8, or from 8 to floating point."""
        schemes, left_alone = dict(self.schemes), dict(self.left_alone)
        for key in keys:
            if schemes[key].bits == 4:
                schemes[key] = Scheme(8)
            else:
                del schemes[key]
                left_alone[key] = SENSITIVE
        descriptions = describe(self.model, schemes) if schemes else {}
        return Plan(self.scheme, self.model, left_alone, descriptions, schemes)

    def outputs(self, tensor: Tensor) -> list[Tensor]:
        """What is stored in its place: the values first, and then their scale."""
        if tensor.name in self.model.stacked:
            return list(self.model.stacked[tensor.name])
        name = self.model.renamed.get(tensor.name, tensor.name)
        if tensor.name in self.left_alone:
            return [replace(tensor, name=name)]
        (rows, inputs), scheme = tensor.shape, self.schemes[tensor.name]
        groups, words = scheme.groups(inputs), -(-inputs * scheme.bits // 32)
        scale = Tensor(f"{name}_scale", tensor.dtype, (rows, groups), tensor.nbytes // inputs * groups)
        if not self.model.packable:
            return [Tensor(name, "I8", tensor.shape, rows * inputs), scale]
        values = Tensor(f"{name}_packed", "I32", (rows, words), 4 * rows * words)
        return [values, scale, Tensor(f"{name}_shape", "I64", (2,), 16)]


def find_layers(config: Mapping[str, Any], tensors: Sequence[Tensor]) -> LayerMap:
    if config.get("model_type") in LLAMA_LIKE and (named := layers_from_names(config, tensors)).linear:
        return named
    from nbutils.checkpoint.skeleton import layers_from_skeleton

    return layers_from_skeleton(config, tensors)


def _int4_group(layers: list[Tensor]) -> int:
    """The largest usual group size that quantizes as many weights as a smaller one would."""
    return max((128, 64, 32), key=lambda size: sum(t.nbytes for t in layers if t.shape[1] % size == 0))


def _why_not(layer: Tensor, group_size: int | None) -> str | None:
    if layer.dtype not in FLOATS or not layer.nbytes:
        return "empty, or not float32, float16 or bfloat16"
    if group_size and layer.shape[1] % group_size:
        return f"{layer.shape[1]} inputs: compressed-tensors needs a multiple of group_size {group_size}"
    return None


def _with_tables(model: LayerMap, tensors: Mapping[str, Tensor]) -> LayerMap:
    """transformers unties weights that are stored twice and differ, so only a true copy is dropped."""
    copies = [key for key, first in model.tied.items() if same_bytes(tensors[key], tensors[first])]
    left_alone = {key: reason for key, reason in model.left_alone.items() if key not in model.tables}
    return replace(
        model,
        linear={**model.linear, **{key: name for key, name in model.tables.items() if key not in copies}},
        left_alone=left_alone | dict.fromkeys(copies, COPY),
        stacked={**model.stacked, **dict.fromkeys(copies, ())},
    )


def make_plan(source: Checkpoint, asked: Scheme, embeddings: bool, plain_rounding: bool) -> Plan:
    refuse_quantized_tensors(source)
    config = source.folder.config
    model = find_layers(config, source.tensors)
    if embeddings:
        model = _with_tables(model, {tensor.name: tensor for tensor in source.tensors})
    layers = [tensor for tensor in source.tensors if tensor.name in model.linear]
    # At 4 bits, a tied embedding does more harm than all other layers together.
    at_8_bits = model.tables if asked.bits == 4 and not plain_rounding else {}
    narrow = [layer for layer in layers if layer.name not in at_8_bits]
    scheme = Scheme(4, _int4_group(narrow)) if asked == Scheme(4) else asked
    schemes = {layer.name: Scheme(8) if layer.name in at_8_bits else scheme for layer in layers}
    unfit = {t.name: reason for t in layers if (reason := _why_not(t, schemes[t.name].group_size))}
    if layers and len(unfit) == len(layers):
        raise InputError(f"no layer can be quantized as asked: {layers[0].name} has {unfit[layers[0].name]}")
    if scheme.bits == 4 and not model.packable:
        raise InputError(
            f"not every transformers can load a {config['model_type']} model from packed weights, and "
            "unpacked int4 would take as much space as int8; use 8 bits"
        )
    chosen = {key: schemes[key] for key in schemes if key not in unfit}
    if not chosen:
        return Plan(scheme, replace(model, renamed={}, stacked={}), model.left_alone, {})
    return Plan(scheme, model, {**model.left_alone, **unfit}, describe(model, chosen), chosen)
