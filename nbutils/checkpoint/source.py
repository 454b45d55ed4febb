"""Lists a checkpoint's tensors, groups quantized ones into layers, and checks that all are complete."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from nbutils.checkpoint.format import schemes_of
from nbutils.errors import InputError
from nbutils.kernels.int8.scheme import Scheme
from nbutils.models.folder import ModelFolder
from nbutils.models.kinds import TRANSFORMERS, Kind, refusal
from nbutils.store.folders import read_json
from nbutils.store.tensor_files import FLOATS, Tensor, as_floats, read_blocks, read_header

_INTEGERS = {f"{kind[0].upper()}{n}": f"{kind}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)}
DTYPES = FLOATS | _INTEGERS | {"F64": "float64", "C64": "complex64", "BOOL": "bool"}  # others are quantized
ORIGINALS = (*TRANSFORMERS, Kind.DIFFUSERS_MODEL, Kind.DIFFUSERS_PIPELINE)
_CONVERTED_PARTS = ("text_encoder", "transformer", "unet")
_SUFFIXES = ("", "_packed", "_scale", "_shape")
_QUANTIZED_KEY = re.compile(r"\.(qweight|weight_packed|weight_scale(_inv)?|SCB|weight\.absmax)$")


@dataclass(frozen=True)
class Checkpoint:
    folder: ModelFolder
    shards: Sequence[Sequence[Tensor]]

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensors in self.shards for tensor in tensors]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def with_stacks(self, stacked: Mapping[str, Tensor]) -> "Checkpoint":
        """`stacked` maps a tensor's name to its stack. Each stack takes the place of its last tensor."""
        last = {stacked.get(tensor.name, tensor).name: tensor.name for tensor in self.tensors}
        kept = set(last.values())
        shards = [[stacked.get(t.name, t) for t in tensors if t.name in kept] for tensors in self.shards]
        return replace(self, shards=list(filter(None, shards)))


@dataclass(frozen=True)
class StoredModel:
    """The checkpoints that we convert, by pipeline part. A single model is one part with an empty name."""

    folder: ModelFolder
    parts: Mapping[str, Checkpoint]

    def with_part(self, name: str, part: Checkpoint) -> "StoredModel":
        return replace(self, parts={**self.parts, name: part})


def read_checkpoint(folder: ModelFolder) -> Checkpoint:
    path, name, files = folder.download_for_loading(), folder.name, folder.weights
    shards = [read_header(path / file) for file in files if not file.endswith(".json")]
    checkpoint = Checkpoint(folder, shards)
    counts = Counter(tensor.name for tensor in checkpoint.tensors)
    if not counts:
        raise InputError(f"{name} holds no tensors")
    index = read_json(path / files[0])["weight_map"] if files[0].endswith(".json") else {}
    for key, shard in index.items():
        if key not in counts:
            raise InputError(f"the index of {name} puts {key} in {shard}, but it is missing from every shard")
    if twice := [key for key, count in counts.items() if count > 1]:
        raise InputError(f"{name} has {twice[0]} in more than one shard")
    return checkpoint


def read_model(folder: ModelFolder, tool: str, kinds: Collection[Kind]) -> StoredModel:
    """Of a pipeline, the text encoders and then the denoisers, which must be of those `kinds`."""
    if not folder.is_pipeline:
        return StoredModel(folder, {"": read_checkpoint(folder)})
    folder.download_for_loading()
    parts = {name: folder.part(name) for name in folder.part_names}
    chosen = sorted(name for name in parts if parts[name].weights and name.startswith(_CONVERTED_PARTS))
    if not any(name.startswith(_CONVERTED_PARTS[1:]) for name in chosen):
        raise InputError(f"{folder.name} has no part named transformer or unet; give the folder of one part")
    if wrong := [parts[name] for name in chosen if parts[name].kind not in kinds]:
        raise refusal(tool, wrong[0].name, wrong[0].kind)
    return StoredModel(folder, {name: read_checkpoint(parts[name]) for name in chosen})


def refuse_quantized_tensors(checkpoint: Checkpoint) -> None:
    """For a checkpoint whose config.json does not say that it is quantized."""
    for tensor in checkpoint.tensors:
        is_narrow = tensor.name.endswith(".weight") and tensor.dtype.startswith(("I8", "U8", "F8", "F4"))
        if is_narrow or _QUANTIZED_KEY.search(tensor.name):
            raise InputError(f"{checkpoint.folder.name} is already quantized ({tensor.name})")


@dataclass(frozen=True)
class StoredLayer:
    values: Tensor
    scale: Tensor
    scheme: Scheme
    inputs: int
    sizes: tuple[int, ...]  # with `transposed`, as for `QuantizedWeight`
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.sizes[:-2], *self.sizes[:-3:-1]) if self.transposed else self.sizes

    def rows(self, ranges: Sequence[range]) -> "StoredLayer":
        """Those parts of the first of `sizes`."""
        each, sizes = self.values.shape[0] // self.sizes[0], (sum(map(len, ranges)), *self.sizes[1:])
        channels = [range(rows.start * each, rows.stop * each) for rows in ranges]
        return replace(self, values=self.values.rows(channels), scale=self.scale.rows(channels), sizes=sizes)


def find_layer(name: str, tensors: Mapping[str, Tensor], scheme: Scheme) -> StoredLayer | None:
    """None unless its tensors are all there and fit each other."""
    plain, packed, scale, shape = (tensors.get(name + end) for end in _SUFFIXES)
    if packed and not plain and shape and (shape.dtype, shape.shape) in (("I64", (2,)), ("I32", (2,))):
        rows, inputs = next(read_blocks(shape)).view(DTYPES[shape.dtype]).tolist()
        values, expected = packed, ("I32", (rows, -(-inputs * scheme.bits // 32)))
    elif plain and not packed and len(plain.shape) == 2 and scheme.bits == 8:
        (rows, inputs), values, expected = plain.shape, plain, ("I8", plain.shape)
    else:
        return None
    if scale and scale.dtype in FLOATS and scale.shape == (rows, scheme.groups(inputs)) and values.nbytes:
        fits = (values.dtype, values.shape) == expected
        return StoredLayer(values, scale, scheme, inputs, (rows, inputs)) if fits else None
    return None


def read_stored_tensors(checkpoint: Checkpoint) -> dict[str, StoredLayer | Tensor]:
    """Layers and tensors, by their original names. A layer's shapes tell which scheme it has."""
    tensors, source = {tensor.name: tensor for tensor in checkpoint.tensors}, checkpoint.folder.name
    schemes = schemes_of(source, checkpoint.folder.config)
    layers: dict[str, StoredLayer] = {}
    for tensor in checkpoint.tensors:
        module, _, part = tensor.name.rpartition(".")
        name = f"{module}.weight"
        if tensor.dtype not in DTYPES or part in ("weight_zero_point", "weight_g_idx", "input_scale"):
            raise InputError(f"{source} was quantized by another tool ({tensor.name}); convert the original")
        is_quantized = part in ("weight_packed", "weight_scale") or (part, tensor.dtype) == ("weight", "I8")
        if not is_quantized or name in layers:
            continue
        if not (layer := next(filter(None, (find_layer(name, tensors, scheme) for scheme in schemes)), None)):
            raise InputError(
                f"{source} is damaged: the integers and the scale of {module} are incomplete, or "
                "do not fit each other and config.json; convert the original again"
            )
        scales = (as_floats(block, layer.scale.dtype) for block in read_blocks(layer.scale))
        if not all(np.isfinite(block).all() for block in scales):
            raise InputError(
                f"{source} is damaged: {layer.scale.name} holds NaN or infinity; convert the original again"
            )
        layers[name] = layer
    parts = {name + end for name in layers for end in _SUFFIXES}
    return {**layers, **{name: tensor for name, tensor in tensors.items() if name not in parts}}
