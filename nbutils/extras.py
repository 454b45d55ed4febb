"""Turns a missing optional library into the command that installs it."""

import importlib.util
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_DISTRIBUTION = "accelerator-notebooks"
_UI = ("ipywidgets", "IPython", "matplotlib", "numpy", "PIL")
_HUB = ("huggingface_hub", "safetensors", "transformers")
# What each extra makes importable. Where several hold a library, the first is named.
LIBRARIES = {
    "openvino": ("openvino", "numpy"),
    "torch": ("torch",),
    "ui": _UI,
    "results": (*_UI, "pandas"),
    "sana": ("openvino", "torch", "torchvision", "diffusers", "nncf", "optimum", *_HUB, *_UI),
    "int8": ("torch", "compressed_tensors", "llvmlite", "numba", "numpy", *_HUB),
    "group-norm": ("torch", "llvmlite", "numba", "numpy", "pyopencl"),
    "swin": (*_HUB, *_UI),
    "compare": ("torch", "pandas", "peft", "scipy", "sklearn", *_HUB, *_UI),
    "float16": ("torch", "diffusers", "scipy", *_HUB, *_UI),
    "onnx": ("onnx", "onnxscript"),
}


class MissingExtraError(ModuleNotFoundError):
    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of the traceback."""
        return [str(self)]


def versions(*names: str) -> dict[str, str | None]:
    """None for a library that is not installed."""
    from importlib import metadata  # too slow for `import nbutils`

    found = {name: next(iter(metadata.distributions(name=name)), None) for name in names}
    return {name: library.version if library else None for name, library in found.items()}


def _origin() -> str | None:
    """The wheel or git URL that the package came from. None for a folder, or if it is not installed."""
    from importlib import metadata  # too slow for `import nbutils`

    try:
        origin = json.loads(metadata.distribution(_DISTRIBUTION).read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        return None
    if "vcs_info" in origin:
        return "{vcs}+{url}@{commit_id}".format(url=origin["url"], **origin["vcs_info"])
    return origin["url"] if "archive_info" in origin else None


def _missing(feature: str, libraries: Sequence[str], extras: Sequence[str]) -> MissingExtraError:
    wanted, origin = ",".join(extras), _origin()
    command = (
        f'pip install "{_DISTRIBUTION}[{wanted}] @ {origin}"'
        if origin
        else f'pip install ".[{wanted}]" in the {_DISTRIBUTION} folder'
    )
    named = " and ".join(map(repr, extras)) + (" extras" if extras[1:] else " extra")
    listed = ", ".join(libraries[:3]) + " and more" * bool(libraries[3:])
    return MissingExtraError(f"{feature} needs {listed}, from the {named}: run {command}", name=libraries[0])


def require(*extras: str) -> None:
    """Raises a one-line `ModuleNotFoundError` unless these extras are installed. It imports none of them."""
    if unknown := [extra for extra in extras if extra not in LIBRARIES]:
        raise ValueError(f"there is no extra {unknown[0]!r}; there are {', '.join(LIBRARIES)}")
    wanted = dict.fromkeys(library for extra in extras for library in LIBRARIES[extra])
    if absent := [library for library in wanted if not importlib.util.find_spec(library)]:
        raise _missing("This", absent, [extra for extra in extras if set(absent) & set(LIBRARIES[extra])])


@contextmanager
def naming_missing_extra(feature: str, prefer: str | None = None) -> Iterator[None]:
    """`prefer` is the extra to name when several hold the library."""
    try:
        yield
    except ModuleNotFoundError as error:
        library = (error.name or "").partition(".")[0]
        extras = [extra for extra, libraries in LIBRARIES.items() if library in libraries]
        if not extras:
            raise
        raise _missing(feature, [library], [prefer if prefer in extras else extras[0]]) from None
