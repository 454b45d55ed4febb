"""Generates text, image and audio inputs through a model's own tokenizer or processor."""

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
_HELD_BACK_TEXTS = (
    "Where can I buy stamps on a Sunday?",
    "Thanks!",
    "My sister grows tomatoes on her balcony, and trades them for eggs.",
    "Rate this review: the room was noisy, but breakfast was excellent.",
    "Turn left after the bridge.",
    "How do I undo my last commit?",
    "In 1969, two astronauts walked on the Moon.",
    "def area(r):\n    return 3.14159 * r ** 2  # TODO: units\n\nInvoice no. 2048-B, due 01/03: "
    "EUR 1,250.00. Merci beaucoup, et à bientôt ! Re: re: FWD: lunch??",
)
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json", "spiece.model")
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_target_positions", "max_seq_len")
_LONG_TEXT, _MOST_LOGITS = (512, 4096), 2**24  # a small vocabulary leaves memory for more tokens


def photograph() -> Any:
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    return Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).convert("RGB")


def other_picture() -> Any:
    """For verifying a repair: a part of the photograph, turned and in other colours."""
    from PIL import ImageOps

    return ImageOps.invert(photograph().crop((60, 40, 400, 380))).rotate(90)


def as_pixels(image: Any) -> np.ndarray:
    """A batch of one, from -1 to 1, as a VAE takes it."""
    return np.ascontiguousarray(np.asarray(image, np.float32).transpose(2, 0, 1)[None]) / 127.5 - 1


def _voice(rate: int, pitch: int) -> np.ndarray:
    """Three seconds of hummed syllables, with a varying pitch, pauses and a little noise."""
    time = np.arange(3 * rate) / rate
    phase = 2 * np.pi * np.cumsum(pitch + 30 * np.sin(3 * time)) / rate
    hum = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 25)) * np.sin(11 * time).clip(0)
    return (0.1 * hum + np.random.default_rng(0).normal(0, 0.002, time.size)).astype(np.float32)


class InputGenerator:
    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def has(self, name: str) -> bool:
        return self.folder is not None and (self.folder / name).is_file()

    def _load(self, class_name: str) -> Any:
        import transformers

        try:
            return getattr(transformers, class_name).from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # a damaged file raises whatever its parser does
            raise InputError(f"{class_name} cannot read {self.folder}: {last_line(error)}") from None

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json") if self.folder and self.has("config.json") else {}

    @property
    def has_segments(self) -> bool:
        return (self.config.get("type_vocab_size") or 0) > 1

    @cached_property
    def tokenizer(self) -> Any:
        return self._load("AutoTokenizer") if any(map(self.has, _TOKENIZER_FILES)) else None

    @cached_property
    def tokens(self) -> list[list[int]]:
        """Two paragraphs, a long text, and then the texts that a repair is verified on."""
        if self.tokenizer is None:
            return []
        config = self.config.get("text_config") or self.config.get("encoder") or self.config
        limits = [self.tokenizer.model_max_length, *(config.get(key) for key in _LENGTH_KEYS)]
        limits.append(np.clip(_MOST_LOGITS // (config.get("vocab_size") or _MOST_LOGITS), *_LONG_TEXT))
        longest = int(min(limit for limit in limits if limit and limit > 2)) - 2  # room for a start token
        texts = [*_TEXTS, " ".join(_TEXTS * (longest // 50 + 1)), *_HELD_BACK_TEXTS]
        return self.tokenizer(texts, truncation=True, max_length=longest)["input_ids"]

    def picture_in_text(self, *, held_back: bool = False) -> dict[str, np.ndarray]:
        """For a vision-language model, whose prompt must hold a token for each part of the picture."""
        processor, question = self._load("AutoProcessor"), "What is in this picture?"
        if getattr(processor, "chat_template", None):
            content = [{"type": "image"}, {"type": "text", "text": question}]
            chat = [{"role": "user", "content": content}]
            prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
        else:
            token = getattr(processor, "boi_token", None) or getattr(processor, "image_token", "")
            prompt = f"{token} {question}"
        picture = other_picture() if held_back else photograph()
        try:
            inputs = processor(images=[picture], text=[prompt], return_tensors="pt")
        except (TypeError, ValueError, KeyError) as error:
            raise InputError(
                f"the processor in {self.folder} fails on a picture: {last_line(error)}"
            ) from None
        return {name: value for name, value in inputs.items() if name != "labels"}

    def media(self, names: Set[str], *, held_back: bool = False) -> tuple[dict[str, np.ndarray], str]:
        if not (self.has("preprocessor_config.json") or self.has("processor_config.json")):
            return {}, ""
        if "pixel_values" in names:
            picture = other_picture() if held_back else photograph()
            generated = self._load("AutoImageProcessor")(picture, return_tensors="np")
            return dict(generated), "a photograph, through its processor"
        if not names & {"input_features", "input_values"}:
            return {}, ""
        extractor = self._load("AutoFeatureExtractor")
        rate = extractor.sampling_rate
        voice = _voice(rate, 230 if held_back else 130)
        audio = extractor(voice, sampling_rate=rate, return_tensors="np", return_attention_mask=True)
        return dict(audio), "a synthetic voice, not real speech, through its processor"

    def text(self, rows: list[list[int]], start: int = 0, *, side: str = "") -> dict[str, np.ndarray]:
        """The tokens from `start` on, with those before it in the cache. It pads as the tokenizer does."""
        length, is_left = max(map(len, rows)), (side or self.tokenizer.padding_side) == "left"
        fills = (self.tokenizer.pad_token_id, self.config.get("pad_token_id"), self.tokenizer.eos_token_id, 0)
        mask = np.array([np.arange(length) < len(row) for row in rows])[:, :: -1 if is_left else 1]
        ids = np.full(mask.shape, next(fill for fill in fills if fill is not None), np.int64)
        ids[mask] = np.concatenate(rows)
        segments = np.zeros_like(ids)
        if self.has_segments:  # each row after the first is a pair of texts
            segments[1:] = (mask & (2 * mask.cumsum(1) > mask.sum(1, keepdims=True)))[1:]
        return {
            "input_ids": ids[:, start:],
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": segments[:, start:],
            "position_ids": (mask.cumsum(1) - 1).clip(0)[:, start:],
            "cache_position": np.arange(start, length),
        }
