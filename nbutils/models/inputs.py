"""Text, a photograph and a voice, through a model folder's own tokenizer or processor."""

from collections.abc import Set
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from nbutils.errors import InputError, last_line
from nbutils.store.folders import read_json

_TEXTS = (
    "Summarize: The ferry left at 6:45, twenty minutes late. By noon the fog had lifted, and its 312 "
    'passengers could see the lighthouse. "Will we still make the train?" asked a boy.',
    "Translate to German: Water boils at 100 degrees, but on a high mountain it boils sooner, so the "
    "climbers' rice (which they had carried for three days) stayed hard!",
)


def photograph() -> Any:
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    return Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).convert("RGB")


def _voice(rate: int) -> np.ndarray:
    """Three seconds of hummed syllables, with a wandering pitch, pauses and a little noise."""
    time = np.arange(3 * rate) / rate
    phase = 2 * np.pi * np.cumsum(130 + 30 * np.sin(3 * time)) / rate
    hum = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 25)) * np.sin(11 * time).clip(0)
    return (0.1 * hum + np.random.default_rng(0).normal(0, 0.002, time.size)).astype(np.float32)


class Material:
    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def has(self, name: str) -> bool:
        return self.folder is not None and (self.folder / name).is_file()

    def _load(self, class_name: str) -> Any:
        import transformers

        try:
            return getattr(transformers, class_name).from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # a damaged file raises whatever its parser does
            raise InputError(
                f"{class_name} cannot read {self.folder}: {last_line(error)}; give inputs"
            ) from None

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json") if self.folder and self.has("config.json") else {}

    @cached_property
    def tokens(self) -> list[list[int]]:
        if not (self.has("tokenizer_config.json") or self.has("tokenizer.json")):
            return []
        longest = self.config.get("max_position_embeddings") or 512
        return self._load("AutoTokenizer")(list(_TEXTS), truncation=True, max_length=longest - 2)["input_ids"]

    def media(self, names: Set[str]) -> tuple[dict[str, np.ndarray], str]:
        if not (self.has("preprocessor_config.json") or self.has("processor_config.json")):
            return {}, ""
        if "pixel_values" in names:
            made = self._load("AutoImageProcessor")(photograph(), return_tensors="np")
            return dict(made), "a photograph, through its processor"
        if not names & {"input_features", "input_values"}:
            return {}, ""
        extractor = self._load("AutoFeatureExtractor")
        rate = extractor.sampling_rate
        made = extractor(_voice(rate), sampling_rate=rate, return_tensors="np", return_attention_mask=True)
        return dict(made), "a synthetic voice, not real speech, through its processor"

    def text(self, rows: list[list[int]], start: int = 0) -> dict[str, np.ndarray]:
        """The tokens from `start` on, with those before it in the cache."""
        length = max(map(len, rows))
        padding = self.config.get("pad_token_id") or 0
        ids = np.array([row + [padding] * (length - len(row)) for row in rows])[:, start:]
        positions = np.arange(start, length)
        return {
            "input_ids": ids,
            "attention_mask": np.array([np.arange(length) < len(row) for row in rows], np.int64),
            "token_type_ids": np.zeros_like(ids),
            "position_ids": np.broadcast_to(positions, ids.shape),
            "cache_position": positions,
        }
