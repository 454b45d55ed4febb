"""Makes realistic inputs for the parts of an optimum-intel export, from its own tokenizer or processor."""

import inspect
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from nbutils.float16.graphs.stepping import in_float32
from nbutils.openvino.models import Sample, last_line, load_inputs, port_name
from nbutils.openvino.pipelines import load_pipeline, on_cpu_in_float32, record_inputs
from nbutils.store.folders import read_object

_TEXTS = (
    "Summarize: The ferry left at 6:45, twenty minutes late. By noon the fog had lifted, and its 312 "
    'passengers could see the lighthouse. "Will we still make the train?" asked a boy.',
    "Translate to German: Water boils at 100 degrees, but on a high mountain it boils sooner, so the "
    "climbers' rice (which they had carried for three days) stayed hard!",
)
_PROMPT = "a red sailing boat on a calm lake at sunrise"
_CACHED_STEPS = 2
_FREE_SIZE = 32  # for an axis of which nothing is known
_PAST = "past_key_values"


def _photograph() -> Any:
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    return Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).convert("RGB")


def _voice(rate: int) -> np.ndarray:
    """Three seconds of hummed syllables, with a wandering pitch, pauses and a little noise."""
    time = np.arange(3 * rate) / rate
    phase = 2 * np.pi * np.cumsum(130 + 30 * np.sin(3 * time)) / rate
    hum = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 25)) * np.sin(11 * time).clip(0)
    return (0.1 * hum + np.random.default_rng(0).normal(0, 0.002, time.size)).astype(np.float32)


def _fitted(array: np.ndarray, port: ov.Output) -> np.ndarray:
    """Cut or repeated along each axis whose size is fixed."""
    for axis, size in enumerate(port.partial_shape):
        if size.is_static:
            array = array.take(np.arange(size.get_length()), axis, mode="wrap")
    return array


def _guess(port: ov.Output) -> np.ndarray:
    if port.partial_shape.rank.is_dynamic:
        raise ValueError(
            f"input {port_name(port)!r} has no known shape, so it cannot be guessed: give inputs"
        )
    free = [1, *[_FREE_SIZE] * len(port.partial_shape)]
    shape = [
        size.get_length() if size.is_static else n for size, n in zip(port.partial_shape, free, strict=False)
    ]
    rng = np.random.default_rng(0)
    if "mask" in port_name(port) or port.element_type == ov.Type.boolean:
        return np.ones(shape, bool)
    if port.element_type.is_real():
        return rng.standard_normal(shape)
    return rng.integers(0, 256 if port.element_type == ov.Type.u8 else 2, shape)


class Sampler:
    """Ask for an encoder's inputs first: its decoder gets what it puts out."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.handed_on: dict[str, np.ndarray] = {}

    def _has(self, name: str) -> bool:
        return self.folder is not None and (self.folder / name).is_file()

    def _load(self, class_name: str) -> Any:
        import transformers

        try:
            return getattr(transformers, class_name).from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # a damaged file raises whatever its parser does
            raise ValueError(
                f"{class_name} cannot read {self.folder}: {last_line(error)}; give inputs"
            ) from None

    @cached_property
    def _config(self) -> dict[str, Any]:
        return read_object(self.folder / "config.json") if self.folder and self._has("config.json") else {}

    @cached_property
    def _tokens(self) -> list[list[int]]:
        if not (self._has("tokenizer_config.json") or self._has("tokenizer.json")):
            return []
        longest = self._config.get("max_position_embeddings") or 512
        return self._load("AutoTokenizer")(list(_TEXTS), truncation=True, max_length=longest - 2)["input_ids"]

    @cached_property
    def _recorded(self) -> dict[str, list[Sample]]:
        """What each part of a diffusion pipeline is fed, at the pipeline's own size."""
        import torch

        assert self.folder
        pipeline = load_pipeline(self.folder)
        pipeline.set_progress_bar_config(disable=True)
        side = getattr((pipeline.unet or pipeline.transformer).config, "sample_size", None)
        side = side * pipeline.vae_scale_factor if isinstance(side, int) else 1024
        photograph = _photograph().resize((side, side))
        known = inspect.signature(pipeline.auto_model_class.__call__).parameters
        wishes = {
            **dict.fromkeys(("height", "width"), side),
            **dict.fromkeys(("image", "mask_image"), photograph),
            "num_inference_steps": 2 if "intermediate_timesteps" in known else 3,  # Sprint takes only two
            "use_resolution_binning": False,
            "generator": torch.Generator().manual_seed(0),
        }
        with on_cpu_in_float32(pipeline), record_inputs(pipeline) as recorded:
            pipeline(_PROMPT, **{name: value for name, value in wishes.items() if name in known})
        pixels = np.asarray(photograph, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1
        return {"vae_encoder": [{"sample": pixels}]} | recorded

    def _media(self, names: set[str]) -> tuple[Sample, str]:
        if not (self._has("preprocessor_config.json") or self._has("processor_config.json")):
            return {}, ""
        if "pixel_values" in names:
            made = self._load("AutoImageProcessor")(_photograph(), return_tensors="np")
            return dict(made), "a photograph, through its processor"
        if not names & {"input_features", "input_values"}:
            return {}, ""
        extractor = self._load("AutoFeatureExtractor")
        rate = extractor.sampling_rate
        made = extractor(_voice(rate), sampling_rate=rate, return_tensors="np", return_attention_mask=True)
        return dict(made), "a synthetic voice, not real speech, through its processor"

    def _text(self, rows: list[list[int]], start: int = 0) -> Sample:
        """The tokens from `start` on, with those before it in the cache."""
        length = max(map(len, rows))
        padding = self._config.get("pad_token_id") or 0
        ids = np.array([row + [padding] * (length - len(row)) for row in rows])[:, start:]
        positions = np.arange(start, length)
        return {
            "input_ids": ids,
            "attention_mask": np.array([np.arange(length) < len(row) for row in rows], np.int64),
            "token_type_ids": np.zeros_like(ids),
            "position_ids": np.broadcast_to(positions, ids.shape),
            "cache_position": positions,
        }

    def _texts(self, model: ov.Model, names: set[str]) -> list[Sample]:
        if "input_ids" not in names or not self._tokens:
            return []
        rows, start = self._tokens, self._config.get("decoder_start_token_id")
        if "encoder_hidden_states" in self.handed_on and start is not None:
            rows = [row if row[0] == start else [start, *row] for row in rows]
        row, prompt = rows[0], len(rows[0]) - _CACHED_STEPS
        takes_past = any(name.startswith(_PAST) for name in names)
        if takes_past and any(name.startswith(_PAST) for name in self.handed_on):
            return [self._text([row[: prompt + 1]], prompt)]
        if model.get_sinks():
            steps = (self._text([row[: end + 1]], end) for end in range(prompt, len(row)))
            return [self._text([row[:prompt]]), *steps]
        if takes_past or "encoder_hidden_states" in names:
            return [self._text([row[:prompt]])]
        return [self._text([row]), self._text(rows)]  # the second has padding

    def _hand_on(self, model: ov.Model, sample: Sample) -> None:
        [outputs] = in_float32(model, [sample])
        for port, values in zip(model.outputs, outputs, strict=True):
            self.handed_on |= {n.replace("present", _PAST): values for n in port.names if "present" in n}
        if "encoder_hidden_states" not in sample and "last_hidden_state" in model.outputs[0].names:
            self.handed_on["encoder_hidden_states"] = outputs[0]
            self.handed_on["encoder_attention_mask"] = np.ones(outputs[0].shape[:2], np.int64)

    def samples(self, part: str, model: ov.Model) -> tuple[list[Sample], str]:
        """Also says, in a sentence, where they come from."""
        if self._has("model_index.json") and part in self._recorded:
            origin = "a photograph" if part == "vae_encoder" else "a few steps of the pipeline, on the CPU"
            return load_inputs(model, self._recorded[part]), f"Inputs: {origin}."
        ports = {port_name(port): port for port in model.inputs}
        media, origin = self._media({*ports})
        guessed: set[str] = set()

        def complete(text: Sample) -> Sample:
            known, sample = {"beam_idx": np.zeros(1, np.int32)} | self.handed_on | media | text, {}
            for name, port in ports.items():
                if name in known and port.partial_shape.rank == known[name].ndim:
                    sample[name] = _fitted(known[name], port)
                elif name.startswith(_PAST) and text:  # an empty cache
                    sample[name] = np.zeros([1, *list(port.partial_shape.get_min_shape())[1:]])
                else:
                    sample[name] = _guess(port)
                    guessed.add(name)
            return load_inputs(model, sample)[0]

        samples = list(map(complete, (texts := self._texts(model, {*ports})) or [{}]))
        has_past = any("present" in name for port in model.outputs for name in port.names)
        if part == "encoder" or (has_past and not any(name.startswith(_PAST) for name in self.handed_on)):
            self._hand_on(model, samples[0])
            if texts and any(name.startswith(_PAST) for name in ports):
                samples += map(complete, self._texts(model, {*ports}))
        origins = [origin, "sample text, through its tokenizer" * bool(texts)]
        origins.append("the encoder's output" * ("encoder_hidden_states" in {*ports} - guessed))
        if guessed:
            origins.append(
                f"GUESSED at random for {', '.join(sorted(guessed))}, so give real ones to be sure"
            )
        return samples, f"Inputs: {'; '.join(filter(None, origins))}."
