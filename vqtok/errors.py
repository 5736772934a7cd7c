"""The errors that vqtok raises on purpose. Each message is one line for a user to act on.

A message names an option as Python does, in backticks: `output`, or `force=True`. The command line
turns those into its flags.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class VqtokError(Exception):
    """Work failed because of its input or its surroundings."""


class UsageError(VqtokError):
    """The options contradict each other, or a needed one is missing."""


class TryAgain(VqtokError):
    """The cause lies in the surroundings or the options, so the same file may work next time."""


def without_secrets(text: str) -> str:
    """Each URL in it loses its password and its query, which may be a signature."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\")]*", r"\1", text)


def cause_of(error: BaseException) -> str:
    """Another library's error as a clause that fits in one line."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(without_secrets(text).split())[:200].rstrip(".")


def first_problem(error: "ValidationError") -> str:
    """The first failed field of a validated record, as 'field: reason'."""
    problem = error.errors()[0]
    field = ".".join(str(part) for part in problem["loc"])
    reason = problem["msg"].removeprefix("Value error, ")
    if not field:
        return reason
    found = "" if problem["type"] == "missing" else f", not {problem['input']!r:.40}"
    return f"{field}: {reason[0].lower()}{reason[1:]}{found}"


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn the operating system's refusal to read into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise TryAgain(
            f"{name}: cannot be read ({cause_of(error)}). Check the path and its permissions."
        ) from error


@contextmanager
def temporary_space(name: object, failure: type[Exception] = OSError) -> Iterator[None]:
    """Blame the temp folder, and not the sound file whose contents are being set aside there."""
    try:
        yield
    except failure as error:
        raise TryAgain(
            f"{name}: needs room in the temp folder ({cause_of(error)}). "
            "Free some, or set TMPDIR to another folder."
        ) from error


def damaged(name: object, cause: str) -> VqtokError:
    return VqtokError(f"{name}: the file is damaged ({cause}). Restore it, or make it again.")


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Refuse work whose optional libraries are not installed."""
    if missing := [module.replace("_", "-") for module in modules if find_spec(module) is None]:
        raise TryAgain(
            f"{purpose} needs vqtok's optional '{extra}' extra. "
            f"Run: pip install {' '.join(missing)}"
        )
