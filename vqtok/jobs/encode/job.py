"""Images to tokens: one file, a mirrored folder, or a pack."""

import time
from contextlib import nullcontext
from pathlib import Path

from vqtok.distributed import process_group
from vqtok.errors import UsageError
from vqtok.images.options import Filter, ReadOptions, Size
from vqtok.jobs.encode.dry_run import preview
from vqtok.jobs.encode.files import fill_folder, write_beside
from vqtok.jobs.encode.pack import make_pack
from vqtok.jobs.encode.result import EncodeResult
from vqtok.jobs.encode.settings import Request, Settings
from vqtok.jobs.targets import encode_target
from vqtok.limits import MAX_PIXELS
from vqtok.models.catalog import ModelSpec
from vqtok.models.file import Precision
from vqtok.runtime.progress import Progress, no_progress
from vqtok.sources.selection import Names, Selection, listed, table_places
from vqtok.storage.inputs import Inputs, input_paths
from vqtok.storage.locations import PathLike
from vqtok.storage.lock import owning


def encode_files(
    inputs: Inputs,
    output: PathLike | None = None,
    *,
    model: ModelSpec | None = None,
    precision: Precision = "auto",
    format: str | None = None,
    bare: bool = False,
    pack: bool = False,
    shard_size: int | None = None,
    part: tuple[int, int] | None = None,
    append: bool = False,
    prune: bool = False,
    size: Size | None = None,
    filter: Filter | None = None,
    buckets: bool = False,
    flip: bool = False,
    crops: int = 1,
    background: str = "white",
    frame: int = 1,
    max_pixels: int = MAX_PIXELS,
    layout: Names | None = None,
    tables: Inputs | None = None,
    image_field: str | None = None,
    caption_field: str | None = None,
    label_field: str | None = None,
    split_field: str | None = None,
    fields: Names | None = None,
    store_json: bool | None = None,
    min_size: int | None = None,
    limit: int | None = None,
    dry_run: bool = False,
    metrics: bool | None = None,
    force: bool = False,
    device: str = "auto",
    workers: int | None = None,
    distributed: bool = False,
    on_progress: Progress = no_progress,
) -> EncodeResult:
    """What `vqtok encode` does. `metrics` measures all images, none, or (None) a cheap sample.

    With no `model`, an output that exists goes on with its own, and a new one gets `f8`.
    """
    options = ReadOptions(
        size, filter or "lanczos", background, frame, max_pixels, buckets, flip, crops
    )
    request = Request(force, append, prune, part and (part[0], part[1]), shard_size, limit)
    given = Selection(
        listed(layout),
        table_places(tables),
        image_field,
        caption_field,
        label_field,
        split_field,
        listed(fields, ","),
        store_json,
        min_size,
    )
    paths = input_paths(inputs)
    target = encode_target(
        paths, output, format, options, shard_size, bare=bare, pack=pack, dry_run=dry_run
    )
    if part and not pack:
        raise UsageError("`part` is for packs. Add `pack=True`.")
    if (append or prune) and not target.folder:
        raise UsageError("`append` and `prune` are for a folder or a pack. Name one with `output`.")
    if limit and distributed:
        raise UsageError("`limit` is for a trial in one process. Leave it out under torchrun.")
    settings = Settings(
        paths,
        model,
        precision,
        options,
        filter,
        given,
        request,
        metrics,
        device,
        workers,
        on_progress,
    )
    result, began = (
        EncodeResult(target.folder, dry_run=dry_run, part=request.part),
        time.monotonic(),
    )
    result.size, result.views = options.size, options.views
    if dry_run:
        preview(target, settings, result)
        return result
    locked = None if part else target.folder  # parts need no lock
    with process_group(distributed) as group, owning(locked, group) if locked else nullcontext():
        if target.folder and pack:
            make_pack(target.folder, settings, group, result)
        elif isinstance(target.folder, Path):
            fill_folder(target.folder, target, settings, group, result)
        else:
            write_beside(target, settings, group, result)
    result.seconds = time.monotonic() - began
    return result
