"""The one step from a picture's rows, files and path to its captions, label, split and fields."""

import json
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

from vqtok.errors import VqtokError
from vqtok.limits import MAX_TEXT_BYTES
from vqtok.sources.columns import file_columns, text_of
from vqtok.sources.labels import Label
from vqtok.sources.sample import FieldFile, Sample, load
from vqtok.sources.selection import Selection
from vqtok.tokens.captions import caption_in


class Annotation(NamedTuple):
    """`texts` has the first caption as `txt`, all of several as `captions`, and the fields."""

    texts: dict[str, str]
    label: Label = None
    split: str | None = None


def annotate(sample: Sample, selection: Selection) -> Annotation:
    """Joined tables come before the picture's own row or files, and those before its path."""
    rows, own = sample.joined_rows, sample.own_row
    if not (rows or own or sample.field_files):
        return Annotation({}, sample.label, sample.split)
    captions = list(dict.fromkeys(caption for row in rows for caption in row.captions))
    label = _agreed(sample, "label", {row.label for row in rows})
    split = _agreed(sample, "split", {row.split for row in rows})
    texts = {key: text for row in rows[::-1] for key, text in row.fields.items()}
    if sample.field_files:
        cells = {file.key: _read_text(file) for file in sample.field_files}
        own = file_columns(tuple(cells), selection).row(cells, sample.place)
    if own:
        captions, texts = captions or list(own.captions), own.fields | texts
        label, split = own.label if label is None else label, split or own.split
    first = captions[0] if captions else ""
    if texts.get("txt", first) != first:
        texts["original.txt"] = texts["txt"]
    if first or caption_in(texts):  # an empty one keeps a field from being taken for the caption
        texts["txt"] = first
    if len(captions) > 1:
        texts["captions"] = json.dumps(captions, ensure_ascii=False)
    return Annotation(texts, sample.label if label is None else label, split or sample.split)


def _read_text(file: FieldFile) -> str:
    data = bytes(load(file.content, file.place, MAX_TEXT_BYTES + 1))
    if file.place.lower().endswith(".gz") and len(data) <= MAX_TEXT_BYTES:
        unpacker = zlib.decompressobj(wbits=31)
        with suppress(zlib.error):
            data = unpacker.decompress(data, MAX_TEXT_BYTES + 1)
        if not unpacker.eof and len(data) <= MAX_TEXT_BYTES:
            raise VqtokError(f"{file.place}: not a complete gzip file. Write it again.")
    if len(data) > MAX_TEXT_BYTES:
        raise VqtokError(
            f"{file.place}: is over the 1 MiB limit for a caption. Shorten or rename it."
        )
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:  # UTF-16 without a mark is valid UTF-8, but not that text
            return text_of(data.decode("utf-8-sig"))
    raise VqtokError(f"{file.place}: the caption is not UTF-8 text. Save it as UTF-8.")


def _agreed(sample: Sample, role: str, values: set[Any]) -> Any:
    if len(values := values - {None}) > 1:
        raise VqtokError(
            f"{sample.place}: its rows give it the {role}s {' and '.join(sorted(map(str, values)))}"
            f". Keep one, or name another column with `{role}_field`."
        )
    return values.pop() if values else None
