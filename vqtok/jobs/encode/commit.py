"""Commit: merging manifests, numbering new classes and replacing the index in one step."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from vqtok.errors import VqtokError
from vqtok.jobs.encode.manifest import MANIFEST_FILE, Manifest, NameRanges, PackIndex
from vqtok.jobs.encode.plan import Plan
from vqtok.jobs.encode.writer import PackWriter
from vqtok.jobs.tally import Tally
from vqtok.sources.labels import number_classes
from vqtok.storage import locations
from vqtok.storage.atomic import remove_partial_files
from vqtok.storage.remote import Stat, Url
from vqtok.tokens.collection import MODEL_FILE, PACK_INDEX
from vqtok.tokens.shard import SHARD_FILE, split_code


class Committed(NamedTuple):
    classes: list[str]
    renamed: int = 0
    kept: int = 0  # samples whose inputs were not given
    dropped: int = 0
    freed: int = 0  # bytes of shards that no index lists any more
    prunable: int = 0  # and of those that are left for whoever still reads them


def commit(plan: Plan, writer: PackWriter, tally: Tally) -> Committed:
    """`tally` is that of all the job's inputs."""
    pack, stored, current = plan.pack, plan.stored, plan.manifests(plan.units)
    was_committed = {id(manifest) for manifest in pack.committed}
    new = [manifest for manifest in current if id(manifest) not in was_committed]
    is_gone, renamed = plan.gone(new)
    kept: list[Manifest] = []
    if keeps := plan.keeps_what_is_gone(tally):
        kept = plan.untouched() + _remainders(plan, writer, is_gone)
    elif is_gone.any() and not plan.request.drops:
        plan.refuse_to_lose(np.flatnonzero(is_gone))
    manifests = [manifest.committed() for manifest in (*kept, *current)]
    if stored.lost and not plan.request.drops and _samples(manifests) < _samples(pack.committed):
        raise VqtokError(
            f"{pack.path}: has damaged shards, and the inputs cannot make all their samples "
            "again. Restore those, or pass `prune=True` to go on without them."
        )
    if not _samples(manifests):
        return Committed([])  # every image failed, which is no reason to empty the pack
    is_all_new = len(new) == len(manifests)
    index = _merged_index(plan, writer.wanted, manifests, tally, is_all_new=is_all_new)
    if keeps:
        index = index.model_copy(update={"places": plan.sources.others | index.places})
    freed, prunable = _replace_index(
        plan, writer, index, is_changed=bool(new) or index != pack.index
    )
    dropped = 0 if keeps else int(is_gone.sum())
    return Committed(list(index.classes), renamed, _samples(kept), dropped, freed, prunable)


def _remainders(plan: Plan, writer: PackWriter, is_gone: np.ndarray) -> list[Manifest]:
    """The samples that are gone from the inputs, without those that new shards now hold."""
    found, keys = [], {unit.key for unit in plan.units}
    for manifest, span in plan.stored.rows:
        rows = span.start + np.flatnonzero(is_gone[span.start : span.stop])
        is_whole = len(rows) == _samples([manifest]) and all(
            shard.size for shard in manifest.shards
        )
        if is_whole and manifest.key not in keys:
            found.append(manifest)
        elif len(rows):
            samples, tally = list(map(plan.stored.read, rows.tolist())), Tally()
            for sample in samples:
                tally.add(sample.encoded)
            names = [sample.encoded.name for sample in samples]
            shards = (writer.write_shard(samples),)
            found.append(Manifest(names=(min(names), max(names)), shards=shards, tally=tally))
    return found


def _merged_index(
    plan: Plan, wanted: PackIndex, manifests: list[Manifest], tally: Tally, *, is_all_new: bool
) -> PackIndex:
    earlier = plan.pack.index if plan.pack.committed else None
    whole = Tally.of(manifest.tally for manifest in manifests)
    # Stored classes keep their numbers, unless another layout or table has replaced them all.
    is_relabelled = is_all_new and not tally.classes.keys() & set(plan.classes)
    declared = dict.fromkeys(() if is_relabelled else plan.classes) | tally.account.declared_classes
    splits = set(whole.splits)
    # Whether samples without a split get one by their hash stays as the pack began.
    has_lost_splits = not any(splits) and not (earlier and plan.request.prune)
    hashed = has_lost_splits or bool(earlier and earlier.has_hashed_splits)
    splits = splits - {""} if hashed else {split or "train" for split in splits}
    return wanted.model_copy(
        update={
            "shards": tuple(shard for manifest in manifests for shard in manifest.shards),
            "units": tuple(manifests),
            "classes": tuple(number_classes(declared, tally.classes, whole.highest_label)),
            "splits": tuple(sorted(splits, key=lambda split: (split_code(split), split))),
            "hashed_splits": hashed and "" in whole.splits,
            "fields": tuple(sorted(whole.stored)),
        }
    )


def _replace_index(
    plan: Plan, writer: PackWriter, index: PackIndex, *, is_changed: bool
) -> tuple[int, int]:
    """Returns the bytes of unlisted shards that it removed, and of those that it left."""
    pack, folder, listed = plan.pack, plan.pack.path, {shard.file for shard in index.shards}
    files = locations.files_in(folder) if is_changed else pack.files
    if is_changed or plan.request.prune:
        writer.copy_model(force=plan.request.force)
        # Only a commit changes a finished index, and an unfinished one may be this job's own.
        before = (pack.files if pack.committed else files).get(PACK_INDEX)
        now = None if pack.committed else PackIndex.read(folder)
        is_current = listed <= files.keys() and not (now and now.finished)
        if not (
            is_current and locations.write_if(folder / PACK_INDEX, index.to_json().encode(), before)
        ):
            raise VqtokError(
                f"{folder}: another job has changed it meanwhile. Run the command again; what "
                "has been encoded is kept."
            )
    if not writer.model.needs_copy and pack.index and pack.index.model != index.model:
        locations.remove([folder / MODEL_FILE])
    return _tidy(plan, files, listed)


def _tidy(plan: Plan, files: dict[str, Stat], listed: set[str]) -> tuple[int, int]:
    folder, prunes, keys = plan.pack.path, plan.request.prune, {unit.key for unit in plan.units}
    # Parts of other inputs keep their work, for a job that is given those.
    names = NameRanges(unit.names for unit in plan.units)
    others = [] if prunes else [m for m in plan.pending if not names.overlap(m.names)]
    stale = {manifest.file for manifest in plan.pending} - {manifest.file for manifest in others}
    found = filter(None, map(MANIFEST_FILE.fullmatch, files))
    merged = [match[0] for match in found if prunes or match[1] in keys or match[0] in stale]
    needed = listed | {shard.file for manifest in others for shard in manifest.shards}
    unlisted = [file for file in files if SHARD_FILE.fullmatch(file) and file not in needed]
    # A reader may still have the old index open, unless there was none.
    frees = prunes or not plan.pack.committed
    locations.remove([folder / file for file in (*merged, *(unlisted if frees else ()))])
    if not isinstance(folder, Url):
        remove_partial_files(folder)
    size = sum(files[file].size for file in unlisted)
    return (size, 0) if frees else (0, size)


def _samples(manifests: Iterable[Manifest]) -> int:
    return sum(shard.samples for manifest in manifests for shard in manifest.shards)
