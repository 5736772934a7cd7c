"""The parts of a file's name, and whether it is hidden or safe to write."""

import os
import re
from pathlib import PurePath


def suffix_of(name: str) -> str:
    return _split(name)[1].lower()


def stem_of(name: str) -> str:
    return _split(name)[0]


def _split(name: str) -> tuple[str, str]:
    """`os.path.splitext`, with a shortcut for the usual case: it is called for every file."""
    stem, _, suffix = name.rpartition(".")
    if suffix.isalnum() and stem[-1:].isalnum():
        return stem, f".{suffix}"
    return os.path.splitext(name)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def kind_of(name: str) -> str:
    """What a file that is passed over is counted as."""
    suffix = suffix_of(name)
    return suffix if re.fullmatch(r"\.[a-z0-9]*[a-z][a-z0-9]*", suffix[:12]) else "other file"


def is_safe_name(name: str) -> bool:
    """Whether joining `name` to a folder stays inside it, on this system."""
    path = PurePath(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name
