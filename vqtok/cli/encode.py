"""vqtok encode"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from vqtok.cli import options
from vqtok.cli.output import conclude, counted, image_progress, job_summary, say
from vqtok.limits import MAX_PIXELS

if TYPE_CHECKING:
    from vqtok.jobs.encode import EncodeResult


def encode(
    inputs: Annotated[list[Path], typer.Argument(help="Images, folders, .npy arrays or tars.")],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="A .npy or .safetensors file, or a folder."),
    ] = None,
    model: options.Model = None,
    format: Annotated[
        Literal["npy", "safetensors"] | None,
        typer.Option(help="Default: npy."),
    ] = None,
    bare: Annotated[bool, typer.Option("--bare", help="Write the grid alone.")] = False,
    pack: Annotated[bool, typer.Option("--pack", help="Write shards, not a file each.")] = False,
    shard_size: Annotated[int, typer.Option(help="Images in a shard.")] = 1000,
    size: options.Size = None,
    background: options.Background = "white",
    frame: options.Frame = 1,
    metrics: Annotated[
        bool | None,
        typer.Option("--metrics/--no-metrics", help="PSNR of all images or none (default: 256)."),
    ] = None,
    max_pixels: options.MaxPixels = MAX_PIXELS,
    device: options.Device = "auto",
    force: options.Force = False,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Turn images into tokens."""
    from vqtok.images.read import ReadOptions
    from vqtok.jobs.targets import encode_target
    from vqtok.models.catalog import DEFAULT_MODEL
    from vqtok.sources.scan import input_paths

    # Wrong usage is refused here, without the wait for torch.
    ReadOptions(size, background, frame, max_pixels)
    encode_target(input_paths(inputs), output, format, bare=bare, pack=pack)

    from vqtok.jobs.encode import encode_files

    with image_progress("encoding", quiet=quiet) as on_progress:
        result = encode_files(
            inputs,
            output,
            model=model or DEFAULT_MODEL,
            format=format,
            bare=bare,
            pack=pack,
            shard_size=shard_size,
            size=size,
            background=background,
            frame=frame,
            max_pixels=max_pixels,
            metrics=metrics,
            force=force,
            device=device,
            on_progress=on_progress,
        )
    conclude(
        asdict(result), lambda: _show(result, frame), as_json=as_json, quiet=quiet,
        failed=result.failed,
    )  # fmt: skip


def _show(result: "EncodeResult", frame: int) -> None:
    if picture := result.picture:
        rows, columns = picture["grid"]
        which = f" (frame {frame} of {picture['frames']})" if picture["frames"] > 1 else ""
        say(
            f"{result.output}: {rows} rows x {columns} columns of {result.model} tokens, "
            f"from {picture['width']}x{picture['height']} pixels{which}"
        )
    else:
        place = result.output or "beside the images"
        say(f"{place}: {job_summary(result.encoded, f'encoded with {result.model}', result)}")
        if result.multi_frame:
            say(f"  frame {frame} of {counted(result.multi_frame, 'multi-frame file')}")
    if result.tokens:
        sample = f" (of {result.measured:,})" if result.measured < result.images else ""
        quality = "" if result.psnr is None else f", PSNR {result.psnr:.2f} dB{sample}"
        say(
            f"  {counted(result.tokens, 'token')}, {result.bits_per_pixel:.3f} bits/pixel, "
            f"{counted(result.codes_used, 'code')} used{quality}"
        )
