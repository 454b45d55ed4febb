"""Errors about the set-up or the model rather than the code. A traceback would only hide their remedy."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial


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


@contextmanager
def briefly() -> Iterator[None]:
    """A notebook shows our own refusals without a traceback. Anything else keeps it."""
    try:
        yield
    except (ValueError, TypeError, OSError, RuntimeError) as error:
        *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
        statement = traceback.extract_tb(error.__traceback__)[-1].line or ""
        if frame.f_globals["__name__"].startswith("nbutils.") and statement.startswith("raise "):
            vars(error)["_render_traceback_"] = partial(list, [str(error)])
        raise


def last_line(error: Exception) -> str:
    """Long messages, such as OpenVINO's, start with source locations and end with the cause."""
    lines = [line.strip() for line in str(error).splitlines() if any(map(str.isalpha, line))]
    return lines[-1] if lines else type(error).__name__
