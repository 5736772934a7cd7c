"""Options that several commands share."""

import re
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from vqtok.cli.process import tune_process
from vqtok.devices import parse_device
from vqtok.errors import UsageError


class NoRepeats(TyperCommand):
    """Refuses a second value for an option that takes one, where the last would win in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in () if ctx.resilient_parsing else given:
            if given.count(option) > 1 and not (
                option.multiple or getattr(option, "is_flag", False)
            ):
                raise UsageError(f"{option.opts[0]}: takes one value. Run the command for each.")
        return super().parse_args(ctx, args)


def complete_model(incomplete: str) -> list[str]:
    """With no match, the shell completes a path."""
    from vqtok.models.catalog import bundled_models
    from vqtok.models.public import PUBLIC_MODELS

    names = [*(info.name for info in bundled_models()), *PUBLIC_MODELS]
    return [name for name in names if name.startswith(incomplete)]


def _check_device(context: typer.Context, name: str) -> str:
    """Only the commands that run a network have this option, and torch is not loaded yet."""
    if not context.resilient_parsing:  # as it is during shell completion
        parse_device(name)
        tune_process()
    return name


Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        "-m",
        envvar="VQTOK_MODEL",
        autocompletion=complete_model,
        help="A name from `vqtok models`, a model file, a run folder, stored tokens, hf://… or "
        "package:factory.",
    ),
]
Device = Annotated[
    str, typer.Option(callback=_check_device, help="auto, cpu, cuda, cuda:N or mps.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace existing output.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON document.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print errors only (and --json).")]
MaxPixels = Annotated[int, typer.Option(min=1, help="Refuse larger pictures.")]
Workers = Annotated[
    int | None, typer.Option(min=0, help="Worker processes (default: one a core, when needed).")
]
Size = Annotated[
    str | None, typer.Option(metavar="N|HxW", help="Resize and centre-crop to this size.")
]
Filter = Annotated[
    Literal["lanczos", "bicubic", "bilinear", "adm"] | None,
    typer.Option(
        metavar="NAME", help="For --size: lanczos, bicubic, bilinear or adm (default: the model's)."
    ),
]
Precision = Annotated[
    Literal["auto", "fp32", "bf16"],
    typer.Option(metavar="NAME", help="auto, fp32 or bf16. Only bf16 changes tokens."),
]
Buckets = Annotated[
    bool, typer.Option("--buckets", help="With --size N: N² pixels, in each picture's own shape.")
]
ImageField = Annotated[
    str | None,
    typer.Option(
        "--image-field", "--image-column", help="Which of a sample's pictures, or which column."
    ),
]
Layout = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="What paths mean, as in '{split}/{label}/*', or none."),
]
Tables = Annotated[
    list[str] | None,
    typer.Option("--table", metavar="FILE", help="Annotations: CSV, JSON lines, parquet or COCO."),
]
SplitField = Annotated[
    str | None, typer.Option("--split-field", "--split-column", help="Where splits are.")
]
MinSize = Annotated[
    int | None, typer.Option(min=0, help="Pass over pictures whose short side is under this.")
]
Limit = Annotated[int | None, typer.Option(min=1, help="Only the first N pictures.")]
MaxFailures = Annotated[
    int, typer.Option(min=0, help="Exit with status 0 if at most N pictures fail.")
]
Realism = Annotated[
    float | None, typer.Option(help="From 0, faithful, to 1, sharp (default: the model's).")
]
Offset = Annotated[int, typer.Option(help="Subtract this from bare tokens.")]
Background = Annotated[str, typer.Option(help="The colour behind transparency.")]
Frame = Annotated[int, typer.Option(min=1, help="Which frame or page to read.")]
Shape = Annotated[
    str | None, typer.Option(metavar="HxW", help="Fold flat token sequences into this grid.")
]


def parse_shape(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if len(sides := _sides(text)) != 2:
        raise UsageError(f"--shape {text}: not a grid shape. Write rows x columns, as in 32x32.")
    return sides[0], sides[1]


def parse_size(text: str | None) -> int | tuple[int, int] | None:
    if text is None:
        return None
    if len(sides := _sides(text)) not in (1, 2):
        raise UsageError(f"--size {text}: not a size. Write 256, or height x width as in 256x384.")
    return sides[0] if len(sides) == 1 else (sides[0], sides[1])


def parse_part(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)):
        raise UsageError(
            f"--part {text}: not a part. Write its number and their count, as in 7/64."
        )
    return int(found[1]), int(found[2])


def examples(*lines: str) -> str:
    """For the end of a command's help. The backspace keeps the lines apart."""
    return "\b\nExamples:\n" + "\n".join(f"  vqtok {line}" for line in lines)


def _sides(text: str) -> list[int]:
    sides = [side.strip() for side in text.lower().replace("×", "x").split("x")]
    is_valid = all(side.isdecimal() and len(side) < 10 and int(side) for side in sides)
    return list(map(int, sides)) if is_valid else []
