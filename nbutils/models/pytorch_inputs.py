"""A PyTorch model's inputs, from the user or generated, and its outputs as named arrays."""

import copy
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nbutils.errors import InputError, InputTypeError
from nbutils.models.arguments import argument_names, describe_arguments, flatten
from nbutils.models.compare import compare_outputs
from nbutils.models.input_source import InputSource, generated_from
from nbutils.models.inputs import TEXT, InputGenerator, as_pixels, photograph
from nbutils.pytorch.tracing import nested_tensors
from nbutils.store.folders import read_arrays
from nbutils.store.names import as_path
from nbutils.torch_internals import pytree

Sample = Callable[[torch.nn.Module, torch.dtype], Any]
_IMAGE_SIDE = 160  # for a VAE, whose error varies more on smaller images
_FORMS = (
    "a dict of keyword arguments, a tuple of positional ones, a function that is given the model, "
    "or a list of those"
)


def device_of(model: torch.nn.Module) -> torch.device:
    return next((t.device for t in (*model.parameters(), *model.buffers())), torch.device("cpu"))


def _call(args: Any, kwargs: Any, model: torch.nn.Module, dtype: torch.dtype) -> Any:
    device = device_of(model)

    def own_copy(value: Any) -> Any:  # a model may write into its inputs, or fill a cache
        if not isinstance(value, torch.Tensor | np.ndarray):
            return copy.deepcopy(value)
        tensor = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
        return tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)

    return model(*pytree.tree_map(own_copy, args), **pytree.tree_map(own_copy, kwargs))


def _as_sample(given: Any) -> Sample:
    if isinstance(given, str | os.PathLike):
        arrays = read_arrays(as_path(given))  # numpy.savez calls those without a name arr_0, arr_1, ...
        given = tuple(arrays.values()) if all(name.startswith("arr_") for name in arrays) else arrays
    if isinstance(given, Mapping):
        return partial(_call, (), dict(given))
    if isinstance(given, tuple | torch.Tensor | np.ndarray):
        return partial(_call, given if isinstance(given, tuple) else (given,), {})
    if callable(given):
        return lambda model, _: given(model)
    raise InputTypeError(f"a PyTorch model's inputs are {_FORMS}, not {type(given).__name__}")


def as_samples(inputs: Any) -> list[Sample]:
    if inputs is None or (isinstance(inputs, list) and not inputs):
        raise InputError(f"a PyTorch model needs inputs: {_FORMS}")
    return [_as_sample(given) for given in (inputs if isinstance(inputs, list) else [inputs])]


def outputs_of(returned: Any) -> tuple[dict[str, np.ndarray], set[str]]:
    """The tensors by name, and the classes of other objects that hold tensors."""
    arrays, opaque = {}, set()
    for path, leaf in flatten(returned, "output"):
        name = path.replace("[", ".").replace("]", "")
        if isinstance(leaf, torch.Tensor):
            leaf = (torch.view_as_real(leaf) if leaf.is_complex() else leaf).detach().cpu()
            arrays[name] = (leaf.float() if leaf.is_floating_point() else leaf).numpy().copy()
        elif isinstance(leaf, np.ndarray) or next(nested_tensors(leaf), None) is not None:
            opaque.add(type(leaf).__name__)
    return arrays, opaque


def output_errors(actual: Any, expected: Any) -> dict[str, float]:
    """The relative error of each tensor that a module returned. NaN or another shape gives infinity."""
    ours, theirs = outputs_of(actual)[0], outputs_of(expected)[0]
    if not any(array.size for array in theirs.values()):
        raise InputError(f"this {type(expected).__name__} has no tensor to compare; return tensors instead")
    return compare_outputs([ours], [theirs])


def _encode(vae: Any, images: torch.Tensor) -> torch.Tensor:
    encoded = vae.encode(images.to(vae.device, vae.dtype), return_dict=False)[0]
    return encoded if isinstance(encoded, torch.Tensor) else encoded.mode()


def _autoencoder_inputs(vae: Any) -> dict[str, list[Any]]:
    image = torch.from_numpy(as_pixels(photograph().resize((_IMAGE_SIDE, _IMAGE_SIDE))))
    with torch.no_grad():
        latents = _encode(vae, image)
    return {
        "encode": [lambda model: _encode(model, image)],
        "decode": [lambda model: model.decode(latents.to(model.dtype), return_dict=False)[0]],
    }


def _guesses(config: Any) -> dict[str, np.ndarray]:
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    size, ids = getattr(vision, "image_size", None) or 224, np.arange(4, 20)[None]
    shape = (1, getattr(vision, "num_channels", 3), *np.broadcast_to(size, 2))
    pixels = np.random.default_rng(0).standard_normal(shape, np.float32)
    return {"pixel_values": pixels, "input_ids": ids, "decoder_input_ids": ids}


def transformers_inputs(model: Any, folder: Path, *, guess: bool = False) -> tuple[list[dict], InputSource]:
    """With `guess`, images and tokens for which the folder has no processor or tokenizer are made up."""
    names, generator = argument_names(model), InputGenerator(folder)
    media, origin = generator.media({*names})
    tokens = generator.tokens if any("input_ids" in name for name in names) else []
    start = getattr(model.config, "decoder_start_token_id", None)
    samples = []
    for rows in [tokens[:1], tokens] if tokens and not media else [tokens[:1]]:
        sample: dict[str, Any] = {**media, "use_cache": False}
        if rows and "input_ids" in names:
            sample |= {name: generator.text(rows)[name] for name in ("input_ids", "attention_mask")}
        if rows and start is not None:
            targets = generator.text([[start, *row] for row in rows], side="right")
            sample["decoder_input_ids"] = targets["input_ids"]
        samples.append({name: value for name, value in sample.items() if name in names})
    text = TEXT if any("input_ids" in name for name in samples[0]) else ""
    guesses = _guesses(model.config) if guess else {}
    guessed = {name: guesses[name] for name in names if name in guesses and name not in samples[0]}
    samples = [samples[0] | guessed] if guessed else samples
    if not (origin or text or getattr(model, "main_input_name", None) in guessed):
        raise InputError(
            f"no inputs can be generated, as {folder} has no tokenizer or processor that suits the model; "
            f"give your own, or --inputs FILE.npz from numpy.savez: {describe_arguments(model)}"
        )
    return samples, generated_from(origin, text, guessed=guessed)


def generate_inputs(model: torch.nn.Module, folder: Path) -> tuple[dict[str, list[Sample]], InputSource]:
    """By part. A VAE has two, and any other model one, with an empty name."""
    if all(hasattr(model, name) for name in ("encode", "decode", "register_to_config")):
        with suppress(RuntimeError, ValueError, IndexError):  # it is for video or sound
            parts = {name: as_samples(samples) for name, samples in _autoencoder_inputs(model).items()}
            return parts, generated_from(f"a photograph at {_IMAGE_SIDE} px")
    samples, source = transformers_inputs(model, folder)
    return {"": as_samples(samples)}, source
