"""Images to token files: one file, a mirrored folder, or a pack."""

import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vqtok.distributed import joined
from vqtok.errors import VqtokError
from vqtok.files.atomic import UnusableName
from vqtok.files.lock import owning
from vqtok.images.options import Filter, ReadOptions, Size
from vqtok.jobs.encode_output import open_output, tokenizer_for
from vqtok.jobs.encoding import BatchEncoder, QualitySample
from vqtok.jobs.pipeline import Pipeline, Progress
from vqtok.jobs.targets import encode_target
from vqtok.limits import MAX_PIXELS
from vqtok.models.catalog import ModelSpec
from vqtok.sources.fields import caption_in
from vqtok.sources.inputs import Inputs, PathLike, input_paths
from vqtok.sources.labels import Label, number_classes
from vqtok.sources.sample import Selection
from vqtok.sources.scan import Scan
from vqtok.stats.summary import bits_per_pixel
from vqtok.stats.usage import CodebookUsage
from vqtok.tokenizer import Tokenizer
from vqtok.tokens.info import Encoded, TokenInfo
from vqtok.tokens.loose import LooseOutput
from vqtok.tokens.output import Output, Refusal

_COUNTS = ("encoded", "unchanged", "multi_frame", "captioned")
_CHANGES = ("replaced", "updated", "renamed", "orphaned", "dropped")


@dataclass(frozen=True)
class EncodeResult:
    """Token figures cover the unchanged images too. `psnr` is the mean of `measured` images."""

    output: Path | None  # None when several files were written beside their images
    model: str
    images: int
    encoded: int
    unchanged: int
    failed: list[str]
    passed_over: dict[str, int]
    # What became of samples that were stored before.
    replaced: int
    updated: int
    renamed: int
    orphaned: int
    dropped: int
    # What was stored with the images.
    captioned: int
    labelled: int
    classes: list[str]
    splits: dict[str, int]
    stored: dict[str, int]
    field_files: int
    without_row: int
    picture_fields: dict[str, int]
    multi_frame: int
    size: Size | None
    filter: Filter | None
    views: int
    seconds: float
    tokens: int
    codebook_size: int
    codes_used: int
    bits_per_pixel: float | None
    psnr: float | None
    realism: float
    measured: int
    picture: dict[str, Any] | None  # for a single file: size, grid and frame


@dataclass
class _Tally:
    """What one rank has done."""

    usage: CodebookUsage
    counts: Counter[str] = field(default_factory=Counter)
    stored: Counter[str] = field(default_factory=Counter)
    labels: Counter[tuple[Label, str | None]] = field(default_factory=Counter)
    psnr_sum: float = 0.0
    last: TokenInfo | None = None

    def add(self, encoded: Encoded, *, is_new: bool) -> None:
        counts, info = self.counts, encoded.info
        counts["encoded" if is_new else "unchanged"] += 1
        counts["pixels"] += len(encoded.grids) * info.width * info.height
        counts["multi_frame"] += info.source.frames > 1
        if info.texts:
            counts["captioned"] += bool(caption_in(info.texts))
            self.stored.update(info.texts.keys())
        self.labels[info.label, info.split] += 1
        self.usage.add(encoded.grids)
        self.last = info


def encode_files(
    inputs: Inputs,
    output: PathLike | None = None,
    *,
    model: ModelSpec | Tokenizer | None = None,
    format: str | None = None,
    bare: bool = False,
    pack: bool = False,
    shard_size: int | None = None,
    size: Size | None = None,
    filter: Filter = "lanczos",
    buckets: bool = False,
    flip: bool = False,
    crops: int = 1,
    background: str = "white",
    frame: int = 1,
    max_pixels: int = MAX_PIXELS,
    image_field: str | None = None,
    caption_field: str | None = None,
    label_field: str | None = None,
    store_json: bool = False,
    metrics: bool | None = None,
    force: bool = False,
    device: str = "auto",
    workers: int | None = None,
    distributed: bool = False,
    on_progress: Progress = lambda done, total: None,
) -> EncodeResult:
    """What `vqtok encode` does. `metrics` measures all images, none, or (None) a cheap sample.

    With no `model`, an output that exists goes on with its own, and a new one gets `f8`.
    """
    options = ReadOptions(size, filter, background, frame, max_pixels, buckets, flip, crops)
    paths = input_paths(inputs)
    target = encode_target(paths, output, format, options, shard_size, bare=bare, pack=pack)
    # Only data sets carry captions. A lone photo's stay beside it.
    fields = target.folder is not None
    selection = Selection(image_field, caption_field, label_field, store_json, fields)
    scan = Scan(paths, selection, target.folder)
    with ExitStack() as stack:
        team = stack.enter_context(joined(distributed))
        if target.folder:
            stack.enter_context(owning(target.folder, team))
        tokenizer = tokenizer_for(model, target.folder, device, force=force)
        began = time.monotonic()
        pipeline = Pipeline(scan, options, workers, on_progress, team)
        store = open_output(scan, target, tokenizer, options, force=force)
        stack.push(lambda kind, *_: store.take_back() if kind is Refusal else None)
        team.gather(None)  # every rank has judged the output as it was
        quality = QualitySample(tokenizer, metrics, is_lone=not target.folder and len(paths) == 1)
        tallies = team.each(lambda: _fill(store, pipeline, tokenizer, quality))
        outcome = pipeline.outcome()
        if not any(tally.last for tally in tallies):
            if not outcome["failed"]:
                raise scan.nothing_found(outcome["passed_over"])
            if not target.folder and len(paths) == 1:
                raise VqtokError(outcome["failed"][0])
        labels = {pair for tally in tallies for pair in tally.labels}
        classes = number_classes(scan.account.declared_classes, labels)
        store.finish(team, classes)
        counts = sum([*(tally.counts for tally in tallies), *team.gather(store.changes)], Counter())
    usage, known = CodebookUsage(tokenizer.codebook_size), set(classes)
    usage.counts += sum(tally.usage.counts for tally in tallies)
    outcome.update({key: counts[key] for key in (*_COUNTS, *_CHANGES, "measured")})
    splits: Counter[str] = Counter()
    for (_, split), count in (pair for tally in tallies for pair in tally.labels.items()):
        splits.update({split: count} if split else {})
    lone = store.files[0] if isinstance(store, LooseOutput) and len(paths) == 1 else None
    return EncodeResult(
        output=target.folder or lone,
        model=tokenizer.name,
        images=counts["encoded"] + counts["unchanged"],
        **outcome,
        labelled=sum(
            count
            for tally in tallies
            for (label, _), count in tally.labels.items()
            if isinstance(label, int) or label in known
        ),
        classes=classes,
        splits=dict(sorted((+splits).items())),
        stored=dict(sum((tally.stored for tally in tallies), Counter())),
        field_files=scan.account.field_files,
        without_row=scan.account.without_row,
        size=options.size,
        filter=options.filter if options.size else None,
        views=options.views,
        seconds=time.monotonic() - began,
        tokens=usage.tokens,
        codebook_size=tokenizer.codebook_size,
        codes_used=usage.codes_used,
        bits_per_pixel=bits_per_pixel(usage.tokens, tokenizer.codebook_size, counts["pixels"]),
        psnr=sum(t.psnr_sum for t in tallies) / counts["measured"] if counts["measured"] else None,
        realism=tokenizer.realism,
        picture=_describe(tallies[0].last) if lone and tallies[0].last else None,
    )


def _fill(
    store: Output, pipeline: Pipeline, tokenizer: Tokenizer, quality: QualitySample
) -> _Tally:
    tally = _Tally(CodebookUsage(tokenizer.codebook_size))
    describe = tokenizer.describer(pipeline.options)
    results = pipeline.run(BatchEncoder(tokenizer, quality), tokenizer.limits(), store)
    for (number, sample, _), reading, made in results:
        if reading.problem:
            kept = store.keep(number, sample)
            # A class keeps its number even if none of its pictures can be read.
            tally.labels[kept.label if kept else sample.label, sample.split] += 0
            continue
        fields = {"texts": reading.texts, "label": reading.label, "split": sample.split}
        if reading.picture and made:
            encoded = Encoded(
                made.grids, describe(reading.picture, sample.name, reading.digest, **fields)
            )
            tally.counts["measured"] += made.psnr is not None
            tally.psnr_sum += made.psnr or 0.0
        else:
            encoded = store.stored(sample.name, reading.digest).with_fields(sample.name, fields)
        try:
            store.put(number, sample, encoded)
            tally.add(encoded, is_new=made is not None)
        except UnusableName as error:
            pipeline.failed[number] = str(error)
    store.flush()
    return tally


def _describe(info: TokenInfo) -> dict[str, Any]:
    return {
        "width": info.width,
        "height": info.height,
        "grid": info.grid_shape,
        "frame": info.preprocessing.frame,
        "frames": info.source.frames,
    }
