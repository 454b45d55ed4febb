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


def _is_failing(error: BaseException | None) -> TypeGuard[Exception]:
    """False for an error that the script expects, such as a missing cache or `model.module`."""
    if not isinstance(error, Exception) or isinstance(error, OSError) or type(error).__module__ == "__main__":
        return False
    if isinstance(error, RuntimeError | AssertionError | UserError):  # as from the stand-in
        return True
    frame = error.__traceback__ and error.__traceback__.tb_frame
    return bool(frame and not handles_error_at(frame.f_code.co_filename, frame.f_lineno))


def guard_saving(on_error: Callable[[BaseException], None], cleanup: ExitStack) -> None:
    """The stand-in may be what raised, so a script may not save on its way out: `on_error` comes first."""

    def check() -> None:
        if _is_failing(error := sys.exc_info()[1]):
            on_error(error)

    def checked(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        check()
        return original(*args, **kwargs)

    def on_event(event: str, args: tuple) -> None:
        if (
            event == "open"
            and args[2] & os.O_TRUNC
            and not isinstance(args[0], int)
            and os.path.isfile(args[0])
        ):
            check()

    intercept(torch, "save", checked, cleanup)
    intercept(torch.nn.Module, "state_dict", checked, cleanup)  # which other formats start with
    sys.addaudithook(on_event)
