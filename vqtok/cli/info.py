"""vqtok info"""

from typing import Annotated, Any

import typer

from vqtok.cli import options
from vqtok.cli.output import conclude, named, say

EXAMPLES = options.examples("info pack/", "info img.npy", "info f8 --json")


def info(
    source: Annotated[str, typer.Argument(help="A pack, an export, other tokens, or a model.")],
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Say what stored tokens or a model are."""
    from vqtok.jobs import info as job

    facts = job.info(source)
    conclude(facts, lambda: _show(source, facts), as_json=as_json, quiet=quiet)


def _show(source: str, facts: dict[str, Any]) -> None:
    say(f"{source}: {facts['kind']}")
    for key, value in facts.items():
        if key != "kind" and value not in (None, "", [], {}):
            count = f"{len(value):,}: " if key == "classes" else ""
            say(f"  {key.replace('_', ' '):<15}{count}{_text(value)}")


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_text(one)}" for key, one in value.items() if one is not None)
    if isinstance(value, list | tuple):
        return named(list(map(_text, value)), 12)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return (
        f"{value:.4g}"
        if isinstance(value, float)
        else f"{value:,}"
        if isinstance(value, int)
        else value
    )
