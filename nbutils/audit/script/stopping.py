"""Ends the script's process so that it cannot save a barely trained model, and reports its errors."""

import gc
import io
import json
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any, NoReturn, TypeGuard

import psutil
import torch
from nbutils.audit.locations import AUDIT_FILES, TORCH, Locator
from nbutils.audit.patching import intercept
from nbutils.audit.script.statements import handles_error_at
from nbutils.errors import UserError

_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", "config.json")
_HIDDEN = (
    *AUDIT_FILES,
    "<frozen runpy>",
    runpy.__file__,
    *(TORCH + name for name in ("overrides.py", "_ops.py")),
)


def write_outcome(file: Path, outcome: dict[str, Any]) -> None:
    file.write_text(json.dumps({"children": []} | outcome))


def stop(file: Path, outcome: dict[str, Any]) -> NoReturn:
    """No `finally` block, `except` block or exit handler runs. The parent ends the other processes."""
    for stream in [one for one in gc.get_objects() if type(one) in (io.TextIOWrapper, io.BufferedWriter)]:
        with suppress(OSError, ValueError):  # it is closed
            stream.flush()
    write_outcome(file, outcome | {"children": [child.pid for child in psutil.Process().children(True)]})
    os._exit(0)


def own_traceback(error: BaseException) -> str:
    """As Python would print it without the audit."""
    outermost = part = traceback.TracebackException.from_exception(error)
    if error.__traceback__ and (caller := error.__traceback__.tb_frame.f_back):
        part.stack[:0] = traceback.extract_stack(caller)
    part.stack[:] = dropwhile(lambda frame: frame.filename != Locator.call.__code__.co_filename, part.stack)
    while part:
        shown = [frame for frame in part.stack if not frame.filename.startswith(_HIDDEN)]
        part.stack[:] = [frame for frame in shown if "handle_torch_function(" not in (frame.line or "")]
        part = part.__cause__ or part.__context__  # type: ignore[assignment]
    return "".join(outermost.format())


def is_failing(error: BaseException | None) -> TypeGuard[Exception]:
    """False for an error that the script expects, such as a missing cache or `model.module`."""
    if not isinstance(error, Exception) or isinstance(error, OSError) or type(error).__module__ == "__main__":
        return False
    if isinstance(error, RuntimeError | AssertionError | UserError):  # as from the stand-in
        return True
    frame = error.__traceback__ and error.__traceback__.tb_frame
    return bool(frame and not handles_error_at(frame.f_code.co_filename, frame.f_lineno))


def before_saving(check: Callable[[bool], None], cleanup: ExitStack) -> None:
    """Calls `check` before what may be a save, and tells it whether a checkpoint would be overwritten."""

    def save(original: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        check(isinstance(f, str | os.PathLike) and os.path.isfile(f))
        original(obj, f, *args, **kwargs)

    def state_dict(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        check(False)  # other formats start with this
        return original(*args, **kwargs)

    def on_event(event: str, args: tuple) -> None:
        is_truncating = event == "open" and args[2] & os.O_TRUNC and not isinstance(args[0], int)
        if is_truncating and os.path.isfile(args[0]):
            check(os.fsdecode(args[0]).endswith(_CHECKPOINTS))

    intercept(torch, "save", save, cleanup)
    intercept(torch.nn.Module, "state_dict", state_dict, cleanup)
    sys.addaudithook(on_event)
