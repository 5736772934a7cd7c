"""Options that several commands share."""

from typing import Annotated

import typer

from vqtok.devices import parse_device
from vqtok.errors import UsageError


def _check_device(name: str) -> str:
    parse_device(name)
    return name


Model = Annotated[
    str | None,
    typer.Option(
        "--model", "-m", envvar="VQTOK_MODEL", help="A bundled name, a model file or a run folder."
    ),
]
Device = Annotated[
    str, typer.Option(callback=_check_device, help="auto, cpu, cuda, cuda:N or mps.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace existing output.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON document.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print errors only (and --json).")]
MaxPixels = Annotated[int, typer.Option(min=1, help="Refuse larger pictures.")]
Size = Annotated[
    int | None, typer.Option(min=1, help="Resize the short side to this, and centre-crop.")
]
Background = Annotated[str, typer.Option(help="The colour behind transparency.")]
Frame = Annotated[int, typer.Option(min=1, help="Which frame or page to read.")]
Shape = Annotated[
    str | None, typer.Option(metavar="HxW", help="Fold flat token sequences into this grid.")
]


def parse_shape(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    sides = [side.strip() for side in text.lower().replace("×", "x").split("x")]
    if len(sides) != 2 or not all(side.isdecimal() and int(side) for side in sides):
        raise UsageError(f"--shape {text}: not a grid shape. Write rows x columns, as in 32x32.")
    return int(sides[0]), int(sides[1])
