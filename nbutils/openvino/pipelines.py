"""Per-part settings for optimum-intel's diffusion pipelines, and a record of what each part is fed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from nbutils.cache import compiled_dir
from nbutils.openvino.config import FLOAT32, PerDevice, device_config, merge_per_device
from nbutils.openvino.devices import resolve_device
from nbutils.openvino.models import Sample
from nbutils.openvino.runtime import compile_model
from nbutils.openvino.strings import family, normalize_device


def _parts(pipeline: Any) -> dict[str, Any]:
    parts = dict(getattr(pipeline, "components", {}))
    if not parts or not all(hasattr(part, "parent_pipeline") for part in parts.values()):
        raise TypeError(
            f"expected an optimum-intel diffusion pipeline, not {type(pipeline).__name__}; "
            "for a single model, pass ov_config=nbutils.device_config(...) when you load it"
        )
    if pipeline._compile_only:
        raise ValueError("this pipeline cannot be compiled again; load it without compile_only=True")
    return parts


def configure_pipeline(pipeline: Any, device: str, per_part: Mapping[str, PerDevice] | None) -> Any:
    """Moves `pipeline` to `device`, with settings like `{"transformer": {"GPU": {...}}}`.

    The settings replace those of an earlier call, and stay right after `pipeline.to(...)`.
    A part is compiled when it is next used, and only if something changed for it.
    """
    parts, per_part = _parts(pipeline), per_part or {}
    resolve_device(device)
    for name in per_part:
        if name not in parts:
            raise ValueError(f"the pipeline has no part {name!r}; its parts are {', '.join(parts)}")
    settings = {name: merge_per_device(per_part.get(name)) for name in parts}
    if any(getattr(vars(part).get("compile"), "records", False) for part in parts.values()):
        raise RuntimeError("configure the pipeline before record_inputs, not inside its block")
    if pipeline._device != normalize_device(device):
        pipeline.to(normalize_device(device))
    for name, part in parts.items():
        config = _part_config(part, settings[name])
        if config != part.ov_config or "compile" not in vars(part):
            part.clear_requests()
        part.ov_config = config  # until now, all parts shared one dict
        part.compile = partial(_compile_part, part, settings[name])
    return pipeline


def _base_config(part: Any) -> dict[str, Any]:
    base = dict(part.parent_pipeline.ov_config)
    # optimum keeps compiled kernels only when the string contains "GPU", so never under AUTO.
    if any(family(name) == "GPU" for name in resolve_device(part._device)):
        base.setdefault("CACHE_DIR", str(compiled_dir()))
    return base


def _part_config(part: Any, per_device: PerDevice) -> dict[str, Any]:
    return device_config(part._device, per_device, _base_config(part))


def _compile_part(part: Any, per_device: PerDevice) -> None:
    if part.request is None:
        part.ov_config = _part_config(part, per_device)
        part.request = compile_model(part.model, part._device, per_device, _base_config(part))


class _Recorder:
    """Stands where a part keeps its compiled model."""

    def __init__(self, request: Any, samples: list[Sample]) -> None:
        self.request, self.samples = request, samples

    def __call__(self, inputs: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        self.samples.append({name: np.asarray(value).copy() for name, value in inputs.items()})
        return self.request(inputs, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.request, name)


@contextmanager
def record_inputs(pipeline: Any) -> Iterator[dict[str, list[Sample]]]:
    """Yields a dict that fills with the inputs of every call to each part, by the part's name.

    Configure the pipeline before the block, not inside it.
    """
    parts = _parts(pipeline)
    recorded: dict[str, list[Sample]] = {}

    def compile_and_record(name: str, compile_part: Any) -> None:
        compile_part()  # a part calls this before each run
        if not isinstance(parts[name].request, _Recorder):
            parts[name].request = _Recorder(parts[name].request, recorded.setdefault(name, []))

    with _keeping_compile_hooks(parts):
        for name, part in parts.items():
            part.compile = partial(compile_and_record, name, part.compile)
            part.compile.records = True
        try:
            yield recorded
        finally:
            for part in parts.values():
                if isinstance(part.request, _Recorder):
                    part.request = part.request.request


@contextmanager
def on_cpu_in_float32(pipeline: Any) -> Iterator[None]:
    """Afterwards the pipeline has its own device and settings again."""
    parts, device = _parts(pipeline), pipeline._device
    configs = {name: part.ov_config for name, part in parts.items()}
    with _keeping_compile_hooks(parts):
        try:
            configure_pipeline(pipeline, "CPU", {name: {"CPU": FLOAT32} for name in parts})
            yield
        finally:
            pipeline.to(device)
            for name, part in parts.items():
                part.ov_config = configs[name]


@contextmanager
def _keeping_compile_hooks(parts: Mapping[str, Any]) -> Iterator[None]:
    hooks = {name: vars(part).get("compile") for name, part in parts.items()}
    try:
        yield
    finally:
        for name, part in parts.items():
            vars(part).pop("compile", None)
            if hooks[name]:
                part.compile = hooks[name]
