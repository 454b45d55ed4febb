"""Turns a missing optional library into the command that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager

_LIBRARIES = {
    "openvino": ("openvino", "numpy"),
    "torch": ("torch",),
    "ui": ("ipywidgets", "IPython", "matplotlib", "PIL"),
    "sana": ("diffusers", "huggingface_hub", "nncf", "optimum", "safetensors", "transformers"),
}


@contextmanager
def naming_missing_extra(feature: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        library = (error.name or "").partition(".")[0]
        for extra, libraries in _LIBRARIES.items():
            if library in libraries:
                raise ModuleNotFoundError(
                    f"{feature} needs {library}, from the '{extra}' extra: "
                    f'run pip install ".[{extra}]" in the accelerator-notebooks folder',
                    name=error.name,
                ) from None
        raise
