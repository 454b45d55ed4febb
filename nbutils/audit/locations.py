"""Finds the Python lines that led to the current operation, and the phase of the training step."""

import linecache
import os
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePath
from types import FrameType
from typing import Any

import torch
from nbutils import torch_internals

TORCH = os.path.dirname(torch.__file__) + os.sep
_PACKAGE = Path(__file__).parents[1]
_AUDITS = (
    f"{_PACKAGE / 'audit'}{os.sep}",
    str(_PACKAGE / "pytorch" / "tracing.py"),
    torch_internals.__file__,
)
_TORCH_TRAINING = tuple(os.path.join(TORCH, *part, "") for part in (["optim"], ["amp"], ["nn", "utils"]))


def short_location(file: str, line: int) -> str:
    """The file's name alone, or the number of a notebook's cell."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell and shell.compile.format_code_name(file)
    return f"cell {cell[1]}, line {line}" if cell else f"{PurePath(file).name}:{line}"


@dataclass(frozen=True)
class Place:
    """The line that ran the operation, which may be a library's, and the user's own line that led to it."""

    file: str
    line: int
    source: str
    user_file: str
    user_line: int
    user_source: str
    module: str
    phase: str

    @property
    def location(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def user_location(self) -> str:
        return f"{self.user_file}:{self.user_line}"

    @property
    def short_location(self) -> str:
        return short_location(self.file, self.line)

    def described(self) -> tuple[str, str]:
        """For a table: the line, and the user's line if that is another."""
        user = f"{short_location(self.user_file, self.user_line)}\n{self.user_source}"
        return f"{self.short_location}\n{self.source}", (user if self.user_location != self.location else "")


@cache
def _is_library(file: str) -> bool:
    """Whether it is Python's, ours, or in a package that an installer put on the path."""
    if file.startswith(("<frozen", f"{_PACKAGE}{os.sep}", sysconfig.get_path("stdlib") + os.sep)):
        return True
    folders = (folder for folder in sys.path if folder and file.startswith(os.path.join(folder, "")))
    return any(any(Path(folder).glob("*.dist-info")) for folder in folders)


def frames() -> Iterator[FrameType]:
    """The audited call's frames, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not Locator.call.__code__:
        if not frame.f_code.co_filename.startswith(_AUDITS):
            yield frame
        frame = frame.f_back


def owner_of(frame: FrameType) -> Any:
    return frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None


def _line(frame: FrameType) -> tuple[str, int, str]:
    file, line = frame.f_code.co_filename, frame.f_lineno
    return file, line, linecache.getline(file, line, frame.f_globals).strip()


class Locator:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.names = {id(module): name or type(module).__name__ for name, module in model.named_modules()}
        self.calls: Counter[str] = Counter()
        outer = [frame for frame in frames() if not frame.f_code.co_filename.startswith(TORCH)]
        # If a call runs only library code, as `generate` does, the user's line is the call of the audit.
        self.audit_line = _line(next((f for f in outer if not _is_library(f.f_code.co_filename)), outer[0]))

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def count_calls(self) -> None:
        """Call this after `move_temporarily`, whose cleanup removes these hooks."""
        for module in self.model.modules():
            module.register_forward_pre_hook(lambda m, _: self.calls.update([self.names.get(id(m), "")]))

    def line(self) -> tuple[str, int] | None:
        """The innermost line outside torch. This is much faster than `here`."""
        lines = ((frame.f_code.co_filename, frame.f_lineno) for frame in frames())
        return next((line for line in lines if not line[0].startswith(TORCH)), None)

    def here(self) -> Place:
        stack, phase, module = list(frames()), "other", ""
        for frame in stack:
            owner = owner_of(frame)
            if id(owner) in self.names:
                module = module or self.names[id(owner)]
                if frame.f_code.co_name in ("forward", "_call_impl"):
                    phase = "forward"
                    break
            elif isinstance(owner, torch.optim.Optimizer | torch.amp.GradScaler):
                phase = "optimizer"
                break
        if torch_internals.is_backward():
            phase, module = "backward", module or torch_internals.backward_node_name()
        shown = () if phase == "forward" else _TORCH_TRAINING
        files = [(frame, frame.f_code.co_filename) for frame in stack]
        inner = next((f for f, file in files if not file.startswith(TORCH) or file.startswith(shown)), None)
        inner = inner or next((frame for frame in stack if id(owner_of(frame)) in self.names), None)
        user = next((frame for frame, file in files if not _is_library(file)), None)
        user_line = _line(user) if user else self.audit_line
        return Place(*(_line(inner) if inner else user_line), *user_line, module, phase)
