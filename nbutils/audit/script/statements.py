"""Reads the statement at a line from its syntax tree, which comments and formatting do not change."""

import ast
import copy
import linecache
from contextlib import suppress
from functools import cache

_BLOCKS = ("body", "orelse", "handlers", "finalbody", "cases", "decorator_list")


@cache
def _statements(file: str) -> list[ast.stmt]:
    with suppress(SyntaxError):  # it was edited meanwhile
        return [
            node
            for node in ast.walk(ast.parse("".join(linecache.getlines(file))))
            if isinstance(node, ast.stmt)
        ]
    return []


def handles_error_at(file: str, line: int) -> bool:
    """Whether the line is in an `except` block that raises nothing itself."""
    handlers = (handler for node in _statements(file) for handler in getattr(node, "handlers", ()))
    around = [handler for handler in handlers if handler.lineno <= line <= handler.end_lineno]
    return bool(around) and not any(isinstance(node, ast.Raise) for node in ast.walk(around[-1]))


def statement_at(file: str, line: int) -> str:
    """Of an `if` or a loop, only the head."""
    found = []
    for node in _statements(file):
        if node.lineno <= line <= (node.end_lineno or 0):
            head = copy.copy(node)
            vars(head).update({name: [] for name in _BLOCKS if hasattr(node, name)})
            ends = [
                part.end_lineno for part in ast.walk(head) if part is not head and hasattr(part, "end_lineno")
            ]
            if not hasattr(node, "body") or line <= max(ends, default=node.lineno):
                found.append(ast.unparse(head).strip())
    return "".join(part + (" " if part.endswith(":") else "; ") for part in found).rstrip("; ")
