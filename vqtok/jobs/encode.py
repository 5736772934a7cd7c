"""Images to token files: one file, a mirrored folder, or a pack."""

import hashlib
import itertools
import os
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from vqtok.distributed import process_group
from vqtok.errors import UsageError, VqtokError
from vqtok.files.atomic import check_output
from vqtok.images.read import ReadOptions
from vqtok.jobs.folder_output import FolderOutput
from vqtok.jobs.pack_output import PackOutput
from vqtok.jobs.pipeline import Encoding, Tally
from vqtok.jobs.targets import EncodeTarget, encode_target
from vqtok.limits import MAX_PIXELS
from vqtok.models.catalog import DEFAULT_MODEL, ModelSpec, name_of
from vqtok.nn.ranks import gather_objects, rank, wait_for_ranks, world_size
from vqtok.sources.sample import BrokenSource, FileSource, stem_of
from vqtok.sources.scan import (
    Inputs,
    PathLike,
    count_images,
    find_images,
    input_paths,
    is_container,
)
from vqtok.stats.summary import bits_per_pixel
from vqtok.stats.usage import CodebookUsage
from vqtok.tokenizer import Tokenizer, load
from vqtok.tokens.collection import Collection
from vqtok.tokens.file import TOKEN_SUFFIXES, Preprocessing, TokenInfo

_METRICS_SAMPLE = 256


@dataclass(frozen=True)
class EncodeResult:
    """Token figures cover the unchanged images too. `psnr` is the mean of `measured` images."""

    output: Path | None  # None when several files were written beside their images
    model: str
    images: int
    encoded: int
    unchanged: int
    multi_frame: int
    seconds: float
    tokens: int
    codebook_size: int
    codes_used: int
    bits_per_pixel: float | None
    psnr: float | None
    measured: int
    failed: list[str]
    picture: dict[str, Any] | None = None  # for a single file: size, grid and frame


def encode_files(
    inputs: Inputs,
    output: PathLike | None = None,
    *,
    model: ModelSpec | Tokenizer = DEFAULT_MODEL,
    format: str | None = None,
    bare: bool = False,
    pack: bool = False,
    shard_size: int = 1000,
    size: int | None = None,
    background: str = "white",
    frame: int = 1,
    max_pixels: int = MAX_PIXELS,
    metrics: bool | None = None,
    force: bool = False,
    device: str = "auto",
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> EncodeResult:
    """What `vqtok encode` does. `metrics` measures all images, none, or (None) a fixed sample."""
    options = ReadOptions(size, background, frame, max_pixels)
    paths = input_paths(inputs)
    target = encode_target(paths, output, format, bare=bare, pack=pack)
    if shard_size < 1:
        raise UsageError("--shard-size must be at least 1.")
    total = count_images(paths, target.folder)
    tokenizer = model if isinstance(model, Tokenizer) else load(model, device)

    sample = {index * total // _METRICS_SAMPLE for index in range(_METRICS_SAMPLE)}
    done = itertools.count(1)
    encoding = Encoding(
        tokenizer,
        options,
        measured=lambda number: number in sample if metrics is None else metrics,
        # Ranks have equal shares, so one rank's progress stands for all.
        advance=lambda: on_progress(min(total, next(done) * world_size()), total),
    )
    began = time.monotonic()
    picture = None
    with process_group(torch.device("cpu")):
        if target.folder:
            _encode_into_folder(encoding, paths, target.folder, target, shard_size, force=force)
            written: Path | None = target.folder
        else:
            written, picture = _encode_to_files(encoding, paths, target, force=force)
        tallies = gather_objects(encoding.tally)
    return _result(written, tokenizer, tallies, time.monotonic() - began, picture)


def _encode_to_files(
    encoding: Encoding, paths: Sequence[Path], target: EncodeTarget, *, force: bool
) -> tuple[Path | None, dict[str, Any] | None]:
    # Only data sets carry captions: a lone photo's .json may be private, and it stays beside it.
    sources = [
        replace(source, text_paths=()) if isinstance(source, FileSource) else source
        for source in find_images(paths)
    ]
    files = [
        target.file or Path((s.path if s.shares_stem else stem_of(s.path)) + target.suffix)
        for s in sources
    ]
    inputs = [*paths, encoding.tokenizer.path]
    protected = [path for path in inputs if path and path.suffix.lower() in TOKEN_SUFFIXES]
    for source, file in zip(sources, files, strict=True):
        if isinstance(source, BrokenSource) and len(files) == 1:
            raise VqtokError(source.problem)
        check_output(file, force=force, inputs=protected)
    wait_for_ranks()
    picture = None
    for item in encoding.run(list(enumerate(sources))[rank() :: world_size()], lambda *_: None):
        assert item.tokens and item.tokens.info
        item.tokens.save(files[item.number], bare=target.bare, force=force)
        picture = _describe(item.tokens.info)
    if len(files) > 1:
        return None, None
    if encoding.tally.failed:
        raise VqtokError(encoding.tally.failed[0])
    return files[0], picture


def _encode_into_folder(
    encoding: Encoding,
    paths: Sequence[Path],
    folder: Path,
    target: EncodeTarget,
    shard_size: int,
    *,
    force: bool,
) -> None:
    tokenizer = encoding.tokenizer
    places = b"\0".join(sorted(os.fsencode(path.resolve()) for path in _roots(paths)))
    wanted = Collection(
        layout=target.layout,
        model=name_of(tokenizer.info),
        stride=tokenizer.stride,
        codebook_size=tokenizer.codebook_size,
        preprocessing=Preprocessing.of(encoding.options),
        inputs="" if target.layout == "pack" else hashlib.sha256(places).hexdigest(),
    )
    output: FolderOutput | PackOutput
    if target.layout == "pack":
        sources = find_images(paths, folder)
        output = PackOutput(folder, wanted, tokenizer, sources, shard_size, force=force)
    else:
        output = FolderOutput(folder, wanted, encoding.options.max_pixels, force=force)
    is_new = not folder.exists()
    wait_for_ranks()  # every rank has judged the folder as it was
    if rank() == 0:
        output.begin()
    wait_for_ranks()
    parts = gather_objects(output.fill(encoding, enumerate(find_images(paths, folder))))
    succeeded = any(gather_objects(encoding.tally.encoded))
    if rank() == 0:
        output.finish(parts)
        if is_new and not succeeded:
            shutil.rmtree(folder)


def _roots(paths: Sequence[Path]) -> set[Path]:
    """Files count as their folder, so that photos/*.jpg stays the same input as it grows."""
    return {path if is_container(path) else path.parent for path in paths}


def _describe(info: TokenInfo) -> dict[str, Any]:
    return {
        "width": info.width,
        "height": info.height,
        "grid": info.grid_shape,
        "frame": info.preprocessing.frame,
        "frames": info.source.frames,
    }


def _result(
    output: Path | None,
    tokenizer: Tokenizer,
    tallies: list[Tally],
    seconds: float,
    picture: dict[str, Any] | None,
) -> EncodeResult:
    def total(name: str) -> Any:
        return sum(getattr(tally, name) for tally in tallies)

    usage = CodebookUsage(tokenizer.codebook_size)
    usage.counts += sum(tally.usage.counts for tally in tallies)
    failed = sorted(pair for tally in tallies for pair in tally.failed.items())
    return EncodeResult(
        output=output,
        model=tokenizer.name,
        images=total("encoded") + total("unchanged"),
        encoded=total("encoded"),
        unchanged=total("unchanged"),
        multi_frame=total("multi_frame"),
        seconds=seconds,
        tokens=usage.tokens,
        codebook_size=tokenizer.codebook_size,
        codes_used=usage.codes_used,
        bits_per_pixel=bits_per_pixel(usage.tokens, tokenizer.codebook_size, total("pixels")),
        psnr=total("psnr_sum") / total("measured") if total("measured") else None,
        measured=total("measured"),
        failed=[message for _, message in failed],
        picture=picture,
    )
