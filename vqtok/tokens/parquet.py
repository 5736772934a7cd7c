"""Exports: tokens as parquet files, with a row for each view of each sample."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from vqtok.errors import VqtokError, cause_of, damaged, reading, require_extra
from vqtok.storage.locations import Location, stat
from vqtok.storage.names import is_hidden, suffix_of
from vqtok.storage.records import Record
from vqtok.storage.remote import RemoteFile, Url
from vqtok.tokens.captions import caption_in
from vqtok.tokens.collection import Collection
from vqtok.tokens.file import check_grid
from vqtok.tokens.info import Encoded, SourceImage, TokenInfo
from vqtok.tokens.shard import Shared

# Only in this folder does the Hub take any split's name from a file's.
DATA_FOLDER = "data"
_COLUMNS = {
    **dict.fromkeys(("rows", "columns"), "int32"),
    **dict.fromkeys(("name", "caption"), "string"),
    "label": "int64",
    "view": "int32",
    "split": "string",
    **dict.fromkeys(("width", "height"), "int32"),
}
_SPLIT_FILE = re.compile(r"(.+)-\d{5}-of-(\d{5})\.parquet")
_GROUP_TOKENS, _GROUP_ROWS = 1 << 22, 1 << 14
_READ_ROWS = 256


class ExportRecord(Shared, Record):
    KIND: ClassVar[str] = "export"


class ExportColumns(NamedTuple):
    """What an export holds besides its tokens."""

    record: ExportRecord
    classes: Sequence[str]
    has_views: bool
    has_splits: bool
    fields: Sequence[str]

    def field_columns(self) -> dict[str, str]:
        """A field that is named like another column, such as `width`, gets a prefix."""
        columns: dict[str, str] = {}
        for field in self.fields:
            name = _valid_text(field)
            while name in ("tokens", *_COLUMNS, *columns) or (
                name != field and name in self.fields
            ):
                name = f"field_{name}"
            columns[name] = field
        return columns

    def schema(self) -> Any:
        import pyarrow as pa

        wanted = {"view": self.has_views, "split": self.has_splits}
        types = {name: kind for name, kind in _COLUMNS.items() if wanted.get(name, True)}
        types |= dict.fromkeys(self.field_columns(), "string")
        label = {"names": list(map(_valid_text, self.classes)), "_type": "ClassLabel"}
        features = {"info": {"features": {"label": label} if self.classes else {}}}
        metadata = {"huggingface": json.dumps(features), "vqtok": self.record.to_json()}
        return pa.schema({"tokens": pa.list_(pa.int32()), **types}, metadata)


def write_parquet(
    path: Path, columns: ExportColumns, samples: Iterable[tuple[Encoded, int, str]]
) -> int:
    """Each sample comes with its label and its split. Returns the number of rows."""
    import pyarrow as pa
    import pyarrow.parquet

    schema, count = columns.schema(), 0
    with (
        path.open("xb") as file,
        pyarrow.parquet.ParquetWriter(
            file, schema, compression="zstd", write_page_checksum=True
        ) as writer,
    ):
        for rows in _row_groups(samples, columns.field_columns()):
            cells = {name: [row[name] for row in rows] for name in schema.names}
            ends = np.cumsum([0, *map(len, cells["tokens"])], dtype=np.int32)
            tokens = pa.ListArray.from_arrays(ends, np.concatenate(cells["tokens"], dtype=np.int32))
            writer.write_table(pa.table(cells | {"tokens": tokens}, schema))
            count += len(rows)
    return count


def _row_groups(
    samples: Iterable[tuple[Encoded, int, str]], fields: dict[str, str]
) -> Iterator[list[dict[str, Any]]]:
    rows: list[dict[str, Any]] = []
    tokens = 0
    for encoded, label, split in samples:
        grids, info = encoded
        shared = {
            "rows": grids.shape[1],
            "columns": grids.shape[2],
            "name": _valid_text(encoded.name),
            "caption": _valid_text(caption_in(info.texts)),
            "label": label,
            "split": _valid_text(split),
            "width": info.width,
            "height": info.height,
        }
        for column, field in fields.items():
            shared[column] = _valid_text(info.texts[field]) if field in info.texts else None
        rows += [shared | {"tokens": grid.ravel(), "view": n} for n, grid in enumerate(grids)]
        tokens += grids.size
        if tokens >= _GROUP_TOKENS or len(rows) >= _GROUP_ROWS:
            yield rows
            rows, tokens = [], 0
    if rows:
        yield rows


def _valid_text(text: str) -> str:
    """A file name need not be UTF-8, but parquet's strings must."""
    return text.encode(errors="backslashreplace").decode()


class ExportFile(NamedTuple):
    path: Location
    record: ExportRecord
    schema: Any
    rows: int

    @classmethod
    def read(cls, path: Location) -> Self | None:
        """None for a parquet file that vqtok did not write."""
        with _opened(path) as file:
            schema, rows = file.schema_arrow, file.metadata.num_rows
            if b"vqtok" not in (schema.metadata or {}):
                return None
            # Version 0.2.0 wrote the same record without these two keys.
            fields = {"kind": "export", "format_version": 1} | json.loads(schema.metadata[b"vqtok"])
        return cls(path, ExportRecord.from_json(json.dumps(fields), path), schema, rows)

    @property
    def classes(self) -> list[str]:
        with _blaming(self.path):
            about = json.loads(self.schema.metadata.get(b"huggingface", "{}"))
            return list(about.get("info", {}).get("features", {}).get("label", {}).get("names", []))

    @property
    def fields(self) -> list[str]:
        return [name for name in self.schema.names if name not in ("tokens", *_COLUMNS)]

    def samples(self, max_pixels: int) -> Iterator[Encoded]:
        """A sample's views are the rows that follow each other under its name."""
        grids: list[np.ndarray] = []
        last: TokenInfo | None = None
        for grid, info, view in self._views(max_pixels):
            if last and not (view and info == last):
                yield Encoded(np.stack(grids), last)
                grids = []
            grids.append(grid)
            last = info
        if last:
            yield Encoded(np.stack(grids), last)

    def splits(self) -> Iterator[str | None]:
        """Of each sample, without reading its tokens."""
        with _opened(self.path) as file:
            wanted = {"view", "split", "rows"} & set(self.schema.names)
            for batch in file.iter_batches(columns=wanted):
                yield from (row.get("split") for row in batch.to_pylist() if not row.get("view"))

    def _views(self, max_pixels: int) -> Iterator[tuple[np.ndarray, TokenInfo, int]]:
        shared, stride = dict(self.record), self.record.stride
        wanted = [name for name in _COLUMNS if name in self.schema.names and name != "caption"]
        with _opened(self.path) as file:
            for batch in file.iter_batches(_READ_ROWS, columns=["tokens", *wanted]):
                for tokens, row in zip(
                    batch["tokens"], batch.select(wanted).to_pylist(), strict=True
                ):
                    grid = tokens.values.to_numpy().reshape(row["rows"], row["columns"])
                    size = {
                        "width": row.get("width", row["columns"] * stride),
                        "height": row.get("height", row["rows"] * stride),
                    }
                    source = SourceImage(name=row["name"], sha256="", **size)
                    info = TokenInfo(source=source, split=row.get("split"), **size, **shared)
                    check_grid(f"{self.path}/{row['name']}", grid, info, max_pixels)
                    yield grid, info, row.get("view", 0)


def is_parquet(path: Location) -> bool:
    return path.suffix.lower() == ".parquet" and not path.is_dir()


def parquet_files(folder: Location) -> list[Location]:
    if isinstance(folder, Url):
        names = list(folder.files())
    else:
        with reading(folder):
            names = [path.name for path in folder.glob("*.parquet")]
    return [folder / n for n in sorted(names) if suffix_of(n) == ".parquet" and not is_hidden(n)]


def split_file_name(split: str, number: int, count: int) -> str:
    return f"{split}-{number:05}-of-{count:05}.parquet"


def export_files(path: Location) -> list[Location]:
    """The files of the export that `path` is, whether a file or a folder. Empty if it is none."""
    if path.is_dir():
        found = parquet_files(path / DATA_FOLDER) or parquet_files(path)
        files = [file for file in found if _SPLIT_FILE.fullmatch(file.name)]
    else:
        files = [path] if is_parquet(path) and path.exists() else []
    return files if files and ExportFile.read(files[0]) else []


def missing_files(files: Sequence[Location]) -> Iterator[VqtokError]:
    """Those that the names of an export's files promise."""
    matches = filter(None, (_SPLIT_FILE.fullmatch(file.name) for file in files))
    promised = {(match[1], int(match[2])) for match in matches}
    names = {split_file_name(split, n, count) for split, count in promised for n in range(count)}
    for name in sorted(names - {file.name for file in files}):
        yield VqtokError(f"{files[0].parent / name}: is missing. Copy or export it again.")


def export_folder(path: Location) -> Location:
    """The export that `path` is part of, which may hold its model. Otherwise `path` itself."""
    whole = path if isinstance(path, Url) else path.absolute()
    data = whole.parent if _SPLIT_FILE.fullmatch(whole.name) else whole
    return data.parent if data.name == DATA_FOLDER and not Collection.read(data) else path


def read_export(path: Location) -> ExportFile:
    if (file := ExportFile.read(path)) is None:
        raise VqtokError(
            f"{path}: does not record a model, as vqtok's own exports do. Export its pack again, "
            "or give its tokens to Tokenizer.decode_batch."
        )
    return file


@contextmanager
def _opened(path: Location) -> Iterator[Any]:
    require_extra("parquet", f"{path}: parquet", "pyarrow")
    import pyarrow.parquet

    with (
        reading(path),
        RemoteFile(path, stat(path).size) if isinstance(path, Url) else path.open("rb") as source,
        _blaming(path),
    ):
        yield pyarrow.parquet.ParquetFile(source, page_checksum_verification=True)


@contextmanager
def _blaming(path: Location) -> Iterator[None]:
    """Another program may have rewritten its columns in any way."""
    import pyarrow as pa

    try:
        yield
    except (
        pa.ArrowException,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        raise damaged(path, cause_of(error)) from error
