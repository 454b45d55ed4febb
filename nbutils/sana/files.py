"""Picks the files of a diffusers Sana that conversion needs. A repository holds several copies of them."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from nbutils.errors import InputError
from nbutils.models.files import graph_files, part_weights
from nbutils.models.kinds import Kind, classify, refusal
from nbutils.store.folders import read_json

PARTS = ("text_encoder", "transformer", "vae")
_REQUIRED = (
    "model_index.json",
    "scheduler/scheduler_config.json",
    "tokenizer/tokenizer_config.json",
    *(f"{part}/config.json" for part in PARTS),
)
# The unnamed variant is often float32, and twice the size.
weights_of = partial(part_weights, variants=("fp16", "bf16", None))


def select_files(name: str, sizes: Mapping[str, int], folder: Path | None) -> dict[str, int]:
    config = read_json(folder / "config.json") if folder and "config.json" in sizes else {}
    if Kind.DIFFUSERS_PIPELINE not in (kinds := classify(sizes, graph_files(folder, sizes), config)):
        wrong_kind = refusal("Sana's converter", name, kinds[0], sizes)
        raise InputError(f"{wrong_kind}. A Sana in diffusers' format has a name that ends in _diffusers")
    for file in _REQUIRED:
        if file not in sizes:
            raise InputError(
                f"{name} is not a Sana in diffusers' format: it has no {file}. A Sana's name on the hub ends "
                "in _diffusers; for a model of another kind, use nbutils.check_float16 (notebook 03)"
            )
    chosen = [*_REQUIRED, *(file for file in sizes if re.fullmatch("tokenizer/[^/]+", file))]
    if not {"tokenizer/tokenizer.json", "tokenizer/tokenizer.model"} & set(chosen):
        raise InputError(f"{name} has no tokenizer/tokenizer.json")
    for part in PARTS:
        _, weights = weights_of(part, sizes, folder)
        if not weights:
            raise InputError(
                f"{name} has no complete safetensors weights in {part}/: a shard may be missing, "
                "and pickled .bin files are not read"
            )
        chosen += weights
    return {file: sizes[file] for file in chosen}
