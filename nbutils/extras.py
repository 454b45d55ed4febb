"""Turns a missing optional library into the command that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager

_HUB = ("huggingface_hub", "safetensors", "transformers")
_LIBRARIES = {
    "openvino": ("openvino", "numpy"),
    "torch": ("torch",),
    "ui": ("ipywidgets", "IPython", "matplotlib", "PIL"),
    "results": ("ipywidgets", "matplotlib", "numpy", "pandas"),
    "sana": ("diffusers", "nncf", "optimum", *_HUB),
    "int8": ("compressed_tensors", "llvmlite", "numba", "numpy", "torch", *_HUB),
    "group-norm": ("llvmlite", "numba", "numpy", "pyopencl", "torch"),
}


@contextmanager
def naming_missing_extra(feature: str, prefer: str | None = None) -> Iterator[None]:
    """`prefer` is the extra to name when several hold the library."""
    try:
        yield
    except ModuleNotFoundError as error:
        library = (error.name or "").partition(".")[0]
        extras = [extra for extra, libraries in _LIBRARIES.items() if library in libraries]
        if not extras:
            raise
        extra = prefer if prefer in extras else extras[0]
        raise ModuleNotFoundError(
            f"{feature} needs {library}, from the '{extra}' extra: "
            f'run pip install ".[{extra}]" in the accelerator-notebooks folder',
            name=error.name,
        ) from None
