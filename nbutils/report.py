"""The base class and helpers of reports, which are text in a terminal, HTML in a notebook, and JSON."""

import json
import math
import os
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from enum import Enum
from html import escape
from typing import Any, ClassVar

from nbutils.errors import InputError, InputTypeError
from tabulate import tabulate

Rows = Sequence[Sequence[str]]
Metric = Callable[[Any, Any], float]  # the error of an output array, given it and its reference
TOLERANCE = 0.05  # the default for the relative error of an output that still counts as right


class Report:
    """Sentences and then a table. A dataclass that derives from it needs `repr=False`."""

    _json: ClassVar[tuple[str, ...]]  # the attributes that `as_json` gives

    def _findings(self) -> list[str]:
        raise NotImplementedError

    def _rows(self) -> Rows:
        """The first is the heading, and alone it is not shown."""
        return []

    def __repr__(self) -> str:
        rows = self._rows()
        return "\n".join(self._findings() + ([text_table(rows)] if rows[1:] else []))

    def _repr_html_(self) -> str:
        rows, findings = self._rows(), "<br>".join(map(escape, self._findings()))
        return f"<p>{findings}</p>{html_table(rows) if rows[1:] else ''}"

    def as_json(self) -> dict[str, Any]:
        return plain({name: getattr(self, name) for name in self._json})


class AuditReport(Report):
    """It is true when it is `ok`, so that `assert report` can fail."""

    @property
    def ok(self) -> bool:
        raise NotImplementedError

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, repr=False)
class ErrorReport(Report):
    """`errors` holds each output's worst relative error, which is infinite for NaN or a changed shape."""

    errors: dict[str, float]
    tolerance: float

    @property
    def relative_error(self) -> float:
        return max(self.errors.values())

    @property
    def ok(self) -> bool:
        return is_within(self.relative_error, self.tolerance)


def _convert(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, os.PathLike) or type(value).__name__ in ("dtype", "device"):  # torch's
        return str(value)
    for method in ("as_json", "tolist", "to_dict"):
        if hasattr(value, method):
            return getattr(value, method)()
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    raise InputTypeError(f"JSON cannot hold a {type(value).__name__}: use numbers, text, lists and dicts")


def plain(value: Any) -> Any:
    """A copy that strict JSON can hold. NaN and infinity become None."""
    return json.loads(json.dumps(value, default=_convert), parse_constant=lambda _: None)


def without_empty_columns(rows: Rows) -> Rows:
    return list(zip(*(column for column in zip(*rows, strict=True) if any(column[1:])), strict=True))


def text_table(rows: Rows) -> str:
    rows = [[cell.replace("\n", "  ") for cell in row] for row in rows]
    return tabulate(rows, tablefmt="plain", disable_numparse=True)


def html_table(rows: Rows) -> str:
    """The first row is the heading."""
    lines: list[str] = []
    for row in rows:
        tag = "td" if lines else "th"
        cells = (escape(cell).replace("\n", "<br>") for cell in row)
        lines.append("".join(f'<{tag} style="text-align:left">{cell}</{tag}>' for cell in cells))
    return f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>"


def is_within(error: float, tolerance: float) -> bool:
    return math.isfinite(error) and error <= tolerance


def check_tolerance(tolerance: float) -> None:
    if isinstance(tolerance, str | None) or not tolerance >= 0:
        raise InputError(f"tolerance must be zero or more, such as 0.05 for 5%, not {tolerance!r}")


def say(text: object) -> None:
    """Prints text that may hold a user's names. Windows redirects in a code page that lacks most letters."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(str(text).encode(encoding, "backslashreplace").decode(encoding))


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def listed(names: Collection[str], most: int = 3) -> str:
    shown = ", ".join(list(names)[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def prefixed(name: str, text: str) -> str:
    return f"{name}: {text}" if name else text


def percent(error: float) -> str:
    return f"{error * 100:.3g}%" if math.isfinite(error) else "NaN or infinite"


def byte_size(nbytes: float) -> str:
    """In the largest unit that it fills."""
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes:.0f} B"
