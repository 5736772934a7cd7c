"""One shard of a pack: many samples in one safetensors file."""

import base64
import hashlib
import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from vqtok.errors import damaged
from vqtok.storage import locations
from vqtok.storage.locations import Location
from vqtok.storage.records import (
    CodebookSize,
    Part,
    Record,
    Stride,
    parse_header,
    safetensors_bytes,
)
from vqtok.storage.remote import Url
from vqtok.tokens.collection import Collection, ShardEntry
from vqtok.tokens.file import check_values
from vqtok.tokens.info import Encoded, ModelName, Preprocessing, TokenInfo
from vqtok.tokens.splits import SPLITS

SHARD_FILE = re.compile(r"shard-(?:\d+-([0-9a-f]{12})|([0-9a-f]{20}))\.safetensors")
# The columns of `table`, which serves splits and buckets without reading any record.
CHECKSUM, ROWS, COLUMNS, SPLIT, SPLIT_HASH = range(5)
_DTYPES = {"tokens": ("<u2", "<u4"), "records": ("u1",), "offsets": ("<i8",), "table": ("<i8",)}
# Where the source has no splits: of every 20 pictures, 18 train, one validates and one tests.
_HASHED_SPLITS = np.array([0] * 18 + [1, 2])
_to_json = json.JSONEncoder(separators=(",", ":"), sort_keys=True, ensure_ascii=False).encode


class Shared(Part):
    """What the records of a shard's samples have in common."""

    model: ModelName
    stride: Stride
    codebook_size: CodebookSize
    preprocessing: Preprocessing

    @classmethod
    def of(cls, index: Collection) -> Self:
        return cls(
            model=index.model,
            stride=index.stride,
            codebook_size=index.codebook_size,
            preprocessing=index.preprocessing,
        )


class ShardInfo(Record):
    KIND: ClassVar[str] = "shard"
    VERSION: ClassVar[int] = 3

    shared: Shared | None = None  # before version 3, each record has it all


class Packed(NamedTuple):
    """A sample with the hash that gives it a split, should the source give it none."""

    encoded: Encoded
    split_hash: int

    @classmethod
    def new(cls, encoded: Encoded) -> "Packed":
        """By its content, so that copies of a picture stay together."""
        return cls(encoded, int(encoded.info.source.sha256[-8:], 16))


def build_shard(shared: Shared, samples: Sequence[Packed]) -> tuple[ShardEntry, bytes]:
    """Named by its contents, so no job ever changes a shard that an index lists."""
    infos = [sample.encoded.info for sample in samples]
    grids, records = [sample.encoded.grids.ravel() for sample in samples], list(map(_record, infos))
    lengths = [(0, 0), *zip(map(len, grids), map(len, records), strict=True)]
    table = np.array(
        [
            (_checksum(grid.data, record, split_hash), *_facts(info), split_hash)
            for ((_, info), split_hash), grid, record in zip(samples, grids, records, strict=True)
        ],
        np.int64,
    )
    tensors = {
        "tokens": np.concatenate(grids),
        "records": np.frombuffer(b"".join(records), np.uint8),
        "offsets": np.cumsum(lengths, 0, dtype=np.int64),
        "table": table,
    }
    data = safetensors_bytes(tensors, ShardInfo(shared=shared))
    unsplit = split_codes(table[table[:, SPLIT] < 0], hashed=True)
    entry = ShardEntry(
        file=f"shard-{hashlib.sha256(data).hexdigest()[:20]}.safetensors",
        samples=len(samples),
        size=len(data),
        splits=dict(Counter(info.split for info in infos if info.split)),
        unsplit=tuple(np.bincount(unsplit, minlength=len(SPLITS)).tolist()),
    )
    return entry, data


def is_intact(path: Location) -> bool:
    """Whether its bytes still have the hash that its name ends in."""
    found, digest = SHARD_FILE.fullmatch(path.name), hashlib.sha256(locations.read(path))
    return found is not None and digest.hexdigest().startswith(found[1] or found[2])


class Shard:
    """It keeps no file open, so any number can be at hand, in any process.

    One at a URL that is read `in_order` is fetched whole, and not a sample at a time.
    """

    def __init__(self, path: Location, *, in_order: bool = False) -> None:
        self.path, self._is_whole = path, in_order and isinstance(path, Url)
        places, metadata = parse_header(self._bytes, path)
        shared = ShardInfo.from_json(metadata, path).shared
        self._shared = shared and dict(shared)
        for name in ("tokens", "records", "offsets", *places.keys() & {"table"}):
            if name not in places or places[name].dtype not in _DTYPES[name]:
                raise damaged(path, f"it lacks a valid '{name}' tensor")
        self._tokens, self._records = places["tokens"], places["records"]
        arrays = {
            name: np.frombuffer(self._bytes(p.offset, p.end - p.offset), p.dtype).reshape(p.shape)
            for name, p in places.items()
            if name in ("offsets", "table")
        }
        self._offsets, self._table = offsets, _ = arrays["offsets"], arrays.get("table")
        if not (
            offsets.shape[1:] == (2,)
            and len(offsets) > 1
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
            infos = [self.read(row).info for row in range(len(self))]
            return np.array([(0, *_facts(info), _name_hash(info)) for info in infos])
        return self._table

    def packed(self, row: int) -> Packed:
        encoded = self.read(row)
        is_first_version = self._table is None
        return Packed(
            encoded,
            _name_hash(encoded.info) if is_first_version else int(self.table()[row, SPLIT_HASH]),
        )

    def identities(self) -> Iterator[tuple[str, str]]:
        """The name and digest of each sample."""
        records = self._bytes(self._records.offset, self._records.end - self._records.offset)
        ends = self._offsets[:, 1].tolist()
        for start, end in pairwise(ends):
            source = self._fields(records[start:end])["source"]
            yield source["name"] or "", source["sha256"]

    def read(self, row: int) -> Encoded:
        (first, start), (last, end) = self._offsets[row : row + 2].tolist()
        dtype = self._tokens.dtype
        tokens, record = self._ranges(
            (self._tokens.offset + first * dtype.itemsize, (last - first) * dtype.itemsize),
            (self._records.offset + start, end - start),
        )
        listed = None if self._table is None else self._table[row].tolist()
        if listed and listed[CHECKSUM] != _checksum(
            tokens, record, listed[SPLIT_HASH] if self._shared else 0
        ):
            raise damaged(self.path, f"sample {row} does not match its checksum")
        if self._shared:
            info = TokenInfo.from_fields(self._fields(record) | self._shared, self.path)
        else:
            info = TokenInfo.from_json(record, self.path)
        shape = (info.preprocessing.views, *info.grid_shape)
        if len(tokens) != math.prod(shape) * dtype.itemsize or (
            listed and tuple(listed[ROWS:SPLIT_HASH]) != _facts(info)
        ):
            raise damaged(self.path, f"sample {row} disagrees with its record")
        grids = np.frombuffer(tokens, dtype).reshape(shape)
        check_values(self.path, grids, info.codebook_size)
        return Encoded(grids, info)

    def _fields(self, record: bytes) -> dict[str, Any]:
        try:
            found = json.loads(record.decode(errors="surrogatepass"))
            if not self._shared:
                return found
            name, digest, width, height, *source, label, split, texts = found
            sizes = dict(zip(("width", "height", "frames"), source, strict=True))
            described = {"name": name, "sha256": base64.b64decode(digest).hex(), **sizes}
        except (ValueError, TypeError, RecursionError):
            raise damaged(self.path, "a sample's record is unreadable") from None
        own = {"width": width, "height": height, "label": label, "split": split, "texts": texts}
        return own | {"source": described}

    def _bytes(self, start: int, size: int) -> bytes:
        return self._ranges((start, size))[0]

    def _ranges(self, *ranges: tuple[int, int]) -> list[bytes]:
        if self._is_whole:
            parts = [_fetched(self.path)[start : start + size] for start, size in ranges]
        else:
            parts = locations.read_ranges(self.path, ranges)
        if any(len(part) < size for part, (_, size) in zip(parts, ranges, strict=True)):
            raise damaged(self.path, "it is truncated")
        return parts


def split_code(split: str | None) -> int:
    """−1 for none, and one code for all those with other names than the usual."""
    return -1 if split is None else (*SPLITS, split).index(split)


def split_codes(table: np.ndarray, *, hashed: bool) -> np.ndarray:
    """A sample without a split gets one by its hash, or else counts as training data."""
    missing = _HASHED_SPLITS[table[:, SPLIT_HASH] % len(_HASHED_SPLITS)] if hashed else 0
    return np.where(table[:, SPLIT] < 0, missing, table[:, SPLIT])


_fetched = lru_cache(maxsize=4)(locations.read)


def _record(info: TokenInfo) -> bytes:
    source = info.source
    digest = base64.b64encode(bytes.fromhex(source.sha256)).decode()
    sizes = (info.width, info.height, source.width, source.height, source.frames)
    text = _to_json([source.name, digest, *sizes, info.label, info.split, info.texts])
    return text.encode(errors="surrogatepass")  # a file's name need not be valid Unicode


def _checksum(tokens: Any, record: bytes, start: int) -> int:
    return zlib.crc32(record, zlib.crc32(tokens, start))


def _facts(info: TokenInfo) -> tuple[int, ...]:
    return *info.grid_shape, split_code(info.split)


def _name_hash(info: TokenInfo) -> int:
    """What gave samples their splits before version 3."""
    name = (info.source.name or "").encode(errors="surrogatepass")
    return int.from_bytes(hashlib.sha256(name).digest()[:4])
