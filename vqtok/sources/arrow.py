"""Parquet and Arrow files, as Hugging Face's datasets library and img2dataset write them."""

import json
import os
import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from itertools import accumulate, pairwise
from typing import IO, Any

from vqtok.errors import UsageError, VqtokError, cause_of, reading, require_extra
from vqtok.sources.columns import Cells, Columns, column_named, only_one, spelled, table_columns
from vqtok.sources.sample import Account, ByteRange, NoPictures, Sample, mention
from vqtok.sources.selection import Selection
from vqtok.storage.locations import is_url, open_file
from vqtok.storage.names import stem_of, suffix_of

_BATCH_BYTES = 8 << 20
# Few, since a cell that rows repeat counts only once in the file's own sizes.
_MOST_BATCH_ROWS = 32
_PICTURE_COLUMNS = ("jpg", "jpeg", "png", "webp", "image", "images", "img", "image_bytes", "bytes")


class ArrowFile:
    def __init__(self, file: Any, place: str) -> None:
        import pyarrow.parquet

        self.place, self._parquet = place, None
        if suffix_of(place) == ".arrow":
            stream = pyarrow.ipc.open_stream(file)
            self.schema, self._batches = stream.schema, list(stream)  # mapped, and not yet read
            sizes = [batch.num_rows for batch in self._batches]
        else:
            # Buffered, or each row group's column would be read whole.
            self._parquet = pyarrow.parquet.ParquetFile(
                file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            self.schema, footer = self._parquet.schema_arrow, self._parquet.metadata
            sizes = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
        self.groups = [range(*ends) for ends in pairwise([0, *accumulate(sizes)])]  # of rows
        self.count = sum(sizes)
        self.texts = [column.name for column in self.schema if not _holds_bytes(column.type)]

    def rows(self, columns: Collection[str]) -> Iterator[dict[str, Any]]:
        return (row for group in range(len(self.groups)) for row in self.rows_of(group, columns))

    def rows_of(self, group: int, columns: Collection[str]) -> Iterator[dict[str, Any]]:
        for batch in self._read(group, list(dict.fromkeys(columns))):
            cells = zip(*map(_values, batch.columns), strict=True)
            yield from (dict(zip(batch.schema.names, row, strict=True)) for row in cells)

    def name_columns(self, column: str) -> list[str]:
        """The least that must be read to know the file names of the pictures in `column`."""
        if self._parquet is None:
            return [column]
        leaves = (self._parquet.schema.column(n).path for n in range(len(self._parquet.schema)))
        return [leaf for leaf in leaves if leaf.startswith(f"{column}.") and leaf.endswith(".path")]

    def columns(self, selection: Selection, names: Collection[str] | None = None) -> Columns:
        """With the class names of a Hugging Face ClassLabel."""
        columns = table_columns(self.place, self.texts if names is None else names, selection)
        with suppress(TypeError, KeyError, ValueError, AttributeError):
            features = json.loads(self.schema.metadata[b"huggingface"])["info"]["features"]
            classes: dict[str, None] = {}
            for n, name in enumerate(features[columns.label and columns.label.name]["names"]):
                classes[f"{name} ({n})" if str(name) in classes else str(name)] = None  # 2 cranes
            return columns._replace(classes=list(classes))
        return columns

    def picture_columns(self, named: str | None) -> tuple[str, int]:
        """The one to read, and how many there are."""
        kinds = {column.name: _element(column.type) for column in self.schema}
        images = [name for name, kind in kinds.items() if _is_image(kind)]
        binary = [
            name for name, kind in kinds.items() if "binary" in str(kind) and not kind.num_fields
        ]
        if not (found := images + binary):
            if nested := [name for name in kinds if name not in self.texts]:
                raise VqtokError(
                    f"{self.place}: its column {nested[0]} holds records of files, which are not "
                    "read. Give the pictures a column of their own."
                )
            raise NoPictures(
                f"{self.place}: has no column of pictures, only {', '.join(kinds)}. Download them "
                "first, for example with img2dataset, or join it to them with `tables`."
            )
        if named and not column_named(named, found):
            raise UsageError(
                f"{self.place}: has no image column '{named}', only {', '.join(found)}. "
                "Correct `image_field`."
            )
        likely = images + [name for name in binary if spelled(name) in _PICTURE_COLUMNS]
        chosen = column_named(named or only_one(self.place, "image", likely or found), found)
        assert chosen
        return chosen.column, len(found)

    def may_name_files(self, column: str) -> bool:
        """By the footer, so that a table which holds its pictures is not read twice."""
        if not _is_image(_element(self.schema.field(column).type)):
            return False
        if self._parquet is None:
            return True
        footer = self._parquet.metadata
        groups = map(footer.row_group, range(footer.num_row_groups))
        return any(
            not chunk.statistics or chunk.statistics.null_count != 0
            for group in groups
            for chunk in map(group.column, range(group.num_columns))
            if chunk.path_in_schema.startswith(f"{column}.")
            and chunk.path_in_schema.endswith(".bytes")
        )

    def _read(self, group: int, columns: list[str]) -> Iterator[Any]:
        """One group at a time, or pyarrow keeps what it has read."""
        if self._parquet is None:
            for start in range(0, len(self.groups[group]), _MOST_BATCH_ROWS):
                part = self._batches[group].select(columns).slice(start, _MOST_BATCH_ROWS)
                part.validate(full=True)  # a stream has no checksums
                yield part
            return
        sizes = self._parquet.metadata.row_group(group)
        count = _BATCH_BYTES * sizes.num_rows // max(1, sizes.total_byte_size)
        count = min(max(1, count), _MOST_BATCH_ROWS)
        yield from self._parquet.iter_batches(count, [group], columns, use_threads=False)


@contextmanager
def opened(place: str, file: IO[bytes] | None = None) -> Iterator[ArrowFile]:
    if find_spec("pyarrow") is None and os.path.exists(stem_of(place) + ".tar"):
        raise NoPictures(f"{place}: is the table of the tar beside it. Give that tar.")
    kind = suffix_of(place)[1:]
    require_extra("parquet", f"{place}: {kind}", "pyarrow")
    import pyarrow

    if file is None and is_url(place):
        file = open_file(place)
    elif file is None:
        with reading(place):
            open(place, "rb").close()  # for the system's own words on why it cannot be read
    try:
        # Through Python's files, each large page would be read into fresh memory, which is slow.
        open_native = pyarrow.memory_map if kind == "arrow" else pyarrow.OSFile
        with file or open_native(os.fsencode(place)) as source:
            yield ArrowFile(source, place)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise VqtokError(
            f"{place}: not a complete or valid {kind} file ({cause_of(error)}). Download it again."
        ) from error
    except (ValueError, OverflowError) as error:
        raise VqtokError(
            f"{place}: has a cell that cannot be read ({cause_of(error)}). Leave its column out "
            "of `fields`."
        ) from error


def samples(
    file: ArrowFile,
    selection: Selection,
    image_field: str | None,
    account: Account,
    wanted: Collection[int],
) -> Iterator[Sample]:
    """Those of the `wanted` rows, named within the file."""
    column, candidates = file.picture_columns(image_field)
    place, columns, stems = file.place, file.columns(selection), set[int]()
    account.declared_classes |= dict.fromkeys(columns.classes)
    mention(account.left_out, columns.left_out(n for n in file.schema.names if n != column))
    keys, last, has_pictures = (
        ["key"] if "key" in file.texts else [],
        max(wanted, default=-1),
        False,
    )
    for group, numbers in enumerate(file.groups):
        read = [column, *keys, *columns.used]
        if not any(number in wanted for number in numbers):
            read = [*file.name_columns(column), *keys]  # a name depends on those before it
        if numbers.start > last or not read:
            continue
        for number, cells in zip(
            range(numbers.start, last + 1), file.rows_of(group, read), strict=False
        ):
            found = _pictures_in(cells, column, place)
            key = str(cells.get("key") or "")
            named = [
                (content, _distinct_name(path or key, number, stems)) for content, path in found
            ]
            if number not in wanted:
                continue
            row, problem = None, ""
            try:
                row = columns.row(cells, f"{place}[{number}]")
            except UsageError:
                raise
            except VqtokError as error:
                problem = str(error)
            account.passed_over["row without a picture"] += not any(c for c, _ in named)
            for content, name in named:
                if content:
                    has_pictures = True
                    account.picture_fields.update([column] if candidates > 1 else [])
                    yield Sample(
                        name,
                        content.path if isinstance(content, ByteRange) else f"{place}[{number}]",
                        content,
                        row,
                        shares_stem="." in stem_of(name),
                        problem=problem,
                        try_again=isinstance(content, ByteRange),  # that file may change on its own
                        position=(0, number),
                    )
    if not file.count:
        raise NoPictures(f"{place}: holds no pictures. Leave it out.")
    if not has_pictures and len(wanted) == file.count:
        raise VqtokError(f"{place}: none of its rows has a picture. Download them again.")


def files_named_in(place: str, image_field: str | None) -> Iterator[str]:
    """The pictures that it holds only by their paths. Whatever is wrong, `samples` will say."""
    with suppress(VqtokError, NoPictures), opened(place) as file:
        column, _ = file.picture_columns(image_field)
        for cells in file.rows([column]) if file.may_name_files(column) else ():
            found = (content for content, _ in _pictures_in(cells, column, place))
            yield from (content.path for content in found if isinstance(content, ByteRange))


def _pictures_in(
    cells: Cells, column: str, table: str
) -> list[tuple[bytes | ByteRange | None, str]]:
    """A row's pictures, each with its file name if it has one. A path is relative to the table."""
    found: list[tuple[bytes | ByteRange | None, str]] = []
    for cell in value if isinstance(value := cells.get(column), list) else [value]:
        data, path = cell, ""
        if isinstance(cell, dict):
            data, path = cell.get("bytes"), str(cell.get("path") or "")
        if path and not data:
            data = ByteRange(_beside(table, path.replace("\0", "")))
        found.append((data, path))
    return found


def _beside(table: str, path: str) -> str:
    if not is_url(table):
        return os.path.abspath(os.path.join(os.path.dirname(table), path))
    scheme, _, rest = table.partition("://")
    return f"{scheme}://{posixpath.normpath(posixpath.join(posixpath.dirname(rest), path))}"


def _distinct_name(path: str, number: int, stems: set[int]) -> str:
    """The file name alone, since its folders were the author's. A repeat gets its row's number."""
    name = re.sub(r"(?s)^.*[/\\]", "", path).replace("\0", "")
    name = re.sub(r"^([A-Za-z]:|\.)+", "", name)  # D:x.png is on another of Windows's drives
    name = name or f"{number:06}"
    while (stem := hash(stem_of(name).casefold())) in stems:
        name = f"{number:06}-{name}"
    stems.add(stem)
    return name


def _values(column: Any) -> list[Any]:
    """Times go as text, since Python's own lack nanoseconds, and zones need tzdata."""
    import pyarrow

    if pyarrow.types.is_timestamp(column.type):
        zone = "Z" if column.type.tz else ""
        texts = column.cast(pyarrow.timestamp(column.type.unit)).cast("string").to_pylist()
        return [text and text + zone for text in texts]
    return (column.cast("string") if pyarrow.types.is_temporal(column.type) else column).to_pylist()


def _element(kind: Any) -> Any:
    return kind.value_type if "list" in str(kind).partition("<")[0] else kind


def _is_image(kind: Any) -> bool:
    """Hugging Face's: a record of bytes and a path."""
    parts = {part.name: part.type for part in kind} if str(kind).startswith("struct") else {}
    return "bytes" in parts and (str(parts["bytes"]) == "null" or _holds_bytes(parts["bytes"]))


def _holds_bytes(kind: Any) -> bool:
    if kind.num_fields:
        return any(_holds_bytes(kind.field(index).type) for index in range(kind.num_fields))
    return "binary" in str(kind)
