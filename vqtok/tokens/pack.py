"""Packs: many grids in a few memory-mapped safetensors shards, listed by an index."""

import hashlib
import math
import operator
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from vqtok.errors import VqtokError
from vqtok.files.records import Record, damaged, map_tensors, open_safetensors, safetensors_bytes
from vqtok.tokens.collection import PACK_INDEX, ShardEntry, read_collection
from vqtok.tokens.file import TokenInfo, Tokens

_TENSORS = {"tokens": ("U16", "U32"), "records": ("U8",), "offsets": ("I64",)}
# Each mapping holds a file descriptor, and macOS allows 256 by default.
_OPEN_SHARDS = 64


class ShardInfo(Record):
    KIND: ClassVar[str] = "shard"


def build_shard(number: int, samples: Iterable[Tokens]) -> tuple[ShardEntry, bytes] | None:
    """Named by its contents, so a rerun never overwrites a shard that an index still lists."""
    grids, records = [], []
    for tokens in samples:
        assert tokens.info
        grids.append(tokens.grid.ravel())
        records.append(np.frombuffer(tokens.info.to_json().encode(), np.uint8))
    if not grids:
        return None
    lengths = [(0, 0), *((len(g), len(r)) for g, r in zip(grids, records, strict=True))]
    tensors = {
        "tokens": np.concatenate(grids),
        "records": np.concatenate(records),
        "offsets": np.cumsum(lengths, 0, dtype=np.int64),
    }
    data = safetensors_bytes(tensors, ShardInfo())
    return ShardEntry(file=shard_name(number, data), samples=len(grids)), data


def shard_name(number: int, data: bytes) -> str:
    return f"shard-{number:05}-{hashlib.sha256(data).hexdigest()[:12]}.safetensors"


class Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        with open_safetensors(path) as (file, metadata):
            ShardInfo.from_json(metadata or "", path)
            names = file.keys()
            for name, dtypes in _TENSORS.items():
                if name not in names or file.get_slice(name).get_dtype() not in dtypes:
                    raise damaged(path, f"it lacks a valid '{name}' tensor")
        self._tokens, self._records, self._offsets = map_tensors(path, _TENSORS)
        offsets, ends = self._offsets, [self._tokens.size, self._records.size]
        if not (
            (self._tokens.ndim, self._records.ndim, offsets.shape[1:]) == (1, 1, (2,))
            and offsets[[0, -1]].tolist() == [[0, 0], ends]
            and (offsets[1:] > offsets[:-1]).all()
        ):
            raise damaged(path, "its offsets do not fit its tokens")

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def info(self, row: int) -> TokenInfo:
        record = self._records[slice(*self._offsets[row : row + 2, 1])]
        return TokenInfo.from_json(record.tobytes(), self.path)

    def read(self, row: int) -> Tokens:
        info, flat = self.info(row), self._tokens[slice(*self._offsets[row : row + 2, 0])]
        if flat.size != math.prod(info.grid_shape):
            raise damaged(self.path, f"sample {row} disagrees with its recorded size")
        tokens = Tokens(flat.reshape(info.grid_shape).copy(), info)
        tokens.check(f"{self.path}[{row}]")
        return tokens


class OpenShards:
    """The most recently used shards. Mappings are not pickled, so each worker makes its own."""

    def __init__(self) -> None:
        self._shards: dict[Path, Shard] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenShards, ()

    def get(self, path: Path) -> Shard:
        shard = self._shards.pop(path) if path in self._shards else Shard(path)
        self._shards[path] = shard
        for stale in list(self._shards)[:-_OPEN_SHARDS]:
            self._shards.pop(stale, None)
        return shard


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
        self._paths = [folder / entry.file for entry in index.shards]
        for path in self._paths:
            if not path.is_file():
                raise damaged(folder, f"{path.name} is missing")
        self._starts = [0, *accumulate(entry.samples for entry in index.shards)]
        self._open = OpenShards()

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, position: int) -> Tokens:
        position = range(self._starts[-1])[operator.index(position)]
        number = bisect_right(self._starts, position) - 1
        shard = self._open.get(self._paths[number])
        if len(shard) != self.index.shards[number].samples:
            raise damaged(shard.path, "it holds another number of samples than the index says")
        tokens = shard.read(position - self._starts[number])
        assert tokens.info
        self.index.check_same(tokens.info, shard.path)
        return tokens
