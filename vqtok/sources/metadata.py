"""The table of a Hugging Face image folder: metadata.jsonl, .csv or .parquet."""

import csv
import io
import json
import posixpath
import sqlite3
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice, product
from typing import IO, Any

from vqtok.errors import VqtokError, cause_of, reading
from vqtok.sources import fields, parquet
from vqtok.sources.columns import Columns, named_like
from vqtok.sources.sample import Context, NoPictures, Sample, Selection, suffix_of

TABLE_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_FILE_COLUMNS = (r"(\w*_)?file_names?", r"filename|(image|img|file)(_?(path|name))?|path")
# A spreadsheet may have a title above its header.
_HEADER_LINES = 20

Cells = dict[str, Any]


class DamagedTable(VqtokError):
    """It ends the job, since going on would store pictures without their captions."""


class MetadataTable:
    """Rows by file name. They are kept in a temporary database, so memory stays bounded."""

    def __init__(self, file: IO[bytes], place: str, context: Context) -> None:
        self._account = context.account
        self._rows = sqlite3.connect("", check_same_thread=False)
        self._rows.execute("create table rows (name blob primary key, cells text, used default 0)")
        self._classes: dict[str, list[str]] = {}
        self._names: dict[str, None] = {}
        self._count = 0
        self._image_field = context.selection.image_field
        self.chooses = False  # whether --image-field names one of its columns of files
        try:
            with reading(place):
                rows = self._keyed(self._read(file, place))
                self._rows.executemany("insert or ignore into rows values (?, ?, 0)", rows)
            if not self._rows.total_changes:
                raise NoPictures(
                    f"{place}: no row has a file_name, so it describes no picture. "
                    "Head that column file_name, or rename the table."
                )
            names = self._names if context.selection.fields else {}
            self._columns = Columns.choose(place, names, context.selection, list(self._classes))
        except BaseException as error:
            self._rows.close()
            if type(error) is VqtokError:
                raise DamagedTable(error) from error
            raise
        self._class_names = parquet.declare(self._classes, self._columns, context)
        self._account.field_files += 1

    def describe(self, sample: Sample, relative: str) -> Sample:
        """`sample` with its row. `relative` is its path from the table's folder."""
        key = (_key(relative),)
        found = self._rows.execute("select cells from rows where name = ?", key).fetchone()
        if found is None:
            self._account.without_row += 1
            return sample._replace(label=None) if self._columns.label else sample
        self._rows.execute("update rows set used = 1 where name = ?", key)
        row = self._columns.row(json.loads(found[0]))
        label = parquet.named(row.label, self._class_names) if self._columns.label else sample.label
        return sample._replace(fields=row.fields, label=label, split=sample.split or row.split)

    def lists(self, relative: str) -> bool:
        found = self._rows.execute("select 1 from rows where name = ?", (_key(relative),))
        return found.fetchone() is not None

    def close(self) -> None:
        rows, used = self._rows.execute("select count(*), total(used) from rows").fetchone()
        self._rows.close()
        counts = {"row without a picture": rows - int(used), "repeated row": self._count - rows}
        self._account.passed_over.update({kind: count for kind, count in counts.items() if count})

    def _read(self, file: IO[bytes], place: str) -> Iterator[Cells]:
        if suffix_of(place) == ".parquet":
            with parquet.opened(file, place) as table:
                self._classes = parquet.class_names(table)
                yield from parquet.rows(table, parquet.text_columns(table))
            return
        parse = _csv_rows if suffix_of(place) == ".csv" else _json_rows
        try:
            yield from parse(io.TextIOWrapper(file, "utf-8-sig", newline=""), place)
        except UnicodeDecodeError:
            raise VqtokError(f"{place}: is not UTF-8 text. Save it as UTF-8.") from None

    def _keyed(self, rows: Iterable[Cells]) -> Iterator[tuple[bytes, str]]:
        headings: tuple[str, ...] = ()
        columns: list[str] = []
        for cells in rows:
            if headings != tuple(cells):
                headings, columns = tuple(cells), named_like(cells, _FILE_COLUMNS)
                self._names |= dict.fromkeys(name for name in cells if name not in columns)
            listed = {column: cells.pop(column) for column in columns}
            self.chooses |= self._image_field in listed
            values = [listed.get(self._image_field or "")] if self.chooses else listed.values()
            files = [f for v in values for f in (v if isinstance(v, list) else [v]) if f]
            if not files:
                self._account.passed_over["row without a picture"] += 1
            for file in files:
                self._count += 1
                yield _key(str(file).strip()), json.dumps(cells, default=str)


def is_chosen(relative: str, table: MetadataTable | None, selection: Selection) -> bool:
    """By the column of its table that --image-field names, or else by its own name."""
    return (
        table.lists(relative) if table and table.chooses else fields.is_chosen(relative, selection)
    )


def _key(name: str) -> bytes:
    # Windows writes backslashes, and macOS decomposes the accents in file names.
    path = posixpath.normpath(name.replace("\\", "/"))
    return unicodedata.normalize("NFC", path).encode(errors="surrogatepass")


def _json_rows(lines: IO[str], place: str) -> Iterator[Cells]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            cells = json.loads(line.lstrip("\ufeff"))
            if not isinstance(cells, dict):
                raise ValueError("it is a value of another kind")
        except (ValueError, RecursionError) as error:
            raise VqtokError(
                f"{place}: line {number:,} is not a JSON object "
                f"({getattr(error, 'msg', error)}). Write one whole object on each line."
            ) from None
        yield cells


def _csv_rows(text: IO[str], place: str) -> Iterator[Cells]:
    if (found := _find_header(text)) is None:
        return
    skipped, delimiter = found
    text.seek(0)
    reader = csv.reader(
        islice(text, skipped, None), delimiter=delimiter, strict=True, skipinitialspace=True
    )
    try:
        header = [name.strip() for name in next(reader, [])]
        named = [name for name in header if name]
        if len(set(named)) < len(named):
            raise csv.Error("two columns have the same heading")
        width = max((n + 1 for n, name in enumerate(header) if name), default=0)
        for cells in reader:
            if any(map(str.strip, cells[width:])):
                raise csv.Error(f"it has more cells than the header's {width}")
            if any(map(str.strip, cells)):
                yield {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        if "field limit" in str(error):
            raise VqtokError(
                f"{place}: line {skipped + reader.line_num:,} has a cell over the limit of "
                f"{csv.field_size_limit():,} characters. Close its quotes, or use metadata.jsonl."
            ) from None
        raise VqtokError(
            f"{place}: line {skipped + reader.line_num:,} cannot be read ({cause_of(error)}). "
            f"Put double quotes around any text that holds a {delimiter!r} or a quote."
        ) from None


def _find_header(text: IO[str]) -> tuple[int, str] | None:
    """How many lines precede the one that names the file column, and that line's delimiter."""
    lines = [text.readline(1 << 16) for _ in range(_HEADER_LINES)]
    for pattern, (number, line), delimiter in product(_FILE_COLUMNS, enumerate(lines), ",;\t|"):
        if named_like([name.strip().strip('"') for name in line.split(delimiter)], [pattern]):
            return number, delimiter
    return None
