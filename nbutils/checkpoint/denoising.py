"""Runs the first steps of a diffusers pipeline, for the quality check and for calibration."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from nbutils.checkpoint.samples import Given
from nbutils.models.input_source import InputSource, generated_from
from nbutils.models.pytorch_inputs import Sample, as_samples, call_with_copies, copy_inputs

_STEPS = 2  # the first has only noise to work on, which hides much of the error
_MOST_PROMPTS, _MOST_PIXELS = 8, 512
_CHECK_PROMPT = "a red fox asleep in the snow beside a blue wooden door"
_CALIBRATION_PROMPTS = (
    "a green circle on a white table",
    "portrait of an old fisherman at dawn, with deep wrinkles and a yellow raincoat",
    "a busy street market at night, watercolour",
    'a poster that says "Open Late" above a bowl of noodles, seen from above',
)


class Denoising(torch.nn.Module):
    """Takes the pipeline's arguments, and returns what its denoiser predicts in each step."""

    config = None

    def __init__(self, pipeline: Any, parts: list[str], device: torch.device) -> None:
        super().__init__()
        self.pipeline, self.device = pipeline, device
        pipeline.set_progress_bar_config(disable=True)
        for name in parts:
            self.add_module(name, getattr(pipeline, name))

    def _side(self) -> int | None:
        """Of the pictures that it was trained for, within a limit that keeps the check quick."""
        latent = getattr(
            self.pipeline, "default_sample_size", [*self.children()][-1].config.get("sample_size")
        )
        factor = getattr(self.pipeline, "vae_scale_factor", None)
        return (
            min(latent * factor, _MOST_PIXELS)
            if isinstance(latent, int) and isinstance(factor, int)
            else None
        )

    def forward(self, **arguments: Any) -> dict[str, torch.Tensor]:
        defaults = {"prompt": _CHECK_PROMPT, "num_inference_steps": _STEPS, "output_type": "latent"}
        if side := self._side():
            defaults |= {"height": side, "width": side, "use_resolution_binning": False}
        known, outputs = inspect.signature(self.pipeline.__call__).parameters, dict[str, torch.Tensor]()

        def record(name: str, _part: Any, _args: Any, output: Any) -> None:
            prediction = output if isinstance(output, torch.Tensor) else output[0]
            outputs[f"{name}, call {len(outputs) + 1}"] = prediction.clone()

        with ExitStack() as hooks:
            for name, part in self.named_children():
                if not name.startswith("text_encoder"):
                    hooks.enter_context(part.register_forward_hook(partial(record, name)))
            self.pipeline(**{key: value for key, value in defaults.items() if key in known} | arguments)
        return outputs


def _prompts(given: Given) -> list[Sample]:
    """Each line of text is a prompt."""
    lines = [line for text in given[0] for line in text.splitlines() if line.strip()][:_MOST_PROMPTS]
    return given[1] + [as_samples({"prompt": line})[0] for line in lines]


def check_samples(given: Given) -> tuple[list[Sample], InputSource]:
    if any(given):
        return _prompts(given), InputSource()
    return as_samples({}), generated_from(f"{_STEPS} denoising steps of a sample prompt")


def calls_of(model: Denoising, part: str, given: Given, dtype: torch.dtype) -> tuple[list[Sample], str]:
    """What a denoiser is given while the pipeline draws, with a description."""
    calls: list[Callable] = []

    def record(_part: Any, args: Any, kwargs: Any) -> None:
        calls.append(partial(call_with_copies, *copy_inputs((args, kwargs), model, dtype)))

    with model.get_submodule(part).register_forward_pre_hook(record, with_kwargs=True):
        for sample in _prompts(given if any(given) else (list(_CALIBRATION_PROMPTS), [])):
            sample(model, dtype)
    return calls, f"{len(calls)} denoising steps of {'your inputs' if any(given) else 'sample prompts'}"
