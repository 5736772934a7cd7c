"""vqtok encode"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from vqtok.cli import options
from vqtok.cli.output import (
    conclude,
    counted,
    image_progress,
    job_summary,
    listed,
    say,
    show_inputs,
)
from vqtok.distributed import is_launched
from vqtok.limits import MAX_PIXELS

if TYPE_CHECKING:
    from vqtok.jobs.encode import EncodeResult

EXAMPLES = options.examples(
    "encode img.png",
    "encode data/ -o pack/ --pack --size 256 --flip --crops 5",
)


def encode(
    inputs: Annotated[
        list[Path], typer.Argument(help="Images, folders, tars, zips, parquet or .npy files.")
    ],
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
    shard_size: Annotated[int | None, typer.Option(help="Images in a shard (1000).")] = None,
    size: options.Size = None,
    filter: options.Filter = "lanczos",
    buckets: options.Buckets = False,
    flip: Annotated[bool, typer.Option("--flip", help="Also store each view mirrored.")] = False,
    crops: Annotated[int, typer.Option(help="Store this many crops of each picture.")] = 1,
    image_field: options.ImageField = None,
    caption_field: Annotated[
        str | None, typer.Option("--caption-field", "--caption-column", help="Where captions are.")
    ] = None,
    label_field: Annotated[
        str | None, typer.Option("--label-field", "--label-column", help="Where labels are.")
    ] = None,
    store_json: Annotated[
        bool, typer.Option("--store-json", help="Store the .json beside a loose picture.")
    ] = False,
    background: options.Background = "white",
    frame: options.Frame = 1,
    metrics: Annotated[
        bool | None,
        typer.Option("--metrics/--no-metrics", help="PSNR of all images or none (default: a few)."),
    ] = None,
    max_pixels: options.MaxPixels = MAX_PIXELS,
    device: options.Device = "auto",
    workers: options.Workers = None,
    force: options.Force = False,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Turn images into tokens."""
    from vqtok.images.options import ReadOptions
    from vqtok.jobs.targets import encode_target
    from vqtok.sources.inputs import input_paths

    # Wrong usage is refused here, without the wait for torch.
    reading = ReadOptions(
        options.parse_size(size), filter, background, frame, max_pixels, buckets, flip, crops
    )
    encode_target(input_paths(inputs), output, format, reading, shard_size, bare=bare, pack=pack)

    from vqtok.jobs.encode import encode_files

    with image_progress("encoding", quiet=quiet) as on_progress:
        result = encode_files(
            inputs,
            output,
            model=model,
            format=format,
            bare=bare,
            pack=pack,
            shard_size=shard_size,
            **asdict(reading),
            image_field=image_field,
            caption_field=caption_field,
            label_field=label_field,
            store_json=store_json,
            metrics=metrics,
            force=force,
            device=device,
            workers=workers,
            distributed=is_launched(),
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
            + ", replacing the old file"
            * result.replaced
        )
    else:
        place = result.output or "beside the images"
        say(f"{place}: {job_summary(result.encoded, f'encoded with {result.model}', result)}")
        if result.output and result.images:
            _show_stored(result)
        if result.multi_frame:
            say(f"  frame {frame} of {counted(result.multi_frame, 'multi-frame file')}")
    if result.tokens:
        sample = f" (of {result.measured:,})" if result.measured < result.images else ""
        dial = f" at realism {result.realism:g}" if result.realism else ""
        quality = "" if result.psnr is None else f", PSNR {result.psnr:.2f} dB{dial}{sample}"
        say(
            f"  {counted(result.tokens, 'token')}, {result.bits_per_pixel:.3f} bits/pixel, "
            f"{counted(result.codes_used, 'code')} used{quality}"
        )
    show_inputs(result.passed_over, result.picture_fields)


def _show_stored(result: "EncodeResult") -> None:
    parts = [f"{result.captioned:,} with a caption"]
    if result.labelled:
        classes = f" in {len(result.classes):,} classes" if result.classes else ""
        parts.append(f"{result.labelled:,} with a label{classes}")
    if result.without_row:
        parts.append(f"{result.without_row:,} without a row in their table")
    if result.views > 1:
        parts.append(f"{result.views} views each")
    stored = f"; stored with them: {listed(result.stored, 16)}" if result.stored else ""
    say(f"  {', '.join(parts)}{stored}")
    if result.classes:
        say(f"  classes: {', '.join(result.classes[:6])}{', …' * (len(result.classes) > 6)}")
    if result.splits:
        say(f"  splits: {listed(result.splits)}")
    changes = {
        "with a new caption, label or field": result.updated,
        "renamed to match the inputs": result.renamed,
        "kept, whose image is gone from the inputs": result.orphaned,
        "dropped, whose image is gone from the inputs": result.dropped,
    }
    for what, count in changes.items():
        if count:
            say(f"  {counted(count, 'stored sample')} {what}")
