"""Which fields are the caption, the label and the split: by their usual names, or as named."""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from vqtok.errors import UsageError, VqtokError
from vqtok.sources.labels import label_in
from vqtok.sources.sample import Row
from vqtok.sources.selection import Selection
from vqtok.storage.names import stem_of
from vqtok.tokens.captions import CAPTION_FILES
from vqtok.tokens.splits import split_named

_LABEL_FILES = ("cls", "cls2")
# What WebDataset decodes as text or numbers.
_TEXT_FILES = {*CAPTION_FILES, *_LABEL_FILES, "json", "jsn", "transcript", "index", "inx", "id"}
_USUAL_COLUMNS = {
    "caption": ("text", "txt", "caption", "captions", "prompt"),
    "label": ("label", "labels", "cls", "class"),
    "split": ("split",),
}

Cells = Mapping[str, Any]


class Field(NamedTuple):
    """A column or a file, or a `key` within its records or its JSON. a.b is a's key b."""

    name: str
    column: str
    key: str = ""

    def value(self, cells: Cells) -> Any:
        value = cells.get(self.column)
        if self.key and isinstance(value, str) and self.key in (value := _parsed(value)):
            return value[self.key]
        for key in self.key.split(".") if self.key else ():
            if isinstance(value, list):
                value = [one.get(key) for one in value if isinstance(one, dict)]
            else:
                value = value.get(key) if isinstance(value, dict) else None
        return value


class Columns(NamedTuple):
    caption: Field | None = None
    label: Field | None = None
    split: Field | None = None
    stored: tuple[Field, ...] = ()
    document: str | None = None  # JSON whose every key is stored
    classes: Sequence[str] = ()  # the names that the table declares for its labels

    @property
    def used(self) -> list[str]:
        fields = filter(None, (self.caption, self.label, self.split, *self.stored))
        names = [*(field.column for field in fields), *filter(None, [self.document])]
        return list(dict.fromkeys(names))

    def left_out(self, names: Iterable[str]) -> Iterator[str]:
        """Those that are not taken whole."""
        fields = filter(None, (self.caption, self.label, self.split, *self.stored))
        whole = {self.document, *(field.column for field in fields if not field.key)}
        return (name for name in names if name not in whole)

    def row(self, cells: Cells, place: str) -> Row:
        caption, label, split = (
            f and f.value(cells) for f in (self.caption, self.label, self.split)
        )
        captions = caption if isinstance(caption, list) else [caption]
        if self.caption and (keys := next((list(c) for c in captions if isinstance(c, dict)), [])):
            raise UsageError(
                f"{place}: its {self.caption.name} holds records with {', '.join(keys)}, and not "
                f"text. Name one of those, as in `caption_field='{self.caption.name}.{keys[0]}'`."
            )
        label = None if isinstance(label, list | dict) else label_in(label)
        if self.classes and isinstance(label, int):
            if label >= len(self.classes):
                raise VqtokError(
                    f"{place}: has the label {label}, but there are only {len(self.classes)} "
                    "classes. Correct it."
                )
            label = self.classes[label]
        values = _parsed(cells[self.document]) if self.document else {}
        values |= {field.name: field.value(cells) for field in self.stored}
        return Row(
            tuple(filter(None, map(text_of, captions))),
            label,
            split_named(text_of(split)) or None,
            {name: text for name, value in values.items() if (text := text_of(value))},
        )


def table_columns(place: str, names: Collection[str], selection: Selection) -> Columns:
    def column(role: str, named: str | None) -> Field | None:
        usual = [name for name in names if spelled(name) in _USUAL_COLUMNS[role]]
        return column_named(named or only_one(place, role, usual), names)

    if selection.reads == "pictures":
        return Columns()
    split = column("split", selection.split_field)
    if selection.reads == "splits":
        return Columns(split=split)
    caption = column("caption", selection.caption_field)
    asked = list(selection.stored_fields)
    if "all" in asked:
        asked += [name for name in names if name not in ("json", caption and caption.name)]
    stored = dict.fromkeys(filter(None, (column_named(name, names) for name in asked)))
    return Columns(caption, column("label", selection.label_field), split, tuple(stored))


@lru_cache(maxsize=64)
def file_columns(files: tuple[str, ...], selection: Selection) -> Columns:
    """For the files beside a picture, by their fields."""

    def file(named: str | None, usual: Sequence[str] = ()) -> Field | None:
        return file_named(named or next((field for field in usual if field in files), None), files)

    if selection.reads == "pictures":
        return Columns()
    split = file(selection.split_field)
    if selection.reads == "splits":
        return Columns(split=split)
    caption, document = file(selection.caption_field, CAPTION_FILES), _document(files)
    asked = [document if name == "json" else name for name in selection.stored_fields]
    if takes_all := "all" in asked:
        asked += [f for f in files if is_text(f) and f not in (document, caption and caption.name)]
    stored = tuple(dict.fromkeys(filter(None, (file(name) for name in asked if name != "all"))))
    label = file(selection.label_field, _LABEL_FILES)
    return Columns(caption, label, split, stored, document if takes_all else None)


def column_named(named: str | None, names: Collection[str]) -> Field | None:
    """In any letter case."""
    for column, key in ((named, ""), named.partition(".")[::2]) if named else ():
        if found := [name for name in names if spelled(name) == spelled(column)]:
            column = column if column in found else found[0]
            return Field(f"{column}.{key}" if key else column, column, key)
    return None


def file_named(named: str | None, files: Collection[str]) -> Field | None:
    """What is not a file of its own may be a key of the picture's JSON."""
    if not named:
        return None
    wanted = named.lower().lstrip(".")
    if found := wanted if wanted in files else next((f for f in files if stem_of(f) == wanted), ""):
        return Field(found, found)
    return Field(named, document, named) if (document := _document(files)) else None


def only_one(place: str, role: str, candidates: Sequence[str]) -> str | None:
    if len(candidates) > 1:
        raise UsageError(
            f"{place}: the {role} could be in {' or '.join(candidates)}. "
            f"Say which, as in `{role}_field={candidates[0]!r}`."
        )
    return candidates[0] if candidates else None


def spelled(name: str) -> str:
    """As a program would name the column that a person headed 'File Name'."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def is_text(name: str) -> bool:
    return name.lower().removesuffix(".gz").rpartition(".")[2] in _TEXT_FILES


def text_of(value: Any) -> str:
    if isinstance(value, float) and math.isnan(value):  # how pandas writes a missing text
        return ""
    if value is None or isinstance(value, str):
        return (value or "").replace("\r\n", "\n").strip()
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _document(files: Collection[str]) -> str | None:
    return min((f for f in files if f.rpartition(".")[2] == "json"), key=len, default=None)


def _parsed(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    return {}
