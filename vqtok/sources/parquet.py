"""Parquet, as Hugging Face's datasets library and img2dataset write it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import IO, Any

from vqtok.errors import VqtokError, cause_of, reading, require_extra
from vqtok.sources.columns import Columns, one_of
from vqtok.sources.labels import Label
from vqtok.sources.sample import Content, Context, NoPictures, Sample, Selection, Span, stem_of

_BATCH_BYTES = 8 << 20
_MOST_BATCH_ROWS = 256
_PICTURE_COLUMNS = ("jpg", "jpeg", "png", "webp", "image", "img", "image_bytes", "bytes")


def samples(path: str, context: Context) -> Iterator[Sample]:
    if find_spec("pyarrow") is None and os.path.exists(stem_of(path) + ".tar"):
        raise NoPictures(f"{path}: is the table of the tar beside it. Give that tar.")
    with reading(path), _on_disk(path) as table:
        selection = context.selection
        candidates = _picture_columns(table)
        if not candidates and (nested := set(table.schema_arrow.names) - set(text_columns(table))):
            raise VqtokError(
                f"{path}: its column {min(nested)} holds lists or records of files, which are not "
                "read. Give each picture a row of its own."
            )
        if not candidates:
            raise NoPictures(
                f"{path}: has no column of pictures, only {', '.join(table.schema_arrow.names)}. "
                "Download them first, for example with img2dataset."
            )
        picture = _chosen(path, candidates, selection)
        assert picture
        texts = text_columns(table) if selection.fields else []
        columns, classes = Columns(None, None), {}
        if selection.fields:
            classes = class_names(table)
            columns = Columns.choose(path, texts, selection, list(classes))
        names = declare(classes, columns, context)
        unread = len(table.schema_arrow.names) - len(texts) - 1
        if unread and selection.fields:
            context.account.passed_over["binary column"] += unread
        stems: set[int] = set()
        for number, cells in enumerate(rows(table, [picture, *texts])):
            content, name = _picture_in(cells.pop(picture), path)
            if content is None:
                context.account.passed_over["row without a picture"] += 1
                continue
            if len(candidates) > 1:
                context.account.picture_fields[picture] += 1
            name = _distinct(name or str(cells.get("key") or ""), number, stems)
            row = columns.row(cells)
            yield Sample(
                context.prefix + name,
                content.path if isinstance(content, Span) else f"{path}[{number}]",
                content,
                row.fields,
                label=named(row.label, names),
                split=context.position.split or row.split,
                shares_stem="." in stem_of(name),
                problem=undeclared(row.label, names, f"{path}[{number}]"),
            )


def files_named_in(path: str, selection: Selection) -> Iterator[str]:
    """The pictures that it holds only by their paths. Whatever is wrong, `samples` will say."""
    with suppress(VqtokError, OSError), _on_disk(path) as table:
        picture = _chosen(path, _picture_columns(table), selection)
        if not (picture and _may_lack_bytes(table, picture)):
            return
        for cells in rows(table, [picture]):
            if isinstance(content := _picture_in(cells[picture], path)[0], Span):
                yield content.path


def _may_lack_bytes(table: Any, column: str) -> bool:
    """By the footer, so that a table which holds its pictures is not read twice."""
    leaves = [table.schema.column(number).path for number in range(len(table.schema))]
    if f"{column}.path" not in leaves:
        return False
    leaf, groups = leaves.index(f"{column}.bytes"), range(table.num_row_groups)
    chunks = [table.metadata.row_group(group).column(leaf) for group in groups]
    return any(not chunk.statistics or chunk.statistics.null_count != 0 for chunk in chunks)


@contextmanager
def _on_disk(path: str) -> Iterator[Any]:
    """Through Python's files, each large page would be read into fresh memory, which is slow."""
    open(path, "rb").close()  # for the system's own words on why it cannot be read
    with _pyarrow_for(path).OSFile(os.fsencode(path)) as file, opened(file, path) as table:
        yield table


def _pyarrow_for(place: str) -> Any:
    require_extra("parquet", f"{place}: parquet", "pyarrow")
    import pyarrow.parquet

    return pyarrow


@contextmanager
def opened(file: IO[bytes], place: str) -> Iterator[Any]:
    pyarrow = _pyarrow_for(place)
    try:
        # Buffered, or each row group's column would be read whole.
        yield pyarrow.parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise VqtokError(
            f"{place}: not a complete or valid parquet file ({cause_of(error)}). Download it again."
        ) from error


def rows(table: Any, columns: list[str]) -> Iterator[dict[str, Any]]:
    for group in range(table.num_row_groups):  # one at a time, or pyarrow keeps what it has read
        sizes = table.metadata.row_group(group)
        count = _BATCH_BYTES * sizes.num_rows // max(1, sizes.total_byte_size)
        count = min(max(1, count), _MOST_BATCH_ROWS)
        for batch in table.iter_batches(count, [group], columns, use_threads=False):
            yield from batch.to_pylist()


def text_columns(table: Any) -> list[str]:
    return [column.name for column in table.schema_arrow if not _holds_bytes(column.type)]


def class_names(table: Any) -> dict[str, list[str]]:
    """For each of Hugging Face's ClassLabel columns."""
    with suppress(TypeError, KeyError, ValueError, AttributeError):
        features = json.loads(table.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        return {
            column: list(map(str, feature["names"]))
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}


def declare(classes: dict[str, list[str]], columns: Columns, context: Context) -> list[str]:
    """The label column's class names, which the job then keeps in their order."""
    names = classes.get(columns.label or "", [])
    if len(set(names)) < len(names):  # ImageNet has two cranes
        names = [f"{name} ({n})" if name in names[:n] else name for n, name in enumerate(names)]
    context.account.declared_classes |= dict.fromkeys(names)
    return names


def named(label: Label, names: list[str]) -> Label:
    return names[label] if isinstance(label, int) and label < len(names) else label


def undeclared(label: Label, names: list[str], place: str) -> str:
    if not (names and isinstance(label, int) and label >= len(names)):
        return ""
    return f"{place}: has the label {label}, but there are only {len(names)} classes. Correct it."


def _picture_columns(table: Any) -> dict[str, bool]:
    """Columns that could hold pictures, and whether each says that it does."""
    from pyarrow import types

    found = {}
    for column in table.schema_arrow:
        if types.is_struct(column.type) and any(
            part.name == "bytes" and (types.is_null(part.type) or _holds_bytes(part.type))
            for part in column.type
        ):
            found[column.name] = True
        elif _holds_bytes(column.type) and not column.type.num_fields:
            found[column.name] = column.name.lower() in _PICTURE_COLUMNS
    return found


def _chosen(path: str, candidates: dict[str, bool], selection: Selection) -> str | None:
    likely = [name for name in candidates if candidates[name]] or list(candidates)
    return one_of(path, "image", likely, selection.image_field, candidates)


def _holds_bytes(kind: Any) -> bool:
    if kind.num_fields:
        return any(_holds_bytes(kind.field(index).type) for index in range(kind.num_fields))
    return "binary" in str(kind)


def _picture_in(cell: Any, table: str) -> tuple[Content | None, str]:
    """A cell's picture and file name. A path is relative to the table."""
    if not isinstance(cell, dict):
        return cell or None, ""
    path = str(cell.get("path") or "")
    if cell["bytes"] or not path:
        return cell["bytes"] or None, path
    return Span(os.path.abspath(os.path.join(os.path.dirname(table), path.replace("\0", "")))), path


def _distinct(path: str, number: int, stems: set[int]) -> str:
    """The file name alone, since its folders were the author's. A repeat gets its row's number."""
    name = path.replace("\\", "/").rpartition("/")[2].replace("\0", "").lstrip(".")
    name = name or f"{number:06}"
    while (stem := hash(stem_of(name).casefold())) in stems:
        name = f"{number:06}-{name}"
    stems.add(stem)
    return name
