"""Errors about the set-up or the model rather than the code. A traceback would only hide their remedy."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

_REFUSALS = (ValueError, TypeError, OSError, RuntimeError, MemoryError, FloatingPointError)


class Brief(Exception):
    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of the traceback."""
        return [str(self)]


class UnavailableError(Brief, FileNotFoundError):
    """Neither the hub nor this machine has the model."""


class NotAFolderError(UnavailableError, NotADirectoryError):
    """The name is that of a file."""


class RepairError(Brief, ValueError):
    """No cure keeps this model right in float16. The message names the node and what to do instead."""


class ExpectationError(Brief, AssertionError):
    """What a notebook claims, or needs, is not so."""


def expect(condition: object, message: str) -> None:
    """An `assert` for notebooks: the reader sees `message`, and no traceback."""
    if not condition:
        raise ExpectationError(message)


def _shorten_if_refusal(error: BaseException) -> None:
    """A refusal comes from one of our own `raise` statements. Any other error may be a bug."""
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    statement = traceback.extract_tb(error.__traceback__)[-1].line or ""
    if frame.f_globals.get("__name__", "").startswith("nbutils.") and statement.startswith("raise "):
        vars(error)["_render_traceback_"] = partial(list, [str(error)])


def shorten_refusals_in_ipython() -> None:
    """Does what `briefly` does for every cell. IPython has one such handler, and another's is left alone."""

    def show(shell: Any, _kind: type, error: BaseException, _trace: Any, tb_offset: Any = None) -> None:
        _shorten_if_refusal(error)
        shell.showtraceback(running_compiled_code=True)

    shell = running_shell()
    if shell and not shell.custom_exceptions:
        shell.set_custom_exc(_REFUSALS, show)


def running_shell() -> Any:
    """IPython's shell, or None. It never imports IPython."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


@contextmanager
def briefly() -> Iterator[None]:
    """A notebook shows our own refusals without a traceback. Anything else keeps it."""
    try:
        yield
    except _REFUSALS as error:
        _shorten_if_refusal(error)
        raise


def last_line(error: Exception) -> str:
    """Long messages, such as OpenVINO's, start with source locations and end with the cause."""
    lines = [line.strip() for line in str(error).splitlines() if any(map(str.isalpha, line))]
    return lines[-1] if lines else type(error).__name__
