"""`stats` on images: each model's round trip, or another tokenizer's pictures, against them."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vqtok.distributed import ProcessGroup
from vqtok.errors import VqtokError
from vqtok.images.write import Stamp, read_stamp
from vqtok.jobs.pipeline import Pipeline, ReadSample
from vqtok.jobs.saving import Saver
from vqtok.jobs.tally import Tally
from vqtok.models.catalog import Model, name_of
from vqtok.models.file import ModelInfo, Precision
from vqtok.models.probe import choose_device
from vqtok.runtime.batching import BatchLimits, concatenated
from vqtok.runtime.progress import Progress
from vqtok.runtime.workers import Workers
from vqtok.sources.read_ahead import is_our_file
from vqtok.sources.reader import Visit
from vqtok.sources.sample import Account, Sample
from vqtok.sources.scan import Scan
from vqtok.stats import quality
from vqtok.stats.counterparts import Counterparts, flat_name
from vqtok.stats.lpips import load_lpips
from vqtok.stats.measurement import Measurement, column_names
from vqtok.stats.summary import Statistics
from vqtok.stats.usage import CodebookUsage
from vqtok.storage.atomic import fitted, remove, remove_partial_files
from vqtok.storage.inputs import input_names
from vqtok.storage.locations import Location, PathLike, identity, on_disk
from vqtok.storage.lock import owning
from vqtok.storage.names import is_hidden
from vqtok.tokenizer import load
from vqtok.tokens.info import ModelName, Preprocessing

_ORIGINALS = "originals"


class Scoring(NamedTuple):
    models: list[Model]
    precision: Precision
    realisms: Sequence[float]
    lpips: bool
    against: Sequence[Path]
    save: PathLike | None
    force: bool
    device: str
    workers: int | None
    limit: int | None
    on_progress: Progress

    @property
    def folder(self) -> Path | None:
        return on_disk(self.save) if self.save else None


class _Score(NamedTuple):
    grids: np.ndarray | None
    errors: tuple[float | None, ...]
    decoded: np.ndarray | None  # only if it is to be saved


def score_images(result: Measurement, scan: Scan, scoring: Scoring, group: ProcessGroup) -> None:
    """Fill in `result`."""
    device, total = choose_device(scoring.device), scan.total(group.size, scoring.limit)
    tally = Tally()
    tokenizers = [load(model, device, precision=scoring.precision) for model in scoring.models]
    dials = [_realisms_for(tokenizer.info, scoring.realisms) for tokenizer in tokenizers]
    measured = [
        Statistics(
            name_of(t.info),
            t.stride,
            CodebookUsage(t.codebook_size),
            realism,
            precision=t.precision,
            decoded_in=t.decoding_precision(realism),
        )
        for t, realisms in zip(tokenizers, dials, strict=True)
        for realism in realisms
    ]
    for folder, name in zip(scoring.against, input_names(scoring.against), strict=True):
        result.counterparts[name] = others = Counterparts(folder, result.options)
        others.check(
            filterfalse(is_our_file, islice(scan.samples(Visit(Account())), scoring.limit))
        )
        measured.append(Statistics(ModelName(name=name, fingerprint="")))
    lpips = load_lpips("`lpips`").to(device) if scoring.lpips else None

    def scores_of(reads: list[ReadSample]) -> Sequence[tuple[_Score, ...]]:
        originals = concatenated([r.picture.views for _, r in reads if r.picture])

        def score(grids: Sequence[np.ndarray | None], decoded: np.ndarray) -> list[_Score]:
            errors = quality.compare(originals, decoded, device)
            distances = lpips.compare(originals, decoded) if lpips else [None] * len(reads)
            return [
                _Score(grids[n], (*errors[n], distances[n]), decoded[n] if scoring.save else None)
                for n in range(len(reads))
            ]

        scores = []
        for tokenizer, realisms in zip(tokenizers, dials, strict=True):
            grids, (_, height, width, _) = tokenizer.encode_pixels(originals), originals.shape
            for realism in realisms:
                decoded = tokenizer.decode_grids(grids, width, height, realism)
                scores.append(score(list(grids[:, None]), decoded))
                del decoded
        for others in result.counterparts.values():
            theirs = [
                others.pixels(request.sample, originals.shape[1:])[None] for request, _ in reads
            ]
            scores.append(score([None] * len(reads), concatenated(theirs)))
        return list(zip(*scores, strict=True))

    def samples(pool: Workers) -> Iterable[Sample]:
        visit = Visit(tally.account, reads_pictures=True, pool=pool, on_open=total.add)
        return islice(scan.samples(visit, group.rank, group.size), scoring.limit)

    def score_mine() -> tuple[list[tuple[int, int]], list[Statistics], int, Tally]:
        numbers, multi_frame = [], 0
        limits = BatchLimits.least(
            [BatchLimits.on(device), *(tokenizer.limits() for tokenizer in tokenizers)]
        )
        if lpips:  # VGG's features would take a gigabyte in each thread
            limits = limits._replace(threads=1)
        with Saver(scoring.workers) as saver:
            pipeline = Pipeline(result.options, scan.selection, scoring.workers, total.is_large)
            results = pipeline.run(samples, lambda reads: partial(scores_of, reads), limits)
            for done, (sample, read, scores) in enumerate(results, 1):
                scoring.on_progress(done, total.expected(done))
                tally.add_unless_read(sample, read)
                if not (read.picture and scores):
                    continue
                numbers.append(sample.position)
                multi_frame += read.picture.frames > 1
                height, width, _ = read.picture.pixels.shape
                for statistics, (grids, errors, _) in zip(measured, scores, strict=True):
                    statistics.add(sample.name, (width, height), grids, errors)
                pictures = [read.picture.pixels, *(score.decoded for score in scores)]
                for folder, pixels in zip(result.saved, pictures, strict=False):
                    path = Path(fitted(os.path.join(folder, flat_name(sample)), ".png"))
                    saver.save(path, np.asarray(pixels), Stamp(), replace=False)
        tally.failed |= dict.fromkeys(saver.failed, False)
        return numbers, measured, multi_frame, tally

    with ExitStack() as stack:
        if scoring.folder:
            stack.enter_context(owning(scoring.folder, group))
            names = [_ORIGINALS, *map(_as_folder_name, column_names(measured))]
            result.saved = [scoring.folder / name for name in names]
            result.replaced = group.run_on_main(
                lambda: _clear(result.saved, result.inputs, scoring.force)
            )
        numbers, parts, multi_frames, tallies = zip(*group.run_on_each(score_mine), strict=True)
    whole = Tally.of(tallies)
    result.failed, result.failed_inputs = list(whole.failed), sum(whole.failed.values())
    result.passed_over = dict(whole.account.passed_over.most_common())
    result.picture_fields = dict(+whole.account.picture_fields)
    result.multi_frame = sum(multi_frames)
    positions = [position for share in numbers for position in share]
    order = sorted(range(len(positions)), key=positions.__getitem__)
    result.measured = [_pooled(shares, order) for shares in zip(*parts, strict=True)]
    sources = (m for m, realisms in zip(scoring.models, dials, strict=True) for _ in realisms)
    for statistics, model in zip(result.measured, sources, strict=False):
        statistics.source = model  # not before, since ranks would send it to each other
    for statistics in result.measured:
        statistics.preprocessing = {Preprocessing.of(result.options, statistics.precision)}
    if not len(order) and not result.failed:
        raise scan.nothing_found(result.passed_over)
    if extra := sum(max(0, others.count - len(order)) for others in result.counterparts.values()):
        result.passed_over["reconstruction without an original"] = extra


def _realisms_for(info: ModelInfo, asked: Sequence[float]) -> list[float]:
    """A model without the dial takes part in a comparison of realisms at 0 alone."""
    if not info.config.has_dial and 0 in asked:
        return [0.0]
    return [*dict.fromkeys(map(info.realism_for, asked))] or [info.realism]


def _pooled(shares: Sequence[Statistics], order: Iterable[int]) -> Statistics:
    """The ranks' shares of one model's images, back in the job's order."""
    whole, rows = shares[0], [row for share in shares for row in share.rows]
    whole.rows, whole.pixels = [rows[index] for index in order], sum(s.pixels for s in shares)
    if whole.usage:
        whole.usage.counts = np.sum([share.usage.counts for share in shares if share.usage], 0)
    return whole


def _as_folder_name(name: str) -> str:
    """A model's name is its author's text."""
    safe = re.sub(r"[^\w.+=-]+", "_", name).strip("._")
    safe = safe if len(safe) <= 100 else f"{safe[:60]}_{safe[-39:]}"  # the end tells models apart
    return f"model-{safe}" if safe in ("", _ORIGINALS) else safe


def _clear(folders: list[Path], inputs: list[Location], force: bool) -> int:
    """An FID tool reads whole folders, so nothing from an earlier job may stay in them."""
    old: list[Path] = []
    for folder in filter(Path.is_dir, folders):
        if any(Path(identity(path)).is_relative_to(folder.resolve()) for path in inputs):
            raise VqtokError(
                f"{folder}: is also an input, which is never overwritten. Change `save`."
            )
        files = [path for path in folder.iterdir() if not is_hidden(path.name)]
        if foreign := next((path for path in files if not read_stamp(path)), None):
            raise VqtokError(f"{foreign}: was not written by vqtok. Give `save` another folder.")
        if files and not force:
            raise VqtokError(
                f"{folder}: already exists. Pass `force=True` to replace it, or change `save`."
            )
        old += files
        remove_partial_files(folder)
    for path in old:
        remove(path)
    return len(old)
