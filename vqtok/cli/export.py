"""vqtok export"""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from vqtok.cli import options
from vqtok.cli.output import conclude, counted, say

if TYPE_CHECKING:
    from vqtok.jobs.export import ExportResult

EXAMPLES = options.examples("export pack/ -o tokens.parquet", "export f8-v2 -o onnx/")


def export(
    source: Annotated[list[str], typer.Argument(help="A pack or several, or a model.")],
    output: Annotated[
        str, typer.Option("--output", "-o", help="A .parquet file, or a folder for ONNX.")
    ],
    split: Annotated[str | None, typer.Option(help="Only train, validation or test.")] = None,
    realism: options.Realism = None,
    force: options.Force = False,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Write a pack as parquet, or a model as ONNX."""
    from vqtok.jobs import export as job

    result = job.export(source, output, split=split, realism=realism, force=force)
    conclude(asdict(result), lambda: _show(result), as_json=as_json, quiet=quiet)


def _show(result: "ExportResult") -> None:
    if result.rows is None:
        what = f"{result.model}, decoding at realism {result.realism:g}"
    else:
        what = f"{counted(result.rows, 'row')} of {result.model} tokens"
    replaced = f", {counted(result.replaced, 'file')} replaced" if result.replaced else ""
    say(f"{', '.join(map(str, result.files))}: {what}{replaced}")
