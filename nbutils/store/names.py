"""Turns what a user typed or pasted into a path or a hub id."""

import os
import re
from pathlib import Path

from nbutils.errors import NotAFolderError, UnavailableError

Name = str | os.PathLike[str]


def as_text(name: Name) -> str:
    """Without the padding and the quotes of a pasted path, unless a file is really called that."""
    text = os.fspath(name)
    if os.path.exists(text):
        return text
    text = text.strip()
    return text.strip("'" if text.startswith("'") else '"').strip()


def as_path(name: Name) -> Path:
    return Path(as_text(name)).expanduser()


def locate(name: Name, others: str = "") -> Path | str:
    """The folder of this name, or else the hub id. `others` tells the error what else would do."""
    text, path = as_text(name), as_path(name)
    if text and path.is_dir():
        return path
    if path.suffix and path.is_file():
        raise NotAFolderError(f"{text} is a file; give the folder that holds it")
    if isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text):
        return text
    raise UnavailableError(f"{text!r} is not a folder or a hub id{others}")
