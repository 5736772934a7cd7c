"""One shard of a pack: many samples in one safetensors file."""

import hashlib
import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from vqtok.errors import damaged, reading
from vqtok.sources.labels import SPLITS
from vqtok.storage.records import Record, locate_tensors, open_safetensors, safetensors_bytes
from vqtok.tokens.collection import ShardEntry
from vqtok.tokens.file import check_values
from vqtok.tokens.info import Encoded, TokenInfo

SHARD_FILES = "shard-[0-9]*-" + "[0-9a-f]" * 12 + ".safetensors"
# The columns of `table`, which serves splits and buckets without reading any record.
CHECKSUM, ROWS, COLUMNS, SPLIT, NAME_HASH = range(5)
_DTYPES = {"tokens": ("<u2", "<u4"), "records": ("u1",), "offsets": ("<i8",), "table": ("<i8",)}


class ShardInfo(Record):
    KIND: ClassVar[str] = "shard"
    VERSION: ClassVar[int] = 2


def build_shard(number: int, samples: Sequence[Encoded]) -> tuple[ShardEntry, bytes]:
    """Named by its contents, so a rerun never overwrites a shard that an index still lists."""
    grids = [sample.grids.ravel() for sample in samples]
    records = [sample.info.to_json().encode() for sample in samples]
    lengths = [(0, 0), *zip(map(len, grids), map(len, records), strict=True)]
    table = [
        _table_row(sample.info, zlib.crc32(record, zlib.crc32(grid.data)))
        for sample, grid, record in zip(samples, grids, records, strict=True)
    ]
    tensors = {
        "tokens": np.concatenate(grids),
        "records": np.frombuffer(b"".join(records), np.uint8),
        "offsets": np.cumsum(lengths, 0, dtype=np.int64),
        "table": np.array(table, np.int64),
    }
    data = safetensors_bytes(tensors, ShardInfo())
    file = f"shard-{number:05}-{hashlib.sha256(data).hexdigest()[:12]}.safetensors"
    return ShardEntry(file=file, samples=len(samples)), data


def is_intact(path: Path) -> bool:
    """Whether its bytes still have the hash that its name ends in."""
    with reading(path), path.open("rb") as file:
        return path.stem.endswith(hashlib.file_digest(file, "sha256").hexdigest()[:12])


class Shard:
    """It keeps no file open, so any number can be at hand, in any process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_safetensors(path) as (_, metadata):
            ShardInfo.from_json(metadata or "", path)
        places = locate_tensors(path)
        for name in ("tokens", "records", "offsets", *places.keys() & {"table"}):
            if name not in places or places[name].dtype not in _DTYPES[name]:
                raise damaged(path, f"it lacks a valid '{name}' tensor")
        self._tokens, self._records = places["tokens"], places["records"]
        self._offsets = offsets = np.array(places["offsets"].load(path))
        self._table = np.array(places["table"].load(path)) if "table" in places else None
        if not (
            offsets.shape[1:] == (2,)
            and offsets[[0, -1]].tolist() == [[0, 0], [*self._tokens.shape, *self._records.shape]]
            and (offsets[1:] > offsets[:-1]).all()
            and (self._table is None or self._table.shape == (len(self), 5))
        ):
            raise damaged(path, "its offsets do not fit its tokens")
        # Version 1 has no checksum for each sample, so it is checked whole.
        if self._table is None and not is_intact(path):
            raise damaged(path, "its bytes do not match the hash in its name")

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def table(self) -> np.ndarray:
        if self._table is None:
            return np.array([_table_row(self.read(row).info, 0) for row in range(len(self))])
        return self._table

    def read(self, row: int) -> Encoded:
        (first, start), (last, end) = self._offsets[row : row + 2].tolist()
        dtype = self._tokens.dtype
        with reading(self.path), open(self.path, "rb", buffering=0) as file:
            file.seek(self._tokens.offset + first * dtype.itemsize)
            tokens = file.read((last - first) * dtype.itemsize)
            file.seek(self._records.offset + start)
            record = file.read(end - start)
        checksum = zlib.crc32(record, zlib.crc32(tokens))
        if self._table is not None and checksum != self._table[row, CHECKSUM]:
            raise damaged(self.path, f"sample {row} does not match its checksum")
        info = TokenInfo.from_json(record, self.path)
        shape = (info.preprocessing.views, *info.grid_shape)
        if len(tokens) != math.prod(shape) * dtype.itemsize or (
            self._table is not None
            and tuple(self._table[row].tolist()) != _table_row(info, checksum)
        ):
            raise damaged(self.path, f"sample {row} disagrees with its record")
        grids = np.frombuffer(tokens, dtype).reshape(shape)
        check_values(self.path, grids, info.codebook_size)
        return Encoded(grids, info)


def split_code(split: str | None) -> int:
    """−1 for none, and one code for all those with other names than the usual."""
    return -1 if split is None else (*SPLITS, split).index(split)


def _table_row(info: TokenInfo, checksum: int) -> tuple[int, ...]:
    name = (info.source.name or "").encode(errors="surrogatepass")
    split = split_code(info.split)
    return checksum, *info.grid_shape, split, int.from_bytes(hashlib.sha256(name).digest()[:4])
