"""Configures each part of an optimum-intel diffusion pipeline, and records each part's inputs."""

import logging
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import openvino as ov
from nbutils.errors import InputError, InputTypeError
from nbutils.extras import explain_missing_extra
from nbutils.openvino.config import FLOAT32, PRECISION, PerDevice, device_config, merge_per_device
from nbutils.openvino.devices import resolve_device
from nbutils.openvino.models import Sample, read_model
from nbutils.openvino.runtime import compile_model
from nbutils.openvino.strings import family, normalize_device
from nbutils.store.cache import compiled_dir, trim_compiled


def load_pipeline(folder: Path) -> Any:
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)  # the import warns about packages that a pipeline does not use
    try:
        with explain_missing_extra("Loading a pipeline", "sana"):
            from optimum.intel import OVDiffusionPipeline
    finally:
        logging.disable(silenced)
    loaded = OVDiffusionPipeline.from_pretrained(str(folder), export=False, compile=False, load_in_8bit=False)
    return configure_pipeline(loaded, "CPU", None) if _cpu_defaults(loaded) else loaded


def _parts(pipeline: Any) -> dict[str, Any]:
    parts = dict(getattr(pipeline, "components", {}))
    if not parts or not all(hasattr(part, "parent_pipeline") for part in parts.values()):
        raise InputTypeError(
            f"expected an optimum-intel diffusion pipeline, not {type(pipeline).__name__}; "
            "for a single model, pass ov_config=nbutils.device_config(...) when you load it"
        )
    if pipeline._compile_only:
        raise InputError("this pipeline cannot be compiled again; load it without compile_only=True")
    return parts


def _cpu_defaults(pipeline: Any) -> PerDevice:
    """An ARM CPU computes in float16 unless it is told otherwise, and then overflows as a GPU does."""
    if PRECISION not in pipeline.ov_config and platform.machine().lower().startswith(("arm", "aarch")):
        return {"CPU": {PRECISION: "f32"}}
    return {}


def configure_pipeline(pipeline: Any, device: str, per_part: Mapping[str, PerDevice] | None) -> Any:
    """Moves `pipeline` to `device`, with settings like `{"transformer": {"GPU": {...}}}`.

    The settings replace those of an earlier call, and stay right after `pipeline.to(...)`.
    A part is compiled when it is next used, and only if something changed for it.
    """
    parts, per_part = _parts(pipeline), per_part or {}
    resolve_device(device)
    for name in per_part:
        if name not in parts:
            raise InputError(f"the pipeline has no part {name!r}; its parts are {', '.join(parts)}")
    settings = {name: merge_per_device(_cpu_defaults(pipeline), per_part.get(name)) for name in parts}
    if pipeline._device != normalize_device(device):
        pipeline.to(normalize_device(device))
    for name, part in parts.items():
        config = device_config(part._device, settings[name], _base_config(part))
        if config != part.ov_config or "compile" not in vars(part):
            part.clear_requests()
        part.ov_config = config  # until now, all parts shared one dict
        part.compile = partial(_compile_part, part, settings[name])
    return pipeline


def saved_model(part: Any) -> ov.Model:
    """A fresh copy of the part's model, as it is on disk."""
    return read_model(part.model_save_dir / "openvino_model.xml")


def _base_config(part: Any) -> dict[str, Any]:
    base = dict(part.parent_pipeline.ov_config)
    # optimum keeps compiled kernels only when the string contains "GPU", so never under AUTO.
    if any(family(name) == "GPU" for name in resolve_device(part._device)):
        base.setdefault("CACHE_DIR", str(compiled_dir()))
    return base


def _compile_part(part: Any, per_device: PerDevice) -> None:
    if part.request is None:
        base = _base_config(part)
        part.ov_config = device_config(part._device, per_device, base)
        part.request = compile_model(part.model, part._device, per_device, base)
        trim_compiled()


def _recording(part: Any, samples: list[Sample]) -> Callable[..., Any]:
    """A `forward` that records the compiled model's inputs, under their names in the model."""
    forward = part.forward

    def record_and_forward(*args: Any, **kwargs: Any) -> Any:
        part.compile()
        request = part.request

        def record_and_run(inputs: Mapping[str, Any], **options: Any) -> Any:
            samples.append({name: np.asarray(value).copy() for name, value in inputs.items()})
            return request(inputs, **options)

        with patch.object(part, "request", record_and_run):
            return forward(*args, **kwargs)

    return record_and_forward


@contextmanager
def record_inputs(pipeline: Any) -> Iterator[dict[str, list[Sample]]]:
    """Yields a dict that holds, after the block, the inputs of every call to each part that ran."""
    parts = _parts(pipeline)
    recorded: dict[str, list[Sample]] = {name: [] for name in parts}
    with ExitStack() as cleanup:
        for name, part in parts.items():
            cleanup.enter_context(patch.object(part, "forward", _recording(part, recorded[name])))
        yield recorded
    for name in [name for name in recorded if not recorded[name]]:
        del recorded[name]


@contextmanager
def on_cpu_in_float32(pipeline: Any) -> Iterator[None]:
    """Afterwards the pipeline has its own device and settings again."""
    parts = _parts(pipeline)
    with ExitStack() as cleanup:
        for part in parts.values():  # configure_pipeline replaces these two
            cleanup.enter_context(patch.multiple(part, compile=part.compile, ov_config=part.ov_config))
        cleanup.callback(pipeline.to, pipeline._device)
        configure_pipeline(pipeline, "CPU", {name: {"CPU": FLOAT32} for name in parts})
        yield
