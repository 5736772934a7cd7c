"""The library's messages name Python's keywords. On the command line those become flags."""

import ast
import re
import shlex
from contextlib import suppress
from functools import cache

import typer

_KEYWORD = re.compile(r"`(\w+)(?:=([^`]+))?`")
_SHORT_FLAGS = {"model": "-m", "output": "-o"}


def with_flags(message: str) -> str:
    return _KEYWORD.sub(_as_flag, message)


def _as_flag(found: re.Match[str]) -> str:
    keyword, value = found.groups()
    if (flag := _flags().get(keyword)) is None:  # as in a file's name
        return found[0]
    if value in (None, "True"):
        return flag
    with suppress(ValueError, SyntaxError):
        value = ast.literal_eval(value)
    if isinstance(value, tuple):
        value = ("/" if keyword == "part" else "x").join(map(str, value))
    values = value if isinstance(value, list) else [value]
    return " ".join(f"{flag} {shlex.quote(str(one))}" for one in values)


@cache
def _flags() -> dict[str, str]:
    """A command's parameters have the names of the library's keywords."""
    from vqtok.cli import app

    commands = typer.main.get_command(app).commands.values()  # type: ignore[attr-defined]
    flags = {option.name: option.opts[0] for command in commands for option in command.params}
    return {name: flag for name, flag in flags.items() if flag.startswith("-")} | _SHORT_FLAGS
