"""Writing a pack, and bringing one up to date without ever losing a sample."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from vqtok.distributed import Team
from vqtok.errors import VqtokError
from vqtok.sources.sample import Sample, is_hidden
from vqtok.storage.atomic import PARTIAL_FILES, remove, write_bytes
from vqtok.tokens.collection import MODEL_FILE, Collection, ShardEntry
from vqtok.tokens.info import Encoded, TokenInfo
from vqtok.tokens.output import CollectionOutput, Holdings, Refusal
from vqtok.tokens.shard import SHARD_FILES, Shard, build_shard, is_intact, split_code


class PackOutput(CollectionOutput):
    """Shard n holds the n-th run of inputs, whichever rank or rerun writes it.

    A finished pack stays whole until its new index replaces the old, in one step.
    """

    def __init__(
        self,
        folder: Path,
        wanted: Collection,
        found: Collection | None,
        shard_size: int,
        model_bytes: Callable[[], bytes] | None,
        *,
        force: bool,
    ) -> None:
        """`model_bytes` gives the model's file, unless it is bundled."""
        super().__init__(folder, wanted, found, force=force)
        if not found and not all(map(is_hidden, os.listdir(folder))):
            raise VqtokError(f"{folder}: holds other files. Give the pack an empty or new folder.")
        self._shard_size, self._model_bytes = shard_size, model_bytes
        listed = {entry.file for entry in found.shards} if found and found.finished else None
        # What a killed update left is reused, but only what the index lists must be kept.
        paths = sorted(folder.glob(SHARD_FILES), key=lambda p: p.name not in (listed or ()))
        self._shards = [Shard(path) for path in paths if is_intact(path)]
        self._intact = {shard.path.name for shard in self._shards}
        self._starts = [0, *accumulate(map(len, self._shards))]
        self._binding = sum(len(s) for s in self._shards if listed is None or s.path.name in listed)
        self.holdings = Holdings(
            (sample.name, sample.info.source.sha256)
            for sample in map(self._read, range(self._starts[-1]))
        )
        self._number, self._samples = 0, list[Encoded]()
        self._entries: dict[int, ShardEntry] = {}
        self._written: list[Path] = []
        self._splits: set[str | None] = set()
        self._fields: set[str] = set()
        self._problem = self._namesake = ""

    def check_inputs(self, samples: Iterable[Sample]) -> None:
        """Refuse another data set before any work. With the same inputs, `finish` is enough."""
        if self._binding and not self.same_inputs and not self.force:
            gone = self.holdings.without_namesake(map(self._name_or_problem, samples))
            self._refuse_to_lose(np.sort(gone[gone < self._binding]), self._problem)

    def is_mine(self, number: int, team: Team) -> bool:
        return super().is_mine(number // self._shard_size, team)

    def put(self, number: int, sample: Sample, encoded: Encoded) -> None:
        rows, digest = self.holdings.named(sample.name), encoded.info.source.sha256
        self.holdings.claimed[rows] = True
        if binding := [row for row in rows if row < self._binding]:
            same = [row for row in binding if digest.startswith(self.holdings.digest(row))]
            self._note_change(self.row((same or binding)[0]).info, encoded.info)
            self.changes["matched"] += bool(same)
            if not (same or self.same_inputs or self.force):
                self._namesake = self._namesake or sample.place
                if self.found and self.found.inputs:
                    self._refuse_namesake(sample.place)
        self._note_moves(encoded.info, rows)
        self._add(number, encoded)

    def keep(self, number: int, sample: Sample) -> TokenInfo | None:
        rows = self.holdings.named(self._name_or_problem(sample))
        self.holdings.claimed[rows] = True
        if not rows or rows[0] >= self._binding:
            return None
        self._add(number, kept := self.row(rows[0]))
        return kept.info

    def flush(self) -> None:
        if not self._samples:
            return
        entry, data = build_shard(self._number, self._samples)
        self._entries[self._number], self._samples = entry, []
        path = self.folder / entry.file
        if not self.found and not self._written:
            self.wanted.model_copy(update={"finished": False}).save(self.folder)
            self._copy_model()
        if entry.file not in self._intact:
            self._written += [] if path.exists() else [path]
            write_bytes(path, data, durable=True)

    def finish(self, team: Team, classes: list[str]) -> None:
        moved, gone = (mask[: self._binding] for mask in self._unclaimed(team))
        parts = team.gather(self._report())
        entries = tuple(e for _, e in sorted(p for part in parts for p in part.entries.items()))
        problem = next((part.problem for part in parts if part.problem), "")
        namesake = next((part.namesake for part in parts if part.namesake), "")
        # Version 1 did not record its inputs. They count as the same if most pictures are.
        if namesake and sum(part.agreement for part in parts) < 0:
            self._refuse_namesake(namesake)
        if problem or not self.force:
            self._refuse_to_lose(np.flatnonzero(gone), problem)
            self._refuse_to_shrink(entries)
        if not entries:
            return  # every image failed, which is no reason to empty the pack
        splits = {split for part in parts for split in part.splits}
        named = {split or "train" for split in splits} if any(splits) else set()
        contents = {
            "shards": entries,
            "classes": tuple(classes),
            "splits": tuple(sorted(named, key=lambda split: (split_code(split), split))),
            "fields": tuple(sorted({field for part in parts for field in part.fields})),
        }
        if team.leads:
            self.changes.update(renamed=int(moved.sum()), dropped=int(gone.sum()))
        team.first(lambda: self._commit(self.wanted.model_copy(update=contents)))

    def take_back(self) -> None:
        for path in self._written:
            remove(path)

    def _commit(self, index: Collection) -> None:
        if index != self.found:
            self._copy_model()
            index.save(self.folder)
        if not self._model_bytes and self.found and self.found.model != index.model:
            remove(self.folder / MODEL_FILE)
        listed = {entry.file for entry in index.shards}
        for path in [*self.folder.glob(SHARD_FILES), *self.folder.glob(PARTIAL_FILES)]:
            if path.name not in listed:
                remove(path)

    def _copy_model(self) -> None:
        copy = self.folder / MODEL_FILE
        if self._model_bytes and (self.force or not copy.exists()):
            write_bytes(copy, self._model_bytes(), durable=True)

    def _add(self, number: int, encoded: Encoded) -> None:
        if number // self._shard_size != self._number:
            self.flush()
            self._number = number // self._shard_size
        self._samples.append(encoded)
        self._splits.add(encoded.info.split)
        self._fields.update(encoded.info.texts)
        if (number + 1) % self._shard_size == 0:
            self.flush()

    def _read(self, row: int) -> Encoded:
        number = bisect_right(self._starts, row) - 1
        return self._shards[number].read(row - self._starts[number])

    def _report(self) -> "_Report":
        agreement = self.changes.pop("matched", 0) - self.changes["replaced"]
        return _Report(
            self._entries, self._splits, self._fields, self._problem, self._namesake, agreement
        )

    def _name_or_problem(self, sample: Sample) -> str:
        if not sample.name:  # a folder or container, which may hide any number of samples
            self._problem = self._problem or sample.problem
        return sample.name

    def _refuse_to_lose(self, rows: np.ndarray, problem: str) -> None:
        if len(rows) and problem:
            raise Refusal(f"{problem} Until then, {self.folder} is left as it is.")
        if len(rows):
            raise Refusal(
                f"{self.folder}: would lose samples that the inputs no longer have "
                f"({self.row(rows[0]).name}, {len(rows):,} in all). "
                "Pass --force to rebuild it, or choose another -o."
            )

    def _refuse_to_shrink(self, entries: tuple[ShardEntry, ...]) -> None:
        listed = sum(entry.samples for entry in self.found.shards) if self.found else 0
        remade = sum(entry.samples for entry in entries)
        if self._binding < listed and remade < listed and not self.force:
            raise Refusal(
                f"{self.folder}: has damaged shards, and the inputs cannot make all their "
                "samples again. Restore those, or pass --force to go on without them."
            )

    def _refuse_namesake(self, place: str) -> NoReturn:
        raise Refusal(
            f"{self.folder}: was made from other inputs, and holds another picture under the name "
            f"of {place}. Pass --force to replace it, or choose another -o."
        )


class _Report(NamedTuple):
    """What one rank has seen."""

    entries: dict[int, ShardEntry]
    splits: set[str | None]
    fields: set[str]
    problem: str
    namesake: str
    agreement: int  # stored pictures that are unchanged, less those that are not
