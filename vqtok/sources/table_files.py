"""The rows of a table of annotations: CSV or TSV, JSON lines, or COCO's captions."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from itertools import islice, product
from typing import IO, Any

from vqtok.errors import VqtokError, cause_of
from vqtok.sources.columns import column_named, spelled
from vqtok.storage.names import suffix_of

# The first is Hugging Face's convention, by which a row may name several pictures.
_FILE_COLUMNS = (
    r"(\w*_)?file_names?",
    r"filename|(image|img|file)(_?(path|name|file))?|path",
    r"(image|img)_?id",
)
# A spreadsheet may have a title above its header.
_HEADER_LINES = 20

Rows = Iterator[dict[str, Any]]


def read_rows(file: IO[bytes], place: str, image_field: str | None) -> Rows:
    text, suffix = io.TextIOWrapper(file, "utf-8-sig", newline=""), suffix_of(place)
    try:
        if suffix == ".json":
            yield from _coco_rows(text, place)
        elif suffix in (".jsonl", ".ndjson"):
            yield from _json_rows(text, place)
        else:
            yield from _csv_rows(text, place, image_field)
    except UnicodeDecodeError:
        raise VqtokError(
            f"{place}: is not UTF-8 text. Save it as UTF-8 CSV or JSON lines."
        ) from None


def picture_columns(names: Collection[str], image_field: str | None) -> list[str]:
    """The columns that say which picture a row is about."""
    if named := column_named(image_field, names):
        return [named.column]
    for pattern in _FILE_COLUMNS:
        if found := [name for name in names if re.fullmatch(pattern, spelled(name))]:
            return found
    return []


def _coco_rows(text: IO[str], place: str) -> Rows:
    try:
        document = json.loads(text.read())
        images = {image["id"]: image for image in document["images"]}
        rows = [
            {**images[note["image_id"]], "caption": note["caption"]}
            for note in document["annotations"]
        ]
    except UnicodeDecodeError:
        raise
    except (ValueError, RecursionError, LookupError, TypeError):
        raise VqtokError(
            f"{place}: is not JSON with COCO's images and their captions under annotations. "
            "Save other tables as .csv, or with one object a line as .jsonl."
        ) from None
    return iter(rows)


def _json_rows(lines: IO[str], place: str) -> Rows:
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


def _csv_rows(text: IO[str], place: str, image_field: str | None) -> Rows:
    skipped, delimiter = _find_header(text, image_field)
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
                f"{csv.field_size_limit():,} characters. Close its quotes, or use JSON lines."
            ) from None
        raise VqtokError(
            f"{place}: line {skipped + reader.line_num:,} cannot be read ({cause_of(error)}). "
            f"Put double quotes around any text that holds a {delimiter!r} or a quote."
        ) from None


def _find_header(text: IO[str], image_field: str | None) -> tuple[int, str]:
    """How many lines precede the one that names the pictures' column, and its delimiter."""
    lines = [text.readline(1 << 16) for _ in range(_HEADER_LINES)]
    patterns = [*([re.escape(spelled(image_field))] if image_field else []), *_FILE_COLUMNS]
    for pattern, (number, line), delimiter in product(patterns, enumerate(lines), ",;\t|"):
        if any(re.fullmatch(pattern, spelled(n.strip().strip('"'))) for n in line.split(delimiter)):
            return number, delimiter
    return 0, max(",;\t|", key=lines[0].count)  # so that the error can list the headings
