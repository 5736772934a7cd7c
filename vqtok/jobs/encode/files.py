"""Writing a token file for each picture: into a folder that mirrors the inputs, or beside it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from vqtok.distributed import ProcessGroup
from vqtok.errors import UsageError, VqtokError
from vqtok.jobs.encode.encoder import Encoder
from vqtok.jobs.encode.meaning import count_change, described
from vqtok.jobs.encode.model import ChosenModel
from vqtok.jobs.encode.naming import Sources, Stored, scan_inputs
from vqtok.jobs.encode.result import EncodeResult
from vqtok.jobs.encode.settings import Settings
from vqtok.jobs.tally import Tally
from vqtok.jobs.targets import EncodeTarget
from vqtok.runtime.workers import Workers
from vqtok.sources.read_ahead import ReadResult
from vqtok.sources.reader import Visit
from vqtok.sources.sample import Sample
from vqtok.sources.scan import Scan
from vqtok.sources.selection import Selection
from vqtok.storage.atomic import UnusableName, check_output, fitted
from vqtok.storage.names import stem_of
from vqtok.tokens.collection import Collection, InputRecord
from vqtok.tokens.file import TOKEN_SUFFIXES, write_tokens
from vqtok.tokens.folder import TokenFolder, described_files
from vqtok.tokens.info import Encoded, TokenInfo


def open_folder(
    folder: Path, target: EncodeTarget, settings: Settings, *, is_owner: bool
) -> tuple[ChosenModel, Collection, TokenFolder, Sources]:
    request, found = settings.request, Collection.read(folder)
    model = ChosenModel(settings, folder, found)
    wanted = model.record(target.layout)
    if found:
        wanted.check_same(found, folder)
    store = TokenFolder(folder, wanted, is_recorded=bool(found), tidy=is_owner, force=request.force)

    def fields() -> set[str]:
        return {field for _, info in described_files(folder) for field in info.texts}

    stored = Stored(folder, found, not len(store.index), store.stored_digest, fields)
    sources = scan_inputs(settings.paths, settings.selection, stored, request)
    places = dict(found.places) if found else {}
    if not places and sources.unknown_inputs and (len(store.index) or store.strays):
        places["others"] = InputRecord()  # so that no later job takes their files for its own
    record = wanted.model_copy(
        update={"places": places | sources.records, "selection": sources.latest}
    )
    return model, record, store, sources


def fill_folder(
    folder: Path,
    target: EncodeTarget,
    settings: Settings,
    group: ProcessGroup,
    result: EncodeResult,
) -> None:
    model, record, store, sources = open_folder(folder, target, settings, is_owner=group.is_main)
    encoder, tally, request = Encoder(settings, model), Tally(), settings.request
    store.before_first_write = partial(record.save, folder)

    def fill() -> tuple[Tally, np.ndarray]:
        for scan in sources.scans:
            for sample, read, made in _results(scan, encoder, settings, group, tally, store):
                old = store.claim(sample.name)
                if tokens := not read.problem and (made or old):
                    before = old and old.info
                    encoded = described(
                        tokens, sample.name, read.annotation, before, scan.selection
                    )
                    try:
                        is_own = not before or sources.is_own(sample)
                        replaced = store.put(
                            encoded,
                            before,
                            sample.place,
                            whole_name=sample.shares_stem,
                            is_own=is_own,
                        )
                    except UnusableName as error:
                        tally.add_failure(sample, str(error))
                        continue
                    count_change(before, encoded.info, tally)
                    tally.counts["replaced"] += replaced and not before
                    tally.add(encoded)
                    encoder.count(encoded, is_new=made is not None)
        return tally, store.finish_claims()

    group.barrier()  # every rank has judged the folder as it was
    tallies, claims = zip(*group.run_on_each(fill), strict=True)
    whole, orphans = _merged(tallies, sources.scans[0]), np.flatnonzero(~np.any(claims, 0))
    prunes = request.prune and not request.append and not any(whole.failed.values())

    def finish() -> None:
        store.remove(orphans if prunes else orphans[:0])
        # A folder that holds this job's samples alone is now these inputs'.
        is_all_ours = (prunes or not len(orphans)) and not whole.failed
        final = record.model_copy(update={"places": sources.records}) if is_all_ours else record
        if whole.images and final != Collection.read(folder):
            final.save(folder)

    group.run_on_main(finish)
    result.set_inputs(sources.scans, whole, whole.numbered_classes())
    result.set_tokens(model, whole, group.all_gather(encoder.figures))
    result.dropped = len(orphans) if prunes else 0
    result.orphaned = len(orphans) - result.dropped + store.strays


def write_beside(
    target: EncodeTarget, settings: Settings, group: ProcessGroup, result: EncodeResult
) -> None:
    """Or to the one file that -o names. Every file is checked before any is written."""
    given, paths = settings.selection, settings.paths
    if given != Selection(image_field=given.image_field, min_size=given.min_size):
        raise UsageError(
            "Captions, labels and fields are stored only in a folder or a pack. Name one, as in "
            "`output='tokens/'`, or leave those options out."
        )
    scan = Scan(paths, replace(given, reads="pictures"))
    model = ChosenModel(settings, None, None)
    samples = list(scan.samples())
    if len(samples) == 1 and samples[0].problem:
        raise VqtokError(samples[0].problem)
    inputs = [
        p
        for p in (*paths, model.path)
        if isinstance(p, Path) and p.suffix.lower() in TOKEN_SUFFIXES
    ]
    files = {
        s.name: target.file
        or Path(fitted(s.place if s.shares_stem else stem_of(s.place), target.suffix))
        for s in samples
    }
    exists = {
        n: check_output(f, force=settings.request.force, inputs=inputs) for n, f in files.items()
    }
    encoder, tally = Encoder(settings, model), Tally()

    def fill() -> Tally:
        for sample, _, made in _results(scan, encoder, settings, group, tally):
            if made:
                info = None if target.bare else made.info
                try:
                    write_tokens(
                        files[sample.name], made.grids[0], info, replace=exists[sample.name]
                    )
                except UnusableName as error:
                    tally.add_failure(sample, str(error))
                    continue
                tally.counts["replaced"] += exists[sample.name]
                tally.add(made)
                encoder.count(made, is_new=True)
                if len(paths) == 1:
                    result.output, result.picture = files[sample.name], _facts_of(made.info)
        return tally

    group.barrier()
    whole = _merged(group.run_on_each(fill), scan)
    if len(paths) == 1 and not whole.images:
        raise VqtokError(next(iter(whole.failed)))
    result.set_inputs([scan], whole, [])
    result.set_tokens(model, whole, group.all_gather(encoder.figures))


def _results(
    scan: Scan,
    encoder: Encoder,
    settings: Settings,
    group: ProcessGroup,
    tally: Tally,
    store: TokenFolder | None = None,
) -> Iterator[tuple[Sample, ReadResult, Encoded | None]]:
    """This rank's. `tally` gets those that failed or were passed over."""
    limit = settings.request.limit
    total = scan.total(group.size, limit)

    def samples(pool: Workers) -> Iterator[Sample]:
        visit = Visit(tally.account, reads_pictures=True, pool=pool, on_open=total.add)
        return islice(scan.samples(visit, group.rank, group.size), limit)

    held = store.held if store else lambda name: ()
    for sample, read, made in encoder.run(samples, scan.selection, total, held):
        tally.add_unless_read(sample, read)
        if not read.passed_over_as:
            yield sample, read, made


def _merged(tallies: Iterable[Tally], scan: Scan) -> Tally:
    whole = Tally.of(tallies)
    if not (whole.images or whole.failed):
        raise scan.nothing_found(+whole.account.passed_over)
    return whole


def _facts_of(info: TokenInfo) -> dict[str, object]:
    return {
        "width": info.width,
        "height": info.height,
        "grid": info.grid_shape,
        "frame": info.preprocessing.frame,
        "frames": info.source.frames,
    }
