"""vqtok encode"""

from dataclasses import asdict
from typing import Annotated, Literal

import typer

from vqtok.cli import options
from vqtok.cli.encode_view import show
from vqtok.cli.output import conclude, tolerance
from vqtok.cli.progress import ProgressDisplay
from vqtok.distributed import is_launched
from vqtok.limits import MAX_PIXELS

EXAMPLES = options.examples(
    "encode img.png",
    "encode data/ --layout '{split}/{label}/*' --table captions.csv --dry-run",
    "encode data/ -o pack/ --pack --size 256 --flip --crops 5",
    "encode 's3://b/{0000..1999}.tar' -o s3://b/pack --pack --part 7/64",
)


def encode(
    inputs: Annotated[
        list[str], typer.Argument(help="Images, folders, tars, zips, parquet files or arrays.")
    ],
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", help="A .npy or .safetensors file, a folder, or a pack's URL."
        ),
    ] = None,
    model: options.Model = None,
    format: Annotated[
        Literal["npy", "safetensors"] | None,
        typer.Option(help="Default: npy."),
    ] = None,
    bare: Annotated[bool, typer.Option("--bare", help="Write the grid alone.")] = False,
    pack: Annotated[bool, typer.Option("--pack", help="Write shards, not a file each.")] = False,
    shard_size: Annotated[
        int | None, typer.Option(help="Images in a shard, and in a unit of work for --part (1000).")
    ] = None,
    part: Annotated[
        str | None, typer.Option(metavar="I/N", help="Do one share of a pack, counted from 0.")
    ] = None,
    append: Annotated[
        bool, typer.Option("--append", help="Keep stored samples whose inputs are not given.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Drop those samples, and replaced shards.")
    ] = False,
    size: options.Size = None,
    filter: options.Filter = None,
    buckets: options.Buckets = False,
    flip: Annotated[bool, typer.Option("--flip", help="Also store each view mirrored.")] = False,
    crops: Annotated[int, typer.Option(help="Store this many crops of each picture.")] = 1,
    layout: options.Layout = None,
    tables: options.Tables = None,
    image_field: options.ImageField = None,
    caption_field: Annotated[
        str | None, typer.Option("--caption-field", "--caption-column", help="Where captions are.")
    ] = None,
    label_field: Annotated[
        str | None, typer.Option("--label-field", "--label-column", help="Where labels are.")
    ] = None,
    split_field: options.SplitField = None,
    fields: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Also store these fields, or all.")
    ] = None,
    store_json: Annotated[
        bool | None, typer.Option("--store-json/--no-store-json", help="Store each sample's JSON.")
    ] = None,
    min_size: options.MinSize = None,
    limit: options.Limit = None,
    max_failures: options.MaxFailures = 0,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what the inputs mean, and write nothing.")
    ] = False,
    background: options.Background = "white",
    frame: options.Frame = 1,
    metrics: Annotated[
        bool | None,
        typer.Option("--metrics/--no-metrics", help="PSNR of all images or none (default: a few)."),
    ] = None,
    max_pixels: options.MaxPixels = MAX_PIXELS,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    workers: options.Workers = None,
    force: options.Force = False,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Turn images into tokens."""
    from vqtok.jobs.encode.job import encode_files

    with ProgressDisplay("encoding", quiet=quiet) as on_progress:
        result = encode_files(
            inputs,
            output,
            model=model,
            format=format,
            bare=bare,
            pack=pack,
            shard_size=shard_size,
            part=options.parse_part(part),
            append=append,
            prune=prune,
            size=options.parse_size(size),
            filter=filter,
            buckets=buckets,
            flip=flip,
            crops=crops,
            background=background,
            frame=frame,
            max_pixels=max_pixels,
            layout=layout,
            tables=tables,
            image_field=image_field,
            caption_field=caption_field,
            label_field=label_field,
            split_field=split_field,
            fields=fields,
            store_json=store_json,
            min_size=min_size,
            limit=limit,
            dry_run=dry_run,
            metrics=metrics,
            force=force,
            precision=precision,
            device=device,
            workers=workers,
            distributed=is_launched(),
            on_progress=on_progress,
        )
    conclude(
        asdict(result),
        lambda: show(result, frame),
        as_json=as_json,
        quiet=quiet,
        failed=result.failed,
        tolerated=tolerance(max_failures, result.failed_inputs),
    )
