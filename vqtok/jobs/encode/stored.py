"""The samples of a pack's shards that a job may replace, and whose tokens it can reuse."""

from bisect import bisect_right
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress

from vqtok.errors import VqtokError
from vqtok.jobs.encode.manifest import Manifest
from vqtok.storage.locations import Location
from vqtok.tokens.sample_index import SampleIndex
from vqtok.tokens.shard import Packed, Shard, is_intact


class StoredSamples:
    """Rows are numbered through the `committed` manifests, and then through the `spare` shards."""

    def __init__(
        self,
        folder: Location,
        present: Container[str],
        committed: Sequence[Manifest],
        spare: Sequence[str] = (),
    ) -> None:
        self._folder, self._present = folder, present
        self._shards: list[Shard] = []
        self._starts = [0]
        self.rows: list[tuple[Manifest, range]] = []
        self.index = SampleIndex(self._identities(committed, spare))
        self.committed = self.rows[-1][1].stop if self.rows else 0
        # Samples of damaged shards.
        self.lost = sum(s.samples for m in committed for s in m.shards) - self.committed

    def held(self, name: str) -> tuple[str, ...]:
        """The starts of the digests that need no encoding under this name."""
        return tuple(map(self.index.digest, self.index.near(name)))

    def named(self, name: str) -> Packed | None:
        """The committed sample of this name."""
        row = self.index.named(name)
        return None if row is None or row >= self.committed else self.read(row)

    def with_digest(self, digest: str) -> Packed | None:
        return None if (row := self.index.with_digest(digest)) is None else self.read(row)

    def read(self, row: int) -> Packed:
        number = bisect_right(self._starts, row) - 1
        return self._shards[number].packed(row - self._starts[number])

    def _identities(
        self, committed: Sequence[Manifest], spare: Sequence[str]
    ) -> Iterator[tuple[str, str]]:
        for manifest in committed:
            start = self._starts[-1]
            for entry in manifest.shards:
                yield from self._add(entry.file)
            self.rows.append((manifest, range(start, self._starts[-1])))
        for file in spare:
            with suppress(VqtokError):  # another job may have removed it
                yield from self._add(file)

    def _add(self, file: str) -> list[tuple[str, str]]:
        if file not in self._present or not is_intact(self._folder / file):
            return []
        shard = Shard(self._folder / file, in_order=True)
        found = list(shard.identities())
        self._shards.append(shard)
        self._starts.append(self._starts[-1] + len(shard))
        return found
