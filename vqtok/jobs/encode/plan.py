"""Plan: comparing the inputs' units with a pack. All of a rerun's policy is here."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import NoReturn

import numpy as np

from vqtok.errors import VqtokError
from vqtok.images.read import digest_of
from vqtok.jobs.encode.manifest import MANIFEST_FILE, Manifest, NameRanges, PackIndex
from vqtok.jobs.encode.naming import Sources
from vqtok.jobs.encode.settings import Request
from vqtok.jobs.encode.stored import StoredSamples
from vqtok.jobs.encode.units import Assignment, Unit, list_units, share_of
from vqtok.jobs.tally import Tally
from vqtok.sources.entries import Entry
from vqtok.storage.locations import Location, files_in, read
from vqtok.storage.names import is_hidden
from vqtok.storage.remote import at_once
from vqtok.tokens.collection import PACK_INDEX, ShardEntry
from vqtok.tokens.sample_index import DIGEST, FILE_NAME, NAME
from vqtok.tokens.shard import SHARD_FILE, is_intact

SHARD_SIZE = 1000


class PackFolder:
    """A pack as a job found it."""

    def __init__(self, path: Location) -> None:
        self.path, self.files = path, files_in(path)
        # After the listing, since a part that is just starting writes the index before all else.
        self.index = PackIndex.read(path)
        if not self.index and not all(map(is_hidden, self.files)):
            raise VqtokError(f"{path}: holds other files. Give the pack an empty or new folder.")
        self.committed = self.index.manifests() if self.index else ()
        self._looked_into: dict[int, StoredSamples] = {}

    def stored_digest(self, name: str) -> str | None:
        for manifest in self.committed:
            if manifest.names[0] <= name <= manifest.names[1]:
                index = self._samples_of(manifest).index
                if (row := index.named(name)) is not None:
                    return index.digest(row)
        return None

    def pending(self, wanted: Iterable[str] | None = None) -> list[Manifest]:
        """The manifests that no commit has merged yet, or those with the `wanted` keys."""
        keys = None if wanted is None else set(wanted)
        found = filter(None, map(MANIFEST_FILE.fullmatch, sorted(self.files)))
        files = [match[0] for match in found if keys is None or match[1] in keys]
        return list(filter(None, at_once(self._read_manifest, files)))

    def is_sound(self, shard: ShardEntry, since: str) -> bool:
        """One that has been touched after the file `since`, which lists it, is hashed."""
        found = self.files.get(shard.file)
        if found is None or found.size != shard.size:
            return False
        listed = self.files.get(since)
        return bool(listed and found.modified <= listed.modified) or is_intact(
            self.path / shard.file
        )

    def _read_manifest(self, file: str) -> Manifest | None:
        with suppress(VqtokError):  # its unit is then done again
            return Manifest.from_json(read(self.path / file), file)
        return None

    def _samples_of(self, manifest: Manifest) -> StoredSamples:
        if id(manifest) not in self._looked_into:
            self._looked_into[id(manifest)] = StoredSamples(self.path, self.files, [manifest])
        return self._looked_into[id(manifest)]


class Plan:
    """Making one writes nothing, and refuses a job that would clearly lose samples."""

    def __init__(self, pack: PackFolder, sources: Sources, request: Request) -> None:
        self.pack, self.sources, self.request, self.tally = pack, sources, request, Tally()
        self.shard_size = request.shard_size or (pack.index and pack.index.shard_size) or SHARD_SIZE
        self.units = list_units(sources.scans, self.shard_size, request.limit, self.tally)
        # What a limit has cut short is never taken for done.
        sure = {unit.key for unit in self.units if unit.is_sure and not request.limit}
        self.done: defaultdict[str, dict[int, Manifest]] = defaultdict(dict)
        self._outdated: list[Manifest] = []
        for manifest in pack.committed:
            if manifest.key in sure and not request.force and self._is_done(manifest, PACK_INDEX):
                self.done[manifest.key][manifest.block] = manifest
            else:
                self._outdated.append(manifest)
        # Parts divide what is not committed, which stays the same however late each one starts.
        self.open_units = [unit for unit in self.units if not self.is_done(unit)]
        self.open_bytes = sum(unit.size for unit in self.open_units)
        self.classes = pack.index.classes if pack.index else ()
        self.share = list(share_of(self.open_units, *(request.part or (0, 1))))
        self.pending = (
            pack.pending(one.unit.key for one in self.share) if request.part else pack.pending()
        )
        for manifest in self.pending:
            is_asked_for = manifest.key in sure and (manifest.is_forced or not request.force)
            if is_asked_for and self._is_done(manifest, manifest.file):
                self.done[manifest.key].setdefault(manifest.block, manifest)
        self._check_nothing_is_gone()

    def is_done(self, unit: Unit) -> bool:
        return self._has_done(Assignment(unit))

    def todo(self, part: tuple[int, int] = (0, 1)) -> list[Assignment]:
        """Of this job's share, a rank's `part`."""
        first, parts = self.request.part or (0, 1)
        share = share_of(self.open_units, first * part[1] + part[0], parts * part[1])
        return [one for one in share if not self._has_done(one)]

    def manifests(self, units: Iterable[Unit]) -> list[Manifest]:
        return [m for unit in units for _, m in sorted(self.done.get(unit.key, {}).items())]

    def tally_of(self, share: list[Assignment] | None) -> Tally:
        """Of a part's share, or of all the inputs."""
        tally = Tally.of([self.tally])
        for assignment in map(Assignment, self.units) if share is None else share:
            for manifest in self.manifests([assignment.unit]):
                if assignment.has(manifest.block, manifest.blocks):
                    tally.merge(manifest.tally.with_paths("\0", assignment.unit.folder))
        return tally

    @cached_property
    def stored(self) -> StoredSamples:
        """The committed samples that this job could replace or drop, and any others at hand."""
        outdated = self._outdated
        if self.request.append:
            names = NameRanges(unit.names for unit in self.open_units)
            outdated = [manifest for manifest in outdated if names.overlap(manifest.names)]
        spare = [
            s.file
            for m in self.pending
            if self.done.get(m.key, {}).get(m.block) is not m
            for s in m.shards
        ]
        if self.pack.index and not self.pack.index.finished and self.pack.index.shard_size is None:
            spare = list(filter(SHARD_FILE.fullmatch, sorted(self.pack.files)))  # before version 3
        return StoredSamples(self.pack.path, self.pack.files, outdated, spare)

    def untouched(self) -> list[Manifest]:
        """Committed ones that --append keeps without a look."""
        looked_at = {id(manifest) for manifest, _ in self.stored.rows}
        return [manifest for manifest in self._outdated if id(manifest) not in looked_at]

    def gone(self, new: list[Manifest]) -> tuple[np.ndarray, int]:
        """Which stored samples the `new` manifests lack, and how many they have under new names."""
        stored = self.stored
        keys = stored.index.keys[:, : stored.committed]
        if not stored.committed:
            return np.zeros(0, bool), 0
        if self.request.append:
            names = NameRanges(manifest.names for manifest, _ in stored.rows)
            new = [manifest for manifest in new if names.overlap(manifest.names)]
        files = {shard.file for manifest in new for shard in manifest.shards}
        now = StoredSamples(self.pack.path, files, new).index.keys
        is_gone = ~np.isin(keys[NAME], now[NAME])
        arrived = now[DIGEST, ~np.isin(now[NAME], keys[NAME])]
        has_moved = is_gone & np.isin(keys[DIGEST], arrived) & (not self.request.append)
        return is_gone & ~has_moved, int(has_moved.sum())

    def keeps_what_is_gone(self, tally: Tally) -> bool:
        """A folder or container that failed may well hold them still."""
        return self.request.append or any(tally.failed.values())

    def refuse_to_lose(self, rows: np.ndarray) -> NoReturn:
        way_out = (
            "`prune=True` to drop them" if self.sources.is_known else "`force=True` to replace them"
        )
        raise VqtokError(
            f"{self.pack.path}: would lose samples that the inputs no longer have "
            f"({self.stored.read(rows[0]).encoded.name}, {len(rows):,} in all). Pass "
            f"`append=True` to keep them or {way_out}, or choose another `output`."
        )

    def _is_done(self, manifest: Manifest, listed_in: str) -> bool:
        return not manifest.try_again and all(
            self.pack.is_sound(s, listed_in) for s in manifest.shards
        )

    def _has_done(self, assignment: Assignment) -> bool:
        blocks = self.done.get(assignment.unit.key, {})
        count = max((manifest.blocks for manifest in blocks.values()), default=0)
        return count > 0 and blocks.keys() >= set(assignment.blocks(count))

    def _check_nothing_is_gone(self) -> None:
        """As far as names tell before any work. The commit has the last word."""
        if not self._outdated or self.request.drops or self.keeps_what_is_gone(self.tally):
            return
        stored, containers = self.stored, [u.names for u in self.open_units if u.is_container]
        known = NameRanges(manifest.names for manifest in self._outdated)
        if not self.sources.is_known:
            rows = np.arange(stored.committed)
            if not containers:
                rows = rows[~self._has_file_name_among_loose()]
        elif all(map(known.overlap, containers)):  # or a new container could hold any of them
            within, is_gone = NameRanges(containers), ~self._has_file_name_among_loose()
            for manifest, span in stored.rows:
                is_gone[span.start : span.stop] &= not within.overlap(manifest.names)
            rows = self._not_renamed(np.flatnonzero(is_gone))
        else:
            return
        if len(rows):
            self.refuse_to_lose(rows)

    def _not_renamed(self, rows: np.ndarray) -> np.ndarray:
        """Of stored samples, those that no loose picture with a new file name is a copy of."""
        index, left = self.stored.index, set(rows.tolist())
        for entry in self._loose():
            if left and not index.near(entry.listing.names[entry.member]):
                with suppress(VqtokError):  # it is named when it is read
                    data = entry.listing.read(entry.member, entry.listing.size(entry.member))
                    left.discard(index.with_digest(digest_of(data)))
        return np.array(sorted(left), int)

    def _loose(self) -> Iterator[Entry]:
        return (e for unit in self.open_units if not unit.is_container for e in unit.entries)

    def _has_file_name_among_loose(self) -> np.ndarray:
        """For each stored sample, whether a loose picture has its file name, as if moved."""
        present = np.fromiter((hash(e.listing.names[e.member]) for e in self._loose()), np.int64)
        return np.isin(self.stored.index.keys[FILE_NAME, : self.stored.committed], present)
