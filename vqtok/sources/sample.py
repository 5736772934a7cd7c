"""What every source yields, and what it is told."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vqtok.errors import reading
from vqtok.files.npy import ArrayPlace
from vqtok.sources.labels import Label, Position
from vqtok.workers import Task, Workers

OUR_PICTURES = "picture made by vqtok"


class Span(NamedTuple):
    """Bytes on disk, left for a worker to read. A size of -1 is the whole file."""

    path: str
    offset: int = 0
    size: int = -1


class Pixels(NamedTuple):
    """An image array on disk."""

    path: str
    place: ArrayPlace


Content = bytes | Span | Pixels | np.ndarray


class FieldFile(NamedTuple):
    key: str
    place: str
    content: bytes | Span


class Sample(NamedTuple):
    """One picture, not yet read. It is small and picklable, so it can cross to a worker."""

    name: str  # its relative path within the job, with / separators
    place: str  # where a user would look for it
    content: Content = b""
    fields: dict[str, str] | None = None
    field_files: tuple[FieldFile, ...] = ()
    label: Label = None
    split: str | None = None
    shares_stem: bool = False  # with another picture, so its output needs the whole name
    may_be_ours: bool = False  # and is then passed over
    problem: str = ""  # why it, or the container that it stands for, cannot be read


def failure(problem: object) -> Sample:
    """Stands for something unreadable, so that a job can name it and go on."""
    return Sample("", "", problem=str(problem))


@dataclass(frozen=True)
class Selection:
    """Which parts of a sample to take. A field is an archive's extension or a table's column."""

    image_field: str | None = None
    caption_field: str | None = None
    label_field: str | None = None
    store_json: bool = False
    fields: bool = True  # False takes the pictures alone

    @property
    def reads_tables(self) -> bool:
        """A metadata table may say which pictures to take, too."""
        return self.fields or bool(self.image_field)


@dataclass
class Account:
    """What lay beside the pictures."""

    passed_over: Counter[str] = field(default_factory=Counter)
    field_files: int = 0  # caption files, label files and tables that belong to pictures
    without_row: int = 0  # pictures that their metadata table does not list
    picture_fields: Counter[str] = field(default_factory=Counter)  # of samples with several
    declared_classes: dict[str, None] = field(default_factory=dict)


class Listings:
    """A worker lists the next container while this one is read, so that reading never runs dry."""

    def __init__(self, pool: Workers | None) -> None:
        self._pool = pool
        self._tasks: dict[str, Task[Any]] = {}

    def request(self, path: str, lister: Callable[[str], Any]) -> None:
        if self._pool and self._pool.has_processes and path not in self._tasks:
            self._tasks[path] = self._pool.submit(lister, path)

    def take(self, path: str) -> Any:
        """None unless it was requested in time."""
        task = self._tasks.pop(path, None)
        return self._pool.result(task, path) if self._pool and task else None


class Context(NamedTuple):
    """Where in the job a source is."""

    selection: Selection
    account: Account
    claimed: set[int]  # hashes of the paths of loose files that a parquet file yields
    listings: Listings
    prefix: str = ""  # of the names: empty, or ending in /
    position: Position = Position()


class NoPictures(Exception):
    """This table or array holds none. Beside pictures it is metadata; alone it is a mistake."""


def load(content: Content, place: str, most: int = -1) -> bytes | np.ndarray:
    if isinstance(content, Pixels):
        return content.place.load(content.path)
    if not isinstance(content, Span):
        return content
    with reading(place), open(content.path, "rb") as file:
        if content.offset:
            file.seek(content.offset)
        return file.read(min((n for n in (content.size, most) if n >= 0), default=-1))


def prefetch(content: Content) -> None:
    """Have the system fetch bytes from disk meanwhile. Whatever is wrong, `load` will say."""
    if isinstance(content, Span) and hasattr(os, "posix_fadvise"):
        with suppress(OSError), open(content.path, "rb", buffering=0) as file:
            size = max(0, content.size)
            os.posix_fadvise(file.fileno(), content.offset, size, os.POSIX_FADV_WILLNEED)


def suffix_of(name: str) -> str:
    return _split(name)[1].lower()


def stem_of(name: str) -> str:
    return _split(name)[0]


def _split(name: str) -> tuple[str, str]:
    """`os.path.splitext`, with a shortcut for the usual case: it is called for every file."""
    stem, _, suffix = name.rpartition(".")
    if suffix.isalnum() and stem[-1:].isalnum():
        return stem, f".{suffix}"
    return os.path.splitext(name)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
