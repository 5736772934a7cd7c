"""vqtok stats"""

import json
import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from vqtok.cli import options
from vqtok.cli.output import conclude, image_progress, say
from vqtok.errors import UsageError
from vqtok.limits import MAX_PIXELS


def stats(
    inputs: Annotated[
        list[Path] | None, typer.Argument(help="Images, tokens, a pack or a run folder.")
    ] = None,
    models: Annotated[
        list[str] | None, typer.Option("--model", "-m", help="A model; repeat it to compare.")
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML page.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Write a row for each image.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the figures as JSON.")
    ] = None,
    kind: Annotated[
        Literal["images", "tokens"] | None,
        typer.Option("--as", help="For an input that could be either."),
    ] = None,
    shape: options.Shape = None,
    size: options.Size = None,
    background: options.Background = "white",
    frame: options.Frame = 1,
    max_pixels: options.MaxPixels = MAX_PIXELS,
    device: options.Device = "auto",
    force: options.Force = False,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Report reconstruction error and codebook utilization."""
    from vqtok.cli.stats_view import show
    from vqtok.files.atomic import write_bytes
    from vqtok.jobs.stats import measure
    from vqtok.stats.table import check_stats_output, write_csv

    files = [path for path in (csv, report, output) if path]
    if len({path.resolve() for path in files}) < len(files):
        raise UsageError("--csv, --report and -o each need a file of their own.")
    if output and output.suffix.lower() in (".html", ".htm", ".csv"):
        raise UsageError(f"{output}: -o writes JSON. Use --report for a page, --csv for a table.")
    for path in files:
        check_stats_output(path, inputs or [], force=force)
    # Not left to typer, which would split a path in the variable at its spaces.
    default = os.environ.get("VQTOK_MODEL")
    with image_progress("measuring", quiet=quiet) as on_progress:
        result = measure(
            inputs or [],
            models=models or ([default] if default else []),
            kind=kind,
            shape=options.parse_shape(shape),
            size=size,
            background=background,
            frame=frame,
            max_pixels=max_pixels,
            device=device,
            on_progress=on_progress,
        )
    figures = result.figures()
    if csv:
        write_csv(result, csv, force=force)
    if report:
        from vqtok.stats.report import write_report

        write_report(result, report, force=force, device=device)
    if output:
        write_bytes(output, json.dumps(figures, indent=2, allow_nan=False).encode())

    def show_all() -> None:
        show(result)
        for path in files:
            say(f"Wrote {path}")

    conclude(figures, show_all, as_json=as_json, quiet=quiet, failed=result.failed)
