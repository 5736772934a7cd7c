"""vqtok stats"""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from vqtok.cli import options
from vqtok.cli.output import as_json_text, conclude, counted, say, tolerance
from vqtok.cli.progress import ProgressDisplay
from vqtok.distributed import is_launched, is_main_process
from vqtok.errors import UsageError
from vqtok.limits import MAX_PIXELS

EXAMPLES = options.examples(
    "stats photos/ -m f8-v1 -m f8-v2 --lpips --report report.html",
    "stats photos/ --size 256 --filter adm --save out/",
    "stats out/originals --against theirs/",
)


def stats(
    inputs: Annotated[
        list[str] | None, typer.Argument(help="Images, tokens, a pack, or run folders.")
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            "-m",
            autocompletion=options.complete_model,
            help="A model; repeat it to compare.",
        ),
    ] = None,
    realism: Annotated[
        list[float] | None, typer.Option(help="From 0 to 1; repeat it to compare.")
    ] = None,
    lpips: Annotated[bool, typer.Option("--lpips", help="Also measure LPIPS (VGG-16).")] = False,
    against: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="Score these reconstructions; repeatable."),
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write originals and reconstructions.")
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
    offset: options.Offset = 0,
    size: options.Size = None,
    filter: options.Filter = None,
    buckets: options.Buckets = False,
    image_field: options.ImageField = None,
    split: Annotated[str | None, typer.Option(help="Only this split, such as validation.")] = None,
    layout: options.Layout = None,
    tables: options.Tables = None,
    split_field: options.SplitField = None,
    min_size: options.MinSize = None,
    limit: options.Limit = None,
    max_failures: options.MaxFailures = 0,
    background: options.Background = "white",
    frame: options.Frame = 1,
    max_pixels: options.MaxPixels = MAX_PIXELS,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    workers: options.Workers = None,
    force: options.Force = False,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Report reconstruction error and codebook utilization."""
    from vqtok.cli.stats_view import show
    from vqtok.jobs.stats import measure
    from vqtok.stats.table import check_stats_output, write_csv
    from vqtok.storage.atomic import write_bytes

    files = [path for path in (csv, report, output) if path]
    if len({path.resolve() for path in files}) < len(files):
        raise UsageError("--csv, --report and -o each need a file of their own.")
    if output and output.suffix.lower() in (".html", ".htm", ".csv"):
        raise UsageError(f"{output}: -o writes JSON. Use --report for a page, --csv for a table.")
    existing = [path for path in files if os.path.exists(path)]
    for path in files:
        check_stats_output(path, map(Path, inputs or []), force=force)
    # Not left to typer, which would split a path in the variable at its spaces.
    default = os.environ.get("VQTOK_MODEL")
    with ProgressDisplay("measuring", quiet=quiet) as on_progress:
        result = measure(
            inputs or [],
            models=models or ([default] if default and not against else []),
            kind=kind,
            shape=options.parse_shape(shape),
            offset=offset,
            realism=realism,
            lpips=lpips,
            against=against,
            save=save,
            size=options.parse_size(size),
            filter=filter,
            buckets=buckets,
            image_field=image_field,
            split=split,
            layout=layout,
            tables=tables,
            split_field=split_field,
            min_size=min_size,
            limit=limit,
            background=background,
            frame=frame,
            max_pixels=max_pixels,
            precision=precision,
            device=device,
            workers=workers,
            force=force,
            distributed=is_launched(),
            on_progress=on_progress,
        )
    if not is_main_process():
        return
    figures = result.figures()
    if csv:
        write_csv(result, csv, force=force)
    if report:
        from vqtok.stats.report import write_report

        write_report(result, report, force=force, device=device)
    if output:
        write_bytes(output, as_json_text(figures).encode(), replace=force)

    def show_all() -> None:
        show(result)
        for path in (*result.saved, *files):
            say(f"{'Replaced' if path in existing else 'Wrote'} {path}")
        if result.replaced:
            say(f"Replaced {counted(result.replaced, 'saved picture')}")

    conclude(
        figures,
        show_all,
        as_json=as_json,
        quiet=quiet,
        failed=result.failed,
        tolerated=tolerance(max_failures, result.failed_inputs),
    )
