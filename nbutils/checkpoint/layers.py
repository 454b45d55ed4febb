"""Records which tensors are linear layers, and finds them without torch where the names are enough."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nbutils.store.tensor_files import Tensor

EMBEDDING = "embedding: a table that is looked up, not multiplied"
HEAD = "output head: often tied to the embedding, and its error goes straight into the result"
VECTOR = "norm, bias or other vector: small and sensitive"
SENSITIVE = "sensitive: at 8 bits it took the model past the quality limit"
CONVERTED = "converted before"
COPY = "tied: a copy of the embedding, so it is not stored again"
ROUTER = "router or gate: a small error can change its choice"
OUTSIDE = "outside the repeated blocks, or too narrow: small and sensitive"
COPIED_PART = "this part of a pipeline is copied"
UNUSED = "not a weight that this architecture loads"

# For these the tensor names are enough, which saves the seconds that importing transformers takes.
# A test compares each with transformers' own answer.
LLAMA_LIKE = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"),
    *("phi3", "smollm3", "olmo2", "granite"),
)
_TIED_BY_DEFAULT = ("gemma", "gemma2", "gemma3_text", "smollm3")
_TABLES = ("model.embed_tokens.weight", "embed_tokens.weight", "lm_head.weight")
_PROJECTION = re.compile(r"(?:model\.)?(layers\.(\d+)\.(?:self_attn|mlp)\.\w+_proj)\.weight")
IS_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)").search
_FEWEST_INPUTS = 32  # for fewer, as in a depthwise convolution, the scales would take much of the gain
ConfigPath = tuple[str, ...]  # the keys that lead to a part of config.json


@dataclass(frozen=True)
class Tower:
    """A part of a model that has a config of its own, and so can be loaded alone."""

    module: str = ""
    needs_original_names: bool = False  # whether it finds its weights under their original names only


@dataclass(frozen=True)
class LayerMap:
    """Module names are those of the base model, which a model with a head puts under `prefix`."""

    prefix: str
    linear: Mapping[str, str]  # module names by tensor name
    left_alone: Mapping[str, str]  # reasons by tensor name
    other_linear: Sequence[str] = ()  # modules that must stay as they are
    packable: bool = True  # whether the model can be loaded while its layers have no `weight`
    renamed: Mapping[str, str] = field(default_factory=dict)  # the model's own name, by tensor name
    stacked: Mapping[str, Tensor] = field(default_factory=dict)  # the tensor that another is a part of
    tables: Mapping[str, str] = field(default_factory=dict)  # as `linear`, for token embeddings and the head
    tied: Mapping[str, str] = field(default_factory=dict)  # the table that another is tied to, by tensor name
    towers: Mapping[ConfigPath, Tower] = field(default_factory=dict)
    # The [out, in] matrices of those in `linear` that are not one themselves: experts, Conv1D, convolutions.
    matrices: Mapping[str, Sequence[Tensor]] = field(default_factory=dict)
    # Those in `linear` that transformers or diffusers cannot load once they are quantized.
    need_our_loader: Collection[str] = frozenset()

    def matrices_of(self, tensor: Tensor) -> Sequence[Tensor]:
        """Under the names that they are stored with."""
        name = self.renamed.get(tensor.name, tensor.name)
        return self.matrices.get(tensor.name) or [replace(tensor, name=name)]


def natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def layers_from_names(config: Mapping[str, Any], tensors: Sequence[Tensor]) -> LayerMap:
    linear, left_alone, depth = {}, {}, config.get("num_hidden_layers") or math.inf
    for tensor in tensors:
        if len(tensor.shape) < 2:
            left_alone[tensor.name] = VECTOR
        elif len(tensor.shape) == 2 and (hit := _PROJECTION.fullmatch(tensor.name)) and int(hit[2]) < depth:
            linear[tensor.name] = hit[1]
        elif tensor.name.endswith("embed_tokens.weight"):
            left_alone[tensor.name] = EMBEDDING
        else:
            left_alone[tensor.name] = HEAD if tensor.name in ("lm_head.weight", "score.weight") else UNUSED
    tables = {key: key.split(".")[-2] for key in _TABLES if key in left_alone}
    is_tied = config.get("tie_word_embeddings", config["model_type"] in _TIED_BY_DEFAULT)
    tied = {key: next(iter(tables)) for key in list(tables)[1:] if is_tied}
    return LayerMap("model", linear, left_alone, tables=tables, tied=tied)


def layers_from_shapes(tensors: Sequence[Tensor]) -> LayerMap:
    """For diffusers. A quantized weight serves any kind of layer, so the class need not be known."""
    matrices, left_alone = {}, {}
    for tensor in tensors:
        name, inputs = tensor.name, math.prod(tensor.shape[1:])
        if len(tensor.shape) < 2:
            left_alone[name] = VECTOR
        elif not re.fullmatch(r".*\.\d+\..*\.weight", name) or inputs < _FEWEST_INPUTS:
            left_alone[name] = OUTSIDE
        elif IS_ROUTER(name):
            left_alone[name] = ROUTER
        else:
            matrices[name] = [replace(tensor, shape=(tensor.shape[0], inputs))]
    linear = {name: name.removesuffix(".weight") for name in matrices}
    return LayerMap("", linear, left_alone, matrices=matrices, need_our_loader=linear)
