"""Packs: many grids in a few shards, listed by an index."""

import operator
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from vqtok.errors import UsageError, VqtokError, damaged
from vqtok.sources.labels import SPLITS, split_named
from vqtok.tokens.collection import PACK_INDEX, read_collection
from vqtok.tokens.info import Encoded, TokenInfo
from vqtok.tokens.shard import NAME_HASH, SPLIT, Shard, split_code

# Where the source has no splits: of every 20 names, 18 train, one validates and one tests.
_HASHED_SPLITS = np.array([0] * 18 + [1, 2])


class Pack:
    """Random access to a finished pack."""

    def __init__(self, folder: Path) -> None:
        index = read_collection(folder)
        if index is None or index.layout != "pack":
            raise VqtokError(
                f"{folder}: not a pack (it has no {PACK_INDEX}). Make one with encode --pack."
            )
        if not index.finished:
            raise VqtokError(
                f"{folder}: the pack is unfinished. Run the same encode --pack command again."
            )
        self.folder, self.index = folder, index
        for entry in index.shards:
            if not (folder / entry.file).is_file():
                raise damaged(folder, f"{entry.file} is missing")
        self._starts = [0, *accumulate(entry.samples for entry in index.shards)]
        self._labels = {name: number for number, name in enumerate(index.classes)}
        self._shards: dict[int, Shard] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shards": {}}

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Encoded]:
        return map(self.read, range(len(self)))

    def read(self, position: int) -> Encoded:
        position = range(len(self))[operator.index(position)]
        number = bisect_right(self._starts, position) - 1
        shard = self._shard(number)
        encoded = shard.read(position - self._starts[number])
        self.index.check_same(encoded.info, shard.path)
        return encoded

    def label_of(self, info: TokenInfo) -> int:
        """-1 if it has none."""
        return info.label if isinstance(info.label, int) else self._labels.get(info.label or "", -1)

    def table(self) -> np.ndarray:
        """A row for each sample, with the columns that `shard` names."""
        return np.concatenate([self._shard(n).table() for n in range(len(self.index.shards))])

    def positions(self, split: str | None) -> range | np.ndarray:
        """Those of a split's samples. Beside others that have one, no split means train."""
        if split is None:
            return range(len(self))
        available = self.index.splits or SPLITS
        if (name := split_named(split)) not in available:
            raise UsageError(
                f"{self.folder}: has no split '{split}', only {', '.join(available)}. "
                "Choose one of those, or leave the split out."
            )
        table = self.table()
        hashed = _HASHED_SPLITS[table[:, NAME_HASH] % len(_HASHED_SPLITS)]
        splits = table[:, SPLIT].clip(0) if self.index.splits else hashed
        found = np.flatnonzero(splits == split_code(name))
        if name in SPLITS:
            return found
        return found[[self.read(p).info.split == name for p in found.tolist()]]

    def _shard(self, number: int) -> Shard:
        if number not in self._shards:
            entry = self.index.shards[number]
            shard = Shard(self.folder / entry.file)
            if len(shard) != entry.samples:
                raise damaged(shard.path, "it holds another number of samples than the index says")
            self._shards[number] = shard
        return self._shards[number]
