"""Printing: results to stdout, errors to stderr, and users' text as plain text."""

import json
import logging
import re
import sys
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import typer
from rich.console import Console

from vqtok.cli.flags import with_flags
from vqtok.distributed import is_main_process

if TYPE_CHECKING:
    from vqtok.jobs.decode import DecodeResult
    from vqtok.jobs.encode.result import EncodeResult

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def plain(text: object) -> str:
    """Control characters are escaped, so a file name cannot break a line or drive the terminal."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") else char
        for char in str(text)
    )


def say(line: str) -> None:
    stdout.print(plain(line), soft_wrap=True)


def warn(message: str) -> None:
    notice(f"warning: {message}")


def complain(message: object) -> None:
    notice(f"error: {message}")


def notice(message: str) -> None:
    stderr.print(plain(with_flags(message)), soft_wrap=True)


class Notices(logging.Handler):
    """What the library has to say while it works, such as that it is downloading a model."""

    def emit(self, record: logging.LogRecord) -> None:
        notice(record.getMessage())


def as_json_text(result: dict[str, Any]) -> str:
    """Indented, but with a list of whole numbers on one line."""
    result = dict(result)
    for key in ("failed", "skipped"):
        if result.get(key):
            result[key] = list(map(with_flags, result[key]))
    if result.get("warning"):
        result["warning"] = with_flags(result["warning"])
    text = json.dumps(result, indent=2, allow_nan=False, default=str)
    return re.sub(r"\[\n[\d\s,]+\]", lambda found: "".join(found[0].split()), text)


def conclude(
    result: dict[str, Any],
    show: Callable[[], None],
    *,
    as_json: bool,
    quiet: bool,
    failed: Sequence[str] = (),
    tolerated: int = 0,
) -> None:
    """Print a command's result, then what failed on the way, and set the exit status."""
    if not is_main_process():
        return
    if as_json:
        print(as_json_text(result))
    elif not quiet:
        show()
    sys.stdout.flush()
    for message in failed:
        complain(message)
    if len(failed) > tolerated:
        raise typer.Exit(1)


def tolerance(max_failures: int, failed_inputs: int) -> int:
    """--max-failures counts pictures, and a failed archive or folder may hide any number."""
    return 0 if failed_inputs else max_failures


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def job_summary(done: int, verb: str, result: "EncodeResult | DecodeResult") -> str:
    counts = {
        "unchanged": result.unchanged,
        "replaced": result.replaced,
        "failed": len(result.failed),
    }
    others = "".join(f", {count:,} {label}" for label, count in counts.items() if count)
    rate = f" ({done / max(result.seconds, 1e-3):,.1f} a second)" if done else ""
    return f"{counted(done, 'image')} {verb}{rate}{others}"


def listed(counts: Mapping[str, int], most: int = 8) -> str:
    parts = [f"{kind} ({count:,})" for kind, count in counts.items()]
    more = f" and {len(parts) - most} more kinds" if len(parts) > most else ""
    return ", ".join(parts[:most]) + more


def named(names: Sequence[str], most: int = 6) -> str:
    return ", ".join([*names[:most], *(["…"] if len(names) > most else [])])


def show_inputs(passed_over: Mapping[str, int], picture_fields: Mapping[str, int]) -> None:
    """What every job says about the parts of its inputs that it did not simply read."""
    if picture_fields:
        choice = "; choose one with --image-field" if len(picture_fields) > 1 else ""
        say(f"  pictures taken from the fields {listed(picture_fields)}{choice}")
    if passed_over:
        say(f"  passed over: {listed(passed_over)}")
