"""Joining tables of annotations to pictures, in a temporary database that keeps memory bounded."""

import json
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import IO, Any, Literal

from vqtok.errors import UsageError, VqtokError, reading, temporary_space
from vqtok.sources import arrow, table_files
from vqtok.sources.columns import Columns, column_named, only_one, table_columns
from vqtok.sources.names import PICTURE_SUFFIXES, container_suffix
from vqtok.sources.sample import Account, Row, mention
from vqtok.sources.selection import Selection
from vqtok.storage.locations import open_file
from vqtok.storage.names import stem_of, suffix_of

# A row matches the picture at its path from the table's folder, or else the one whose path ends
# in it, or else the one with its stem.
_EXACT, _ENDING, _STEM = range(3)
_SCHEMA = """
pragma journal_mode = off;
create table rows (tab, path, stem, is_bare, cells);
create table keys (tab, rank, key, picture);
create table matches (picture, tab, row);
create index by_key on keys (tab, rank, key);
create index by_picture on matches (picture, tab);
create index by_row on matches (row);
create index by_table on rows (tab);
"""
_UNMATCHED = "r.tab = :tab and not exists (select 1 from matches where row = r.rowid)"

_FREE = "not exists (select 1 from matches m where m.picture = k.picture and m.tab = :tab)"

Origin = Literal["stated", "found", "above"]


class DamagedTable(VqtokError):
    """It ends the job, since going on would store pictures without their captions."""


@dataclass
class Table:
    """A stated table reaches every picture, and one that was found those under its folder.

    One that lies above pictures named one by one may well not be about them.
    """

    number: int
    place: str
    origin: Origin
    names: dict[str, None] = field(default_factory=dict)  # of its columns
    columns: Columns = field(default_factory=Columns)
    picture_column: str = ""
    names_image_field: bool = False
    # How many parts its paths have, and whether they end in a picture's extension.
    shapes: set[tuple[int, bool]] = field(default_factory=set)
    unmatched: int = 0

    def __post_init__(self) -> None:
        self.folder = location(self.place).rpartition("/")[0] + "/"


class Tables:
    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._by_place: dict[str, Table] = {}
        self.stated: list[Table] = []
        self._found: dict[str, Table] = {}  # by folder
        self._database: Any = None

    def close(self) -> None:
        if self._database:
            self._database.close()

    def at(self, place: str) -> Table | None:
        return self._by_place.get(location(place)) if self._by_place else None

    def add(self, place: str, origin: Origin, file: IO[bytes] | None = None) -> Table:
        table = Table(len(self._by_place), place, origin)
        if origin != "stated" and (other := self._found.get(table.folder)):
            raise DamagedTable(f"{place}: is a second table beside {other.place}. Keep only one.")
        try:
            with ExitStack() as stack:
                self._load(table, stack, file)
        except UsageError:
            raise
        except VqtokError as error:
            raise DamagedTable(error) from error
        self._by_place[location(place)] = table
        if origin == "stated":
            self.stated.append(table)
        else:
            self._found[table.folder] = table
        return table

    def over(self, place: str) -> list[Table]:
        """Those that reach a picture: the stated ones, and the nearest that was found."""
        folder = location(place) if self._found else ""
        while "/" in folder:
            folder = folder.rpartition("/")[0]
            if table := self._found.get(folder + "/"):
                return [*self.stated, table]
        return self.stated

    def join(self, tables: Sequence[Table], pictures: Iterable[str]) -> None:
        """`pictures` are the places of all that these tables reach."""
        numbers, reached = {table.number for table in tables}, set()
        for place in pictures:
            path = location(place)
            for table in (table for table in self.over(place) if table.number in numbers):
                reached.add(table.number)
                keys = [
                    (table.number, rank, _blob(k), _blob(path)) for rank, k in _keys(table, path)
                ]
                self._run(table, "insert into keys values (?, ?, ?, ?)", keys)
        for table in tables:
            self._match(table, is_needed=table.origin == "stated" or table.number in reached)

    def rows(self, tables: list[Table], place: str) -> tuple[Row, ...]:
        return tuple(
            table.columns.row(json.loads(cells), f"{place}, in {table.place}")
            for table in tables
            for cells in self.cells(table, place)
        )

    def cells(self, table: Table, place: str) -> list[str]:
        """The JSON of each row that matches the picture."""
        query = "select cells from matches m join rows r on r.rowid = row"
        query += " where picture = ? and m.tab = ? order by row"
        return [c for (c,) in self._database.execute(query, (_blob(location(place)), table.number))]

    def count(self, table: Table, account: Account) -> None:
        account.field_files += 1
        account.passed_over["row without a picture"] += table.unmatched
        account.declared_classes |= dict.fromkeys(table.columns.classes)
        mention(account.left_out, table.columns.left_out(table.names))

    def _load(self, table: Table, stack: ExitStack, file: IO[bytes] | None) -> None:
        place, selection, parquet = table.place, self._selection, None
        if suffix_of(place) == ".parquet":
            parquet = stack.enter_context(arrow.opened(place, file))
            rows = parquet.rows(parquet.texts)
        else:
            stack.enter_context(reading(place))
            file = file or stack.enter_context(open_file(place))
            rows = table_files.read_rows(file, place, selection.image_field)
        self._run(table, "insert into rows values (?, ?, ?, ?, ?)", self._keyed(table, rows))
        if not table.shapes and table.origin != "above":
            found = f"its headings: {', '.join(table.names):.200}" if table.names else "it has none"
            raise VqtokError(
                f"{place}: no row names a picture ({found}). "
                f"Head that column file_name, {_ways_out(table)}"
            )
        table.columns = (
            parquet.columns(selection, table.names)
            if parquet
            else table_columns(place, table.names, selection)
        )

    def _keyed(self, table: Table, rows: table_files.Rows) -> Iterator[tuple[Any, ...]]:
        headings: tuple[str, ...] = ()
        columns: list[str] = []
        named = self._selection.image_field
        for cells in rows:
            if headings != tuple(cells):
                headings, columns = tuple(cells), table_files.picture_columns(cells, named)
                table.names |= dict.fromkeys(name for name in cells if name not in columns)
                table.names_image_field |= column_named(named, columns) is not None
                table.picture_column = table.picture_column or next(iter(columns), "")
            listed = [cells.pop(column) for column in columns]
            files = [f for v in listed for f in (v if isinstance(v, list) else [v])]
            paths = [path for file in files if file is not None and (path := str(file).strip())]
            table.unmatched += not paths
            for path in map(_normal, paths):
                if path.startswith(("../", "/")):
                    path = posixpath.normpath(posixpath.join(table.folder, path))
                if re.fullmatch(r"\d([.,]\d+)?E\+\d+", path):
                    raise VqtokError(
                        f"{table.place}: {path} is a name that a spreadsheet has rounded. Import "
                        "that column as text, and save the table again."
                    )
                has_suffix = suffix_of(path) in PICTURE_SUFFIXES
                table.shapes.add((path.count("/") + 1, has_suffix))
                text = json.dumps(cells, default=str)
                yield table.number, _blob(path), _blob(_stem(path)), "/" not in path, text

    def _match(self, table: Table, *, is_needed: bool) -> None:
        def run(query: str, rank: int = 0) -> list[Any]:
            return self._run(table, query, {"tab": table.number, "rank": rank})

        joined = "from rows r join keys k on k.tab = r.tab and rank = :rank and key ="
        add = "insert into matches select picture, r.tab, r.rowid"
        repeated = "select key from keys where tab = :tab and rank = :rank group by key"
        repeated += " having count(*) > 1"
        for rank in (_EXACT, _ENDING):
            unclear = f"select path from rows r where {_UNMATCHED} and path in ({repeated}) limit 1"
            for (path,) in run(unclear, rank):
                query = "select picture from keys where tab = ? and rank = ? and key = ? limit 2"
                found = self._run(table, query, (table.number, rank, path))
                raise UsageError(
                    f"{table.place}: its row for {_text(path)} fits both "
                    f"{' and '.join(os.path.relpath(_text(picture)) for (picture,) in found)}. "
                    "Write more of each path in the table, or give only its own pictures."
                )
            run(f"{add} {joined} path where {_UNMATCHED} and {_FREE}", rank)
        # Once some paths fit, one that does not is no reason to try its file name elsewhere.
        matched = "select 1 from matches where tab = :tab limit 1"
        rivals = "select stem from rows where tab = :tab group by stem"
        rivals += " having count(distinct path) > 1"
        run(
            f"{add} {joined} stem where {_UNMATCHED} and stem not in ({repeated})"
            f" and stem not in ({rivals}) and {'is_bare' if run(matched) else 'true'}"
            f" and {_FREE}",
            _STEM,
        )
        table.unmatched += run(f"select count(*) from rows r where {_UNMATCHED}")[0][0]
        if table.origin == "found" and not table.names_image_field:
            self._check_one_picture(table)
        run("delete from keys where tab = :tab")
        if is_needed and table.origin != "above" and not run(matched):
            ((path,),) = run("select path from rows where tab = :tab limit 1")
            raise UsageError(
                f"{table.place}: none of its rows matches a picture; one names {_text(path)}. "
                f"Check the inputs, {_ways_out(table)}"
            )

    def _check_one_picture(self, table: Table) -> None:
        """An image folder's row may name a second picture, such as a mask, that is no sample."""
        query = "select path, cells from rows where tab = ? limit 1"
        ((path, cells),) = self._run(table, query, (table.number,))
        query = "select 1 from keys where tab = ? and rank = ? and key = ? and key != ?"
        others = [
            name
            for name, cell in json.loads(cells).items()
            if self._run(table, query, (table.number, _EXACT, _blob(_normal(str(cell))), path))
        ]
        only_one(table.place, "image", [table.picture_column, *others])

    def _run(self, table: Table, query: str, values: Any) -> list[Any]:
        try:
            import sqlite3
        except ImportError:
            raise DamagedTable(
                f"{table.place}: tables need the sqlite3 module, which this Python was built "
                "without. Use another Python."
            ) from None
        with temporary_space(table.place, sqlite3.OperationalError):
            if self._database is None:
                self._database = sqlite3.connect("", check_same_thread=False)
                self._database.executescript(_SCHEMA)
            is_one = isinstance(values, dict | tuple)
            run = self._database.execute if is_one else self._database.executemany
            return run(query, values).fetchall()


def location(place: str) -> str:
    return _normal(os.path.abspath(place))


def _normal(path: str) -> str:
    """Windows writes backslashes, and macOS decomposes the accents in file names."""
    return unicodedata.normalize("NFC", posixpath.normpath(path.replace("\\", "/")))


def _keys(table: Table, path: str) -> set[tuple[int, str]]:
    """The ways in which this table could name a picture. A zip may go by its name or its stem."""
    *folders, name = path.split("/")
    unpacked = [folder.removesuffix(container_suffix(folder)) for folder in folders]
    keys = {(_EXACT, path.removeprefix(table.folder))}
    if table.origin == "above":
        return keys
    for (depth, has_suffix), parts in ((s, p) for s in table.shapes for p in (folders, unpacked)):
        for last in {name, name if has_suffix else stem_of(name)}:
            keys.add((_ENDING, "/".join([*parts, last][-depth:])))
    return keys | {(_STEM, _stem(path))}


def _stem(path: str) -> str:
    """A spreadsheet takes 007 for a number, and writes it as 7 or 7.0."""
    name = path.rpartition("/")[2].casefold()
    stem = stem_of(name) if suffix_of(name) in PICTURE_SUFFIXES else name
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", stem)


def _ways_out(table: Table) -> str:
    ignore = (
        "pass `tables='none'`" if table.origin == "found" else "give `tables` without it, or none"
    )
    return f"or name the column of pictures with `image_field`. To leave it unread, {ignore}."


def _blob(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _text(blob: bytes) -> str:
    return blob.decode(errors="surrogatepass")
