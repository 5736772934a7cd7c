"""Captions, labels and other texts: which belong to a picture, and what they say."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from vqtok.errors import VqtokError
from vqtok.limits import MAX_TEXT_BYTES
from vqtok.sources.labels import Label, label_in
from vqtok.sources.sample import Sample, Selection, load, stem_of, suffix_of

# In order of preference. kohya's scripts write .caption, and taggers .txt or .tags.
_CAPTION_KEYS = ("txt", "caption", "captions", "cap", "text", "tags")
_LABEL_KEYS = ("cls", "cls2")
_LOOSE_SUFFIXES = frozenset(f".{key}" for key in (*_CAPTION_KEYS, *_LABEL_KEYS))
# What WebDataset decodes as text or numbers.
TEXT_SUFFIXES = _LOOSE_SUFFIXES | {".json", ".jsn", ".transcript", ".index", ".inx", ".id"}

Pairs = dict[str, dict[str, str]]  # for each picture: the file of each field


def text_suffixes(selection: Selection, *, is_shard: bool) -> frozenset[str]:
    """A photo export's loose .json may hold a place or an address, so it needs asking for."""
    if not selection.fields:
        return frozenset()
    chosen = (selection.caption_field, selection.label_field)
    asked = {"." + field.rpartition(".")[2].lower() for field in chosen if field}
    if is_shard:
        return TEXT_SUFFIXES | asked
    return _LOOSE_SUFFIXES | asked | ({".json"} if selection.store_json else set())


def split_key(name: str) -> tuple[str, str]:
    """WebDataset's key and field: a/01.left.jpg is a/01 and left.jpg."""
    folder, slash, base = name.rpartition("/")
    key, _, field = base.partition(".")
    return folder + slash + key, field.lower()


def is_chosen(picture: str, selection: Selection) -> bool:
    """`mask` and `mask.png` both choose 01.mask.png."""
    if selection.image_field is None:
        return True
    field = split_key(picture)[1]
    spellings = (field, stem_of(field), suffix_of(picture)[1:] if _is_numbered(picture) else field)
    return selection.image_field.lower().lstrip(".") in spellings


def has_field(field: str, names: Iterable[str], some_json: bytes) -> bool:
    """Whether members of these names have it, or else a sample's JSON has it as a key."""
    keys = {key: "" for name in names for key in (split_key(name)[1], suffix_of(name)[1:])}
    return _chosen(keys | {"json": some_json.decode(errors="replace")}, field) is not None


def pair_by_stem(pictures: Iterable[str], texts: Iterable[str]) -> Pairs:
    """a.jpg takes a.txt, or rather a.jpg.txt."""
    by_stem = defaultdict(list)
    for text in texts:
        by_stem[stem_of(text)].append(text)
    if not by_stem:
        return {}
    names = set(pictures)
    return {
        picture: {
            suffix_of(text)[1:]: text
            for stem in (stem_of(picture), picture)
            if stem == picture or stem not in names  # a.png.txt is a.png's, not a.png.jpg's
            for text in by_stem.get(stem, ())
        }
        for picture in names
    }


def pair_by_key(pictures: list[str], texts: list[str]) -> Pairs:
    """The members of one WebDataset sample, whose texts reach each of its pictures.

    Numbered names such as cat.1.jpg and cat.2.txt share a key by accident, and stay apart.
    """
    pairs = pair_by_stem(pictures, texts)
    partnered = {text for own in pairs.values() for text in own.values()}
    unnumbered = [text for text in texts if not _is_numbered(text)]
    for picture, own in pairs.items():
        has_caption = any(key in own for key in _CAPTION_KEYS)
        for text in unnumbered if _is_numbered(picture) else texts:
            # Its own caption is not outranked by its neighbour's.
            is_rival = has_caption and suffix_of(text)[1:] in _CAPTION_KEYS and text in partnered
            if text not in own.values() and not is_rival:
                own.setdefault(split_key(text)[1], text)
    return pairs


def has_label_file(fields: Iterable[str]) -> bool:
    return any(key.rpartition(".")[2] in _LABEL_KEYS for key in fields)


def read_fields(sample: Sample, selection: Selection) -> tuple[dict[str, str], Label]:
    """A sample's texts and label. A caption that the user chose is put under `txt`."""
    texts = {}
    for key, place, content in sample.field_files:
        texts[key] = _decoded(bytes(load(content, place, MAX_TEXT_BYTES + 1)), place)
    label = sample.label
    if texts:
        if selection.caption_field and selection.caption_field.lstrip(".") != "txt":
            caption = text_of(_chosen(texts, selection.caption_field), first=True)
            texts |= {"original.txt": texts["txt"]} if "txt" in texts else {}
            texts["txt"] = caption
        if selection.label_field:
            label = label_in(_chosen(texts, selection.label_field))
        elif has_label_file(texts):
            label = label_in(_first_of(texts, _LABEL_KEYS))
    return texts | (sample.fields or {}), label


def caption_in(texts: Mapping[str, str], *, or_else: bool = False) -> str:
    """`or_else` falls back on a label file's text, and then on JSON."""
    return _first_of(texts, (*_CAPTION_KEYS, *(("cls", "json") if or_else else ())))


def text_of(value: Any, *, first: bool = False) -> str:
    """A table's cell as text. `first` takes the first of a list, as of COCO's five captions."""
    if first and isinstance(value, list):
        value = value[0] if value else None
    if isinstance(value, float) and math.isnan(value):  # how pandas writes a missing text
        return ""
    if value is None or isinstance(value, str):
        return (value or "").replace("\r\n", "\n").strip()
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _first_of(texts: Mapping[str, str], kinds: Iterable[str]) -> str:
    for kind in kinds:
        if kind in texts:
            return texts[kind]
        if named := [key for key in texts if key.endswith(f".{kind}")]:
            return texts[min(named)]
    return ""


def _chosen(texts: Mapping[str, str], field: str) -> Any:
    """The field of this name, or else that key of the sample's JSON."""
    for key, text in texts.items():
        if field.lower().lstrip(".") in (key, stem_of(key)):
            return text
    with suppress(ValueError, AttributeError, RecursionError):
        return json.loads(_first_of(texts, ["json"])).get(field)
    return None


def _is_numbered(name: str) -> bool:
    return any(map(str.isdigit, split_key(name)[1].rpartition(".")[0]))


def _decoded(data: bytes, place: str) -> str:
    if len(data) > MAX_TEXT_BYTES:
        raise VqtokError(f"{place}: is over the 1 MiB limit for a caption. Shorten or rename it.")
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:  # UTF-16 without a mark is valid UTF-8, but not that text
            return text_of(data.decode("utf-8-sig"))
    raise VqtokError(f"{place}: the caption is not UTF-8 text. Save it as UTF-8.")
