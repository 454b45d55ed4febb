"""Writes CSV in which a spreadsheet does not read text as formulas or numbers."""

import csv
import re
from typing import Any

import pandas as pd

# Quotes do not stop a spreadsheet from reading a formula, or "1e-4" and "007" as numbers.
_NOT_TAKEN_AS_TEXT = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]|\s*\.?\d[\d.,:/eE+\-% ]*$")


def _as_text(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _NOT_TAKEN_AS_TEXT.match(value) else value


def to_csv(frame: pd.DataFrame) -> bytes:
    """The byte order mark tells Excel that it is UTF-8."""
    safe = frame.astype(object).map(_as_text).rename(columns=_as_text)
    return safe.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC).encode("utf-8-sig", "backslashreplace")
