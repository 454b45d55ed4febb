"""Which of a checkpoint's tensors are linear layers. Shapes cannot tell: an embedding is a matrix too."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nbutils.checkpoint.tensor_files import Tensor

EMBEDDING = "embedding: a table that is looked up, not multiplied"
HEAD = "output head: often tied to the embedding, and its error goes straight into the result"
VECTOR = "norm, bias or other vector: small and sensitive"
CONVERTED = "converted before"
UNUSED = "not a weight that this architecture loads"

# Their names say it all, which saves the seconds that importing transformers takes. A test holds each
# against transformers' own answer.
LLAMA_LIKE = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"),
    *("phi3", "smollm3", "olmo2", "granite"),
)
_PROJECTION = re.compile(r"(?:model\.)?(layers\.\d+\.(?:self_attn|mlp)\.\w+_proj)\.weight")


@dataclass(frozen=True)
class Outline:
    """Module names are those of the base model, which a model with a head puts under `prefix`."""

    prefix: str
    linear: Mapping[str, str]  # module names by tensor name
    left_alone: Mapping[str, str]  # reasons by tensor name
    other_linear: Sequence[str] = ()  # modules that must stay as they are
    packable: bool = True  # whether the model can be loaded while its layers have no `weight`
    renamed: Mapping[str, str] = field(default_factory=dict)  # the model's own name, by tensor name
    stacked: Mapping[str, Sequence[Tensor]] = field(default_factory=dict)  # what is stored in its place


def natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def by_names(tensors: Sequence[Tensor]) -> Outline:
    linear, left_alone = {}, {}
    for tensor in tensors:
        if len(tensor.shape) < 2:
            left_alone[tensor.name] = VECTOR
        elif len(tensor.shape) == 2 and (match := _PROJECTION.fullmatch(tensor.name)):
            linear[tensor.name] = match[1]
        elif tensor.name.endswith("embed_tokens.weight"):
            left_alone[tensor.name] = EMBEDDING
        else:
            left_alone[tensor.name] = HEAD if tensor.name in ("lm_head.weight", "score.weight") else UNUSED
    return Outline("model", linear, left_alone)
