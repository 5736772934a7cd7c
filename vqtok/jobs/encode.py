"""Images to token files: one file, a mirrored folder, or a pack."""

import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from vqtok.distributed import joined
from vqtok.errors import VqtokError
from vqtok.images.options import Filter, ReadOptions, Size
from vqtok.jobs.dry_run import preview
from vqtok.jobs.encode_output import kept_meaning, open_output, selection_for, tokenizer_for
from vqtok.jobs.encode_result import AnnotationCounts, EncodeResult
from vqtok.jobs.encoding import BatchEncoder, QualitySample
from vqtok.jobs.pipeline import Pipeline, Progress
from vqtok.jobs.targets import encode_target
from vqtok.limits import MAX_PIXELS
from vqtok.models.catalog import ModelSpec
from vqtok.sources.annotation import Annotation
from vqtok.sources.inputs import Inputs, PathLike, input_paths
from vqtok.sources.labels import number_classes
from vqtok.sources.scan import Scan
from vqtok.sources.selection import Names, Selection, listed
from vqtok.stats.summary import bits_per_pixel
from vqtok.stats.usage import CodebookUsage
from vqtok.storage.atomic import UnusableName
from vqtok.storage.lock import owning
from vqtok.tokenizer import Tokenizer
from vqtok.tokens.info import Encoded, TokenInfo
from vqtok.tokens.loose import LooseOutput
from vqtok.tokens.output import Output, Refusal


@dataclass
class _Tally:
    """What one rank has done."""

    usage: CodebookUsage
    counts: Counter[str] = field(default_factory=Counter)
    annotations: AnnotationCounts = field(default_factory=AnnotationCounts)
    psnr_sum: float = 0.0
    last: TokenInfo | None = None

    def add(self, encoded: Encoded, *, is_new: bool) -> None:
        counts, info = self.counts, encoded.info
        counts["encoded" if is_new else "unchanged"] += 1
        counts["pixels"] += len(encoded.grids) * info.width * info.height
        counts["multi_frame"] += info.source.frames > 1
        self.annotations.add(Annotation(info.texts, info.label, info.split))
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
    on_progress: Progress = lambda done, total: None,
) -> EncodeResult:
    """What `vqtok encode` does. `metrics` measures all images, none, or (None) a cheap sample.

    With no `model`, an output that exists goes on with its own, and a new one gets `f8`.
    """
    options = ReadOptions(size, filter, background, frame, max_pixels, buckets, flip, crops)
    paths = input_paths(inputs)
    target = encode_target(
        paths, output, format, options, shard_size, bare=bare, pack=pack, dry_run=dry_run
    )
    given = Selection(
        listed(layout),
        listed(tables),
        image_field,
        caption_field,
        label_field,
        split_field,
        listed(fields, ","),
        store_json,
        min_size,
    )
    scan = Scan(paths, selection_for(given, target, dry_run=dry_run), target.folder, limit=limit)
    result = EncodeResult(
        output=target.folder,
        dry_run=dry_run,
        layout=list(scan.layout.patterns),
        layout_inferred=scan.is_inferred,
        size=options.size,
        filter=options.filter if options.size else None,
        views=options.views,
    )
    if dry_run:
        preview(scan, result)
        return result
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
        result.failed, result.failed_inputs, account = pipeline.outcome()
        result.set_account(account)
        if not any(tally.last for tally in tallies):
            if not result.failed:
                raise scan.nothing_found(result.passed_over)
            if not target.folder and len(paths) == 1:
                raise VqtokError(result.failed[0])
        annotations = AnnotationCounts()
        for tally in tallies:
            annotations.merge(tally.annotations)
        result.set_annotations(
            annotations, number_classes(account.declared_classes, annotations.labels)
        )
        store.finish(team, result.classes)
        counts = sum([*(tally.counts for tally in tallies), *team.gather(store.changes)], Counter())
    usage = CodebookUsage(tokenizer.codebook_size)
    usage.counts += sum(tally.usage.counts for tally in tallies)
    lone = store.files[0] if isinstance(store, LooseOutput) and len(paths) == 1 else None
    return replace(
        result,
        output=target.folder or lone,
        model=tokenizer.name,
        encoded=counts["encoded"],
        unchanged=counts["unchanged"],
        replaced=counts["replaced"],
        updated=counts["updated"],
        renamed=counts["renamed"],
        orphaned=counts["orphaned"],
        dropped=counts["dropped"],
        multi_frame=counts["multi_frame"],
        seconds=time.monotonic() - began,
        tokens=usage.tokens,
        codebook_size=tokenizer.codebook_size,
        codes_used=usage.codes_used,
        bits_per_pixel=bits_per_pixel(usage.tokens, tokenizer.codebook_size, counts["pixels"]),
        psnr=sum(t.psnr_sum for t in tallies) / counts["measured"] if counts["measured"] else None,
        realism=tokenizer.realism,
        measured=counts["measured"],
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
            tally.annotations.labels[kept.label if kept else sample.label, sample.split] += 0
            continue
        annotation = reading.annotation
        if pipeline.scan.selection.inherited is not None and (old := store.earlier(sample.name)):
            annotation = kept_meaning(annotation, old, pipeline.scan.selection)
        fields = annotation._asdict()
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
