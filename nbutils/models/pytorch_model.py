"""Loads a transformers or diffusers model, makes its inputs, and writes it back."""

import importlib
import inspect
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nbutils.errors import InputError, RepairError, last_line
from nbutils.models.inputs import Material, photograph
from nbutils.models.pytorch_inputs import device_of
from nbutils.store.folders import read_json, what_instead
from nbutils.store.hub import SMALL_FILES
from nbutils.store.writing import atomic_write

_SIDE = 160  # pixels


def load(folder: Path) -> torch.nn.Module:
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    library = "diffusers" if "_class_name" in config else "transformers"
    name = config.get("_class_name") or next(iter(config.get("architectures") or []), None)
    if not name:
        hint = what_instead(folder)
        raise InputError(f"{folder} holds no OpenVINO model, and no transformers or diffusers one{hint}")
    model_class: Any = getattr(importlib.import_module(library), str(name), None)
    if torch.nn.Module not in getattr(model_class, "__mro__", ()):
        raise InputError(f"{library} has no model {name}, and remote code is not run: load it yourself")
    if config.get("quantization_config"):
        raise InputError(f"{folder} is quantized; give the model that it was made from")
    try:
        model, info = model_class.from_pretrained(folder, use_safetensors=True, output_loading_info=True)
    except Exception as error:  # a damaged file raises whatever its parser does
        raise InputError(f"{name} cannot load {folder}: {last_line(error)}") from None
    if missing := sorted(info["missing_keys"]):
        raise InputError(f"{folder} lacks weights of {name}, such as {missing[0]}")
    return model


def is_autoencoder(model: torch.nn.Module) -> bool:
    return all(hasattr(model, name) for name in ("encode", "decode", "register_to_config"))


def _encoded(vae: Any, pictures: torch.Tensor) -> torch.Tensor:
    encoded = vae.encode(pictures.to(vae.device, vae.dtype), return_dict=False)[0]
    return encoded if isinstance(encoded, torch.Tensor) else encoded.mode()


def _for_autoencoder(vae: Any) -> dict[str, list[Any]]:
    pixels = np.asarray(photograph().resize((_SIDE, _SIDE)), np.float32) / 127.5 - 1
    picture = torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous()
    with torch.no_grad():
        latents = _encoded(vae, picture)
    return {
        "encode": [lambda model: _encoded(model, picture)],
        "decode": [lambda model: model.decode(latents.to(model.dtype), return_dict=False)[0]],
    }


def _for_transformers(model: Any, folder: Path) -> tuple[list[dict[str, Any]], str]:
    names, material = set(inspect.signature(model.forward).parameters), Material(folder)
    media, origin = material.media(names)
    start = getattr(model.config, "decoder_start_token_id", None)
    samples = []
    for rows in [material.tokens[:1], material.tokens][: 1 if media else 2] if material.tokens else [[]]:
        sample: dict[str, Any] = {**media, "use_cache": False}
        if rows and "input_ids" in names:
            sample |= {name: material.text(rows)[name] for name in ("input_ids", "attention_mask")}
        if rows and "decoder_input_ids" in names and start is not None:
            sample["decoder_input_ids"] = material.text([[start, *row] for row in rows])["input_ids"]
        samples.append({name: value for name, value in sample.items() if name in names})
    has_text = any("input_ids" in name for name in samples[0])
    return samples, "; ".join(
        filter(None, [origin, ("sample text, through its tokenizer" if has_text else "")])
    )


def made_inputs(model: torch.nn.Module, folder: Path) -> tuple[dict[str, list[Any]], str]:
    """By part. Also says where they come from."""
    if is_autoencoder(model):
        try:
            return _for_autoencoder(model), f"a photograph at {_SIDE} px"
        except (RuntimeError, ValueError, IndexError):  # it is for video or sound
            pass
    samples, origin = _for_transformers(model, folder)
    if not origin:
        names = ", ".join(list(inspect.signature(model.forward).parameters)[:4])
        raise InputError(
            f"no inputs can be made for {type(model).__name__}, as no tokenizer or processor suits it; "
            f"give its arguments ({names}) as inputs, or as --inputs FILE.npz, written with numpy.savez"
        )
    return {"": samples}, origin


def save(model: Any, source: Path | None, target: Path, settings: dict[str, Any]) -> None:
    """`settings` go into its config. The folder gets its name once it has loaded with the same weights."""
    weights = model.state_dict()
    with atomic_write(target, sum(parameter.nbytes for parameter in model.parameters())) as unfinished:
        model.save_pretrained(unfinished)
        config = unfinished / "config.json"
        config.write_text(json.dumps(read_json(config) | settings, indent=2), encoding="utf-8")
        for pattern in (*SMALL_FILES, "LICENSE*", "README*"):
            for file in filter(Path.is_file, source.glob(pattern) if source else ()):
                if not (file.name.endswith(".index.json") or (unfinished / file.name).exists()):
                    shutil.copyfile(file, unfinished / file.name)
        for name, loaded in type(model).from_pretrained(unfinished).state_dict().items():
            if name not in weights or not torch.equal(
                loaded.to(device_of(model)).float(), weights[name].float()
            ):
                raise RepairError(f"{name} has another value once from_pretrained has loaded it again")
