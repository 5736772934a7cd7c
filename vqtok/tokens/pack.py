"""Packs: many grids in a few shards, listed by an index."""

import operator
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from copy import copy
from itertools import accumulate
from typing import Any

import numpy as np

from vqtok.errors import UsageError, VqtokError, damaged
from vqtok.storage.inputs import as_list
from vqtok.storage.locations import Location, PathLike, expanded, files_in, identity
from vqtok.tokens.collection import PACK_INDEX, Collection, ShardEntry
from vqtok.tokens.info import Encoded, TokenInfo
from vqtok.tokens.shard import COLUMNS, ROWS, Shard, split_code, split_codes
from vqtok.tokens.splits import SPLITS, split_named


class Pack:
    """Random access to a finished pack, or to one split of it. Opening reads only its index.

    `in_order` promises to read from start to end, which is quicker for a pack at a URL.
    """

    def __init__(
        self, folder: Location, split: str | None = None, *, in_order: bool = False
    ) -> None:
        index = Collection.read(folder)
        if index is None or index.layout != "pack":
            raise VqtokError(
                f"{folder}: not a pack (it has no {PACK_INDEX}). Make one by encoding with "
                "`pack=True`."
            )
        if not index.finished:
            raise VqtokError(
                f"{folder}: the pack is unfinished. Run the same encode job again, without `part`."
            )
        self.folder, self.index, self.in_order = folder, index, in_order
        self.split = split and split_named(split)
        for file in sorted({entry.file for entry in index.shards} - files_in(folder).keys()):
            raise damaged(folder, f"{file} is missing")
        self._labels = {name: number for number, name in enumerate(index.classes)}
        self._shards: dict[int, tuple[Shard, np.ndarray | range]] = {}
        self._starts = [0, *accumulate(map(self._count, range(len(index.shards))))]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shards": {}}

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Encoded]:
        return map(self.read, range(len(self)))

    def read(self, position: int) -> Encoded:
        position = range(len(self))[operator.index(position)]
        number = bisect_right(self._starts, position) - 1
        shard, rows = self._shard(number)
        encoded = shard.read(rows[position - self._starts[number]])
        self.index.check_same(encoded.info, shard.path)
        return encoded

    def label_of(self, info: TokenInfo) -> int:
        """-1 if it has none."""
        return info.label if isinstance(info.label, int) else self._labels.get(info.label or "", -1)

    def shapes(self) -> np.ndarray:
        """(N, 2): each sample's rows and columns."""
        shards = map(self._shard, range(len(self.index.shards)))
        return np.concatenate([shard.table()[rows][:, [ROWS, COLUMNS]] for shard, rows in shards])

    def splits(self) -> Iterator[str]:
        """For each sample in turn, the split that it is in unless its source gave it one."""
        for shard, rows in map(self._shard, range(len(self.index.shards))):
            codes = split_codes(shard.table()[rows], hashed=self.index.has_hashed_splits)
            yield from (SPLITS[code % len(SPLITS)] for code in codes.tolist())

    def _count(self, number: int) -> int:
        counted = _listed_count(self.index.shards[number], self.split, self.index.has_hashed_splits)
        return len(self._shard(number)[1]) if counted is None else counted

    def _shard(self, number: int) -> tuple[Shard, np.ndarray | range]:
        """With the rows that are in the split."""
        if number not in self._shards:
            entry, hashed = self.index.shards[number], self.index.has_hashed_splits
            shard = Shard(self.folder / entry.file, in_order=self.in_order)
            rows: np.ndarray | range = range(len(shard))
            if self.split:
                rows = np.flatnonzero(
                    split_codes(shard.table(), hashed=hashed) == split_code(self.split)
                )
            if self.split not in (None, *SPLITS):
                rows = np.array([r for r in rows if shard.read(r).info.split == self.split], int)
            if len(shard) != entry.samples or _listed_count(entry, self.split, hashed) not in (
                None,
                len(rows),
            ):
                raise damaged(shard.path, "it holds another number of samples than the index says")
            self._shards[number] = shard, rows
        return self._shards[number]


class Packs:
    """Several packs of one model as one. Their classes are matched by name."""

    def __init__(
        self, folders: Sequence[Location], split: str | None, *, in_order: bool = False
    ) -> None:
        if not folders:
            raise UsageError("No pack was given. Name at least one.")
        self.packs = [Pack(folder, split, in_order=in_order) for folder in folders]
        self.index = first = self.packs[0].index
        available = dict.fromkeys(name for pack in self.packs for name in pack.index.split_names)
        if split is not None and split_named(split) not in available:
            raise UsageError(
                f"{folders[0]}: has no split '{split}', only {', '.join(available)}. "
                "Choose one of those, or leave the split out."
            )
        self.classes = list(dict.fromkeys(name for p in self.packs for name in p.index.classes))
        self._numbers = {name: number for number, name in enumerate(self.classes)}
        self._starts = [0, *accumulate(map(len, self.packs))]
        for pack in self.packs[1:]:
            if (model := pack.index.model).fingerprint != first.model.fingerprint:
                raise VqtokError(
                    f"{pack.folder}: was made with the model {model}, and {folders[0]} with "
                    f"{first.model}. Use them apart, or encode one of them again."
                )
        for pack in (
            pack for pack in self.packs if self.classes and len(pack) and not pack.index.classes
        ):
            self._label(pack, pack.read(0).info)

    def __len__(self) -> int:
        return self._starts[-1]

    def of_split(self, split: str) -> "Packs":
        """Empty if they have no such split."""
        other = copy(self)
        other.packs = [Pack(pack.folder, split, in_order=pack.in_order) for pack in self.packs]
        other._starts = [0, *accumulate(map(len, other.packs))]
        return other

    def read(self, position: int) -> tuple[Encoded, int]:
        """With its label among all the classes."""
        position = range(len(self))[operator.index(position)]
        number = bisect_right(self._starts, position) - 1
        encoded = self.packs[number].read(position - self._starts[number])
        return encoded, self._label(self.packs[number], encoded.info)

    def _label(self, pack: Pack, info: TokenInfo) -> int:
        label = pack.label_of(info)
        if label < 0 or len(self.packs) == 1 or not self.classes:
            return label
        if label >= len(pack.index.classes):
            raise VqtokError(
                f"{pack.folder}: has labels without names, which cannot be matched with another "
                "pack's classes. Use the packs apart, or name the classes with `tables`."
            )
        return self._numbers[pack.index.classes[label]]


def pack_locations(packs: PathLike | Sequence[PathLike]) -> list[Location]:
    """One pack, a list of them or a pattern."""
    found = (path for spec in as_list(packs) for path in expanded(spec))
    return list({identity(path): path for path in found}.values())


def _listed_count(entry: ShardEntry, split: str | None, hashed: bool) -> int | None:
    """None before version 3, whose index did not count splits."""
    if split is None:
        return entry.samples
    if entry.unsplit is None:
        return None
    unsplit = entry.unsplit if hashed else (sum(entry.unsplit), 0, 0)
    return entry.splits.get(split, 0) + dict(zip(SPLITS, unsplit, strict=True)).get(split, 0)
