"""vqtok decode"""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from vqtok.cli import options
from vqtok.cli.output import conclude, job_summary, say, show_inputs
from vqtok.cli.progress import ProgressDisplay
from vqtok.distributed import is_launched
from vqtok.limits import MAX_PIXELS

if TYPE_CHECKING:
    from vqtok.jobs.decode import DecodeResult

EXAMPLES = options.examples(
    "decode img.npy --realism 0",
    "decode samples.npy -m pack/ --shape 16x16 --sheet -o sheet.png",
)


def decode(
    inputs: Annotated[list[str], typer.Argument(help="Token files, folders, packs or exports.")],
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="An image file, or a folder.")
    ] = None,
    model: options.Model = None,
    realism: options.Realism = None,
    format: Annotated[
        str | None, typer.Option(help="png (default), jpg, webp, avif, tiff, bmp or ppm.")
    ] = None,
    shape: options.Shape = None,
    offset: options.Offset = 0,
    sheet: Annotated[bool, typer.Option("--sheet", help="Draw all on one contact sheet.")] = False,
    split: Annotated[str | None, typer.Option(help="Only this split, such as validation.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first so many.")] = None,
    max_pixels: options.MaxPixels = MAX_PIXELS,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    workers: options.Workers = None,
    force: options.Force = False,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Turn tokens back into images."""
    from vqtok.jobs.targets import decode_target
    from vqtok.models.file import check_realism
    from vqtok.storage.inputs import input_paths

    # Wrong usage is refused here, without the wait for torch.
    grid_shape = options.parse_shape(shape)
    decode_target(input_paths(inputs), output, format, batch=False, sheet=sheet)
    check_realism(realism)

    from vqtok.jobs.decode import decode_files

    with ProgressDisplay("decoding", quiet=quiet) as on_progress:
        result = decode_files(
            inputs,
            output,
            model=model,
            format=format,
            shape=grid_shape,
            realism=realism,
            offset=offset,
            sheet=sheet,
            split=split,
            limit=limit,
            workers=workers,
            distributed=is_launched(),
            max_pixels=max_pixels,
            force=force,
            precision=precision,
            device=device,
            on_progress=on_progress,
        )
    conclude(
        asdict(result), lambda: _show(result), as_json=as_json, quiet=quiet, failed=result.failed
    )


def _show(result: "DecodeResult") -> None:
    models = ", ".join(
        f"{name} at realism {value:g} in {result.precisions[name]}"
        for name, value in result.realisms.items()
    )
    verb = f"decoded with {models}" if models else "decoded"
    if result.size:
        sheet = f"{result.images:,} pictures on " if result.images > 1 else ""
        replaced = ", replacing the old file" if result.replaced else ""
        say(f"{result.output}: {sheet}{result.size[0]}x{result.size[1]} pixels, {verb}{replaced}")
    else:
        say(f"{result.output or 'beside the tokens'}: {job_summary(result.decoded, verb, result)}")
    show_inputs(result.passed_over, {})
