"""What every source yields."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from vqtok.errors import reading
from vqtok.sources.labels import Label
from vqtok.storage.locations import is_url
from vqtok.storage.npy import ArrayPlace
from vqtok.storage.remote import Url

OUR_PICTURES = "picture made by vqtok"
SMALL_PICTURES = "picture under the minimum size"
_MOST_MENTIONED = 100


class ByteRange(NamedTuple):
    """Bytes in a file, left for a worker to read. A size of -1 is the whole file."""

    path: str
    offset: int = 0
    size: int = -1


class Pixels(NamedTuple):
    """An image array on disk."""

    path: str
    place: ArrayPlace


Content = bytes | ByteRange | Pixels | np.ndarray


class FieldFile(NamedTuple):
    key: str
    place: str
    content: bytes | ByteRange


class Row(NamedTuple):
    """What one row of a table says about a picture."""

    captions: tuple[str, ...]
    label: Label
    split: str | None
    fields: dict[str, str]


class Sample(NamedTuple):
    """One picture, not yet read. It is small and picklable, so it can cross to a worker."""

    name: str  # its relative path within the job, with / separators
    place: str  # where a user would look for it
    content: Content = b""
    own_row: Row | None = None  # of the parquet file that holds it
    joined_rows: tuple[Row, ...] = ()
    field_files: tuple[FieldFile, ...] = ()
    label: Label = None  # by its path, as is the split
    split: str | None = None
    shares_stem: bool = False  # with another picture, so its output needs the whole name
    may_be_ours: bool = False  # and is then passed over
    problem: str = ""  # why it, or the container that it stands for, cannot be read
    try_again: bool = False  # whether it could come out differently with the same bytes
    position: tuple[int, int] = (0, 0)  # of its entry in the job, and its own in a container


def failure(problem: object) -> Sample:
    """Stands for an unreadable folder or container, so that a job can name it and go on."""
    return Sample("", "", problem=str(problem), try_again=True)


@dataclass
class Account:
    """What lay beside the pictures."""

    passed_over: Counter[str] = field(default_factory=Counter)
    field_files: int = 0  # caption files, label files and tables that belong to pictures
    without_row: int = 0  # pictures that their tables do not list
    picture_fields: Counter[str] = field(default_factory=Counter)  # of samples with several
    declared_classes: dict[str, None] = field(default_factory=dict)
    left_out: dict[str, None] = field(default_factory=dict)  # fields that were not stored
    unread: dict[str, None] = field(default_factory=dict)  # files that may hold annotations
    notes: dict[str, None] = field(default_factory=dict)

    def merge(self, other: "Account") -> None:
        self.passed_over.update(+other.passed_over)
        self.field_files += other.field_files
        self.without_row += other.without_row
        self.picture_fields.update(other.picture_fields)
        self.declared_classes |= other.declared_classes
        mention(self.left_out, other.left_out)
        mention(self.unread, other.unread)
        mention(self.notes, other.notes)

    def take(self) -> "Account":
        """What has been counted so far. This one starts afresh."""
        taken = copy(self)
        self.__init__()  # type: ignore[misc]
        return taken


def mention(names: dict[str, None], more: Iterable[str]) -> None:
    """Add to one of an account's lists, which stay short however large the data set is."""
    if len(names) < _MOST_MENTIONED:
        names.update(dict.fromkeys(islice(more, _MOST_MENTIONED)))


class NoPictures(Exception):
    """This table or array holds none. Beside pictures it is metadata; alone it is a mistake."""


def load(content: Content, place: str, most: int = -1) -> bytes | np.ndarray:
    if isinstance(content, Pixels):
        return content.place.load(content.path)
    if not isinstance(content, ByteRange):
        return content
    size = min((n for n in (content.size, most) if n >= 0), default=-1)
    if is_url(content.path):
        return Url(content.path).read_bytes()[: size if size >= 0 else None]
    with reading(place), open(content.path, "rb", buffering=0) as file:
        if content.offset:
            file.seek(content.offset)
        return file.read(size)


def prefetch(content: Content) -> None:
    """Have the system fetch bytes from disk meanwhile. Whatever is wrong, `load` will say."""
    if isinstance(content, ByteRange) and hasattr(os, "posix_fadvise"):
        with suppress(OSError), open(content.path, "rb", buffering=0) as file:
            size = max(0, content.size)
            os.posix_fadvise(file.fileno(), content.offset, size, os.POSIX_FADV_WILLNEED)
