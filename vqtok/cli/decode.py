"""vqtok decode"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vqtok.cli import options
from vqtok.cli.output import conclude, image_progress, job_summary, say
from vqtok.limits import MAX_PIXELS

if TYPE_CHECKING:
    from vqtok.jobs.decode import DecodeResult


def decode(
    inputs: Annotated[list[Path], typer.Argument(help="Token files, folders or packs.")],
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="An image file, or a folder.")
    ] = None,
    model: options.Model = None,
    format: Annotated[
        str | None, typer.Option(help="png (default), jpg, webp, avif, tiff, bmp or ppm.")
    ] = None,
    shape: options.Shape = None,
    max_pixels: options.MaxPixels = MAX_PIXELS,
    device: options.Device = "auto",
    force: options.Force = False,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Turn tokens back into images."""
    from vqtok.jobs.targets import decode_target
    from vqtok.sources.scan import input_paths

    # Wrong usage is refused here, without the wait for torch.
    grid_shape = options.parse_shape(shape)
    decode_target(input_paths(inputs), output, format, batch=False)

    from vqtok.jobs.decode import decode_files

    with image_progress("decoding", quiet=quiet) as on_progress:
        result = decode_files(
            inputs,
            output,
            model=model,
            format=format,
            shape=grid_shape,
            max_pixels=max_pixels,
            force=force,
            device=device,
            on_progress=on_progress,
        )
    conclude(
        asdict(result), lambda: _show(result), as_json=as_json, quiet=quiet, failed=result.failed
    )


def _show(result: "DecodeResult") -> None:
    models = f" with {', '.join(result.models)}" if result.models else ""
    if result.size:
        say(f"{result.output}: {result.size[0]}x{result.size[1]} pixels, decoded{models}")
    else:
        place = result.output or "beside the tokens"
        say(f"{place}: {job_summary(result.decoded, f'decoded{models}', result)}")
