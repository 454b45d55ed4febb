"""Exports the parts of a Sana to OpenVINO, in a separate process because tracing never frees its memory.

optimum's own entry point holds every part at once, and three copies of the VAE. This drives
the same exporter one part at a time, and leaves out the VAE's encoder, which text-to-image never runs.
"""

import gc
import os
import sys
import threading
from pathlib import Path
from typing import Any

import nncf
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import psutil
import torch
from diffusers import AutoencoderDC, SanaTransformer2DModel
from nbutils.errors import InputError
from nbutils.openvino.frequencies import restore_frequencies
from nbutils.openvino.graph import kind, scalar
from nbutils.sana.catalog import weights_of
from nbutils.store.folders import file_sizes
from optimum.exporters.openvino import export
from optimum.exporters.tasks import TasksManager
from optimum.intel import OVConfig
from safetensors import safe_open
from transformers import Gemma2Config, Gemma2Model

# The source's folder, its class, and optimum's names for the model type and the task.
_EXPORTS = {
    "text_encoder": ("text_encoder", Gemma2Model, "gemma2-text-encoder", "feature-extraction"),
    "transformer": ("transformer", SanaTransformer2DModel, "sana-transformer", "semantic-segmentation"),
    "vae_decoder": ("vae", AutoencoderDC, "dcae-decoder", "semantic-segmentation"),
}
# Tracing keeps every activation, and at optimum's sizes the decoder's exceed 20 GB. The graph is
# the same for any latent of more than 32 pixels; below that, DC-AE takes another branch.
_TRACED_SIDE = 6
_INT8 = {"mode": nncf.CompressWeightsMode.INT8_ASYM}
_INT4 = {
    "mode": nncf.CompressWeightsMode.INT4_SYM,
    "group_size": 64,
    "advanced_parameters": nncf.AdvancedCompressionParameters(
        group_size_fallback_mode=nncf.GroupSizeFallbackMode.ADJUST
    ),
}
_COMPRESSIONS: dict[str, dict[str, dict[str, Any]]] = {
    "none": {},
    "int8": {"text_encoder": _INT8, "transformer": _INT8},
    "int4": {"text_encoder": _INT8, "transformer": _INT4},
}


def _read_as_float16(files: list[Path]) -> dict[str, torch.Tensor]:
    """Reopens the file for each tensor, and copies it. A view would keep the entire file mapped,
    and Windows counts each such mapping in full against its memory.
    """
    tensors = {}
    for file in files:
        for key in safe_open(file, "pt").keys():  # noqa: SIM118 (not a dict)
            tensors[key] = safe_open(file, "pt").get_tensor(key).to(torch.float16, copy=True)
    return tensors


def _load(source: Path, folder: str, model_class: Any) -> Any:
    variant, files = weights_of(folder, file_sizes(source), source)
    if model_class is Gemma2Model:
        weights = _read_as_float16([source / file for file in files if file.endswith(".safetensors")])
        config = Gemma2Config.from_pretrained(source / folder)
        model, report = Gemma2Model.from_pretrained(
            None, config=config, state_dict=weights, dtype=torch.float16, output_loading_info=True
        )
    else:
        model, report = model_class.from_pretrained(
            source / folder,
            variant=variant,
            torch_dtype=torch.float16,
            use_safetensors=True,
            output_loading_info=True,
        )
    if report["missing_keys"]:  # the libraries would carry on with random values
        raise InputError(f"the weights in {source / folder} lack {sorted(report['missing_keys'])[0]}")
    return model


def _trace(source: Path, name: str, xml: Path) -> None:
    folder, model_class, model_type, task = _EXPORTS[name]
    model = _load(source, folder, model_class)
    (model.config.save_pretrained if name == "text_encoder" else model.save_config)(xml.parent)
    if name == "vae_decoder":
        model.encoder = None
        model.forward = lambda latent_sample: model.decode(z=latent_sample)
    if name == "transformer":
        model.register_to_config(sample_size=_TRACED_SIDE)
        # optimum describes it as a UNet, which has these three.
        model.config.text_encoder_projection_dim = model.config.caption_channels
        model.config.requires_aesthetics_score = False
        model.config.time_cond_proj_dim = None
    config = TasksManager.get_exporter_config_constructor(
        model=model, exporter="openvino", library_name="diffusers", task=task, model_type=model_type
    )(model.config)
    if name != "transformer":
        config.runtime_options = {"ACTIVATIONS_SCALE_FACTOR": "8.0"}  # as optimum stores in them
    export(
        model,
        config,
        xml,
        input_shapes={"height": _TRACED_SIDE, "width": _TRACED_SIDE},
        ov_config=OVConfig(dtype="fp16"),
        stateful=False,
        patch_16bit_model=True,
        library_name="diffusers",
    )


def _rewrite_attention_mask(model: ov.Model) -> None:
    """Builds the same attention bias with a Select, not as (1 - mask) × -10000.

    Given a scale factor, the GPU plugin gets the attention scores behind that product wrong.
    """
    for node in model.get_ops():
        if kind(node) == "Multiply" and scalar(node.input_value(1)) == -10000:
            masked = ops.not_equal(node.input_value(0), np.float32(0))
            node.output(0).replace(ops.select(masked, np.float32(-10000), np.float32(0)).output(0))


def _postprocess(traced: Path, xml: Path, name: str, options: dict[str, Any] | None) -> None:
    model = ov.Core().read_model(traced)
    if name == "transformer":
        _rewrite_attention_mask(model)
        restore_frequencies(model)
    ov.save_model(nncf.compress_weights(model, **options) if options else model, xml, compress_to_fp16=False)


def export_part(source: Path, name: str, target: Path, compression: str) -> None:
    xml = target / name / "openvino_model.xml"
    options = _COMPRESSIONS[compression].get(name)
    traced = xml.with_name("traced.xml") if options or name == "transformer" else xml
    _trace(source, name, traced)
    gc.collect()
    if traced != xml:
        _postprocess(traced, xml, name, options)
        gc.collect()  # Windows cannot delete a file that is still mapped
        traced.unlink()
        traced.with_suffix(".bin").unlink()
    ov.Core().read_model(xml)  # fails if the write was cut short


def _exit_with(parent: int) -> None:
    """Exits when the parent does, so that a restarted kernel leaves no large orphan process."""
    try:
        psutil.Process(parent).wait()
    finally:
        os._exit(1)


if __name__ == "__main__":
    source, names, target, compression, parent = sys.argv[1:]
    threading.Thread(target=_exit_with, args=(int(parent),), daemon=True).start()
    try:
        for name in names.split(","):
            export_part(Path(source), name, Path(target), compression)
    except Exception as error:
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))  # one line, for the parent to quote
