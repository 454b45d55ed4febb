"""Replaces attributes of torch and of other libraries for the length of an audit."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any
from unittest import mock


def patch(owner: Any, name: str, value: Any, cleanup: ExitStack) -> None:
    cleanup.enter_context(mock.patch.object(owner, name, value, create=True))


def intercept(owner: Any, name: str, handler: Callable[..., Any], cleanup: ExitStack) -> None:
    """Calls of a function or a method go to `handler(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @wraps(original)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs)

    patch(owner, name, intercepted, cleanup)
