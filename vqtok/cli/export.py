"""vqtok export"""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from vqtok.cli import options
from vqtok.cli.output import conclude, counted, listed, say
from vqtok.cli.progress import ProgressDisplay

if TYPE_CHECKING:
    from vqtok.jobs.export import ExportResult

EXAMPLES = options.examples(
    "export pack/ -o parquet/ --fields url",
    "export pack/ -o tokens.parquet",
    "export f8-v2 -o onnx/",
)


def export(
    source: Annotated[list[str], typer.Argument(help="A pack or several, or a model.")],
    output: Annotated[str, typer.Option("--output", "-o", help="A folder, or one .parquet file.")],
    split: Annotated[str | None, typer.Option(help="Only train, validation or test.")] = None,
    fields: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Also export these stored fields, or all."),
    ] = None,
    shard_size: Annotated[
        int | None, typer.Option(help="The most images in a file of a folder.")
    ] = None,
    realism: options.Realism = None,
    force: options.Force = False,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Write a pack as parquet, or a model as ONNX."""
    from vqtok.jobs import export as job

    with ProgressDisplay("exporting", quiet=quiet) as on_progress:
        result = job.export(
            source,
            output,
            split=split,
            fields=fields,
            shard_size=shard_size,
            realism=realism,
            force=force,
            on_progress=on_progress,
        )
    conclude(asdict(result), lambda: _show(result), as_json=as_json, quiet=quiet)


def _show(result: "ExportResult") -> None:
    replaced = f", {counted(result.replaced, 'file')} replaced" if result.replaced else ""
    if result.rows is None:
        files = ", ".join(map(str, result.files))
        say(f"{files}: {result.model}, decoding at realism {result.realism:g}{replaced}")
        return
    files = f" in {counted(len(result.files), 'file')}" if result.splits else ""
    rows = counted(result.rows, "row")
    say(f"{result.output}: {rows} of {result.model} tokens{files}{replaced}")
    if result.splits:
        say(f"  splits: {listed(result.splits)}")
