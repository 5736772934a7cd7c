"""All the inputs of a job as one ordered stream of samples."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from vqtok.errors import VqtokError
from vqtok.sources import fields, folder, parquet
from vqtok.sources.inputs import input_names, walk
from vqtok.sources.kinds import CONTAINER_SUFFIXES, INPUT_KINDS, is_container
from vqtok.sources.labels import Position
from vqtok.sources.metadata import TABLE_NAMES, MetadataTable
from vqtok.sources.names import PICTURE_SUFFIXES, shared_stems
from vqtok.sources.sample import (
    Account,
    Context,
    Listings,
    NoPictures,
    Pixels,
    Sample,
    Selection,
    Span,
    failure,
    stem_of,
    suffix_of,
)
from vqtok.workers import Workers

_MANY_FILES, _MANY_BYTES = 1000, 32 << 20


class Scan:
    """Iterating reads the inputs afresh, and fills `account` with what else was there."""

    def __init__(
        self,
        paths: Sequence[Path],
        selection: Selection,
        output: Path | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        self.paths, self.selection, self._output = paths, selection, output
        self._names = names or input_names(paths)
        self.account = Account()
        self.pool: Workers | None = None  # to list containers ahead
        self._seen = self._contained = self._contained_bytes = 0
        self._ended = False

    def __iter__(self) -> Iterator[Sample]:
        self.account = Account()
        self._seen = self._contained = self._contained_bytes = 0
        self._ended = False
        context = Context(self.selection, self.account, self._claimed, Listings(self.pool))
        for sample in self._samples(context):
            self._seen += 1
            if size := _size_in_container(sample):
                self._contained += 1
                self._contained_bytes += size
            yield sample
        self._ended = True

    def again(self) -> "Scan":
        """The same pictures, without their fields."""
        selection = Selection(self.selection.image_field, fields=False)
        scan = Scan(self.paths, selection, self._output, self._names)
        scan._survey, scan._claimed = self._survey, self._claimed  # each reads all the inputs
        return scan

    def expected(self) -> int:
        """How many samples there are. Until the end, containers are judged by their size."""
        if self._ended:
            return self._seen
        loose, container_bytes, _ = self._survey
        contained = self._contained * container_bytes // max(1, self._contained_bytes)
        return max(self._seen, loose + contained)

    def is_large(self) -> bool:
        loose, container_bytes, _ = self._survey
        return loose >= _MANY_FILES or container_bytes >= _MANY_BYTES

    @cached_property
    def _survey(self) -> "_Survey":
        return _survey(self.paths)

    @cached_property
    def _claimed(self) -> set[int]:
        """Known at the start, since the walk may come to a picture before its table."""
        return {
            hash(file)
            for table in self._survey.tables
            for file in parquet.files_named_in(table, self.selection)
        }

    def nothing_found(self, passed_over: Iterable[str]) -> VqtokError:
        kinds = ", ".join(list(passed_over)[:6])
        return VqtokError(
            f"{', '.join(map(str, self.paths[:3]))}: no images found"
            f"{f' (passed over: {kinds})' if kinds else ''}. Give {INPUT_KINDS}."
        )

    def _samples(self, context: Context) -> Iterator[Sample]:
        alone = len(self.paths) == 1
        clashes = shared_stems(self._names)
        positions = [Position()] if alone else _positions(self.paths, self._names)
        used: set[str] = set()
        tables = _TablesAbove(context)
        followers = [*map(str, self.paths[1:]), ""]
        for path, following, name, position in zip(
            self.paths, followers, self._names, positions, strict=True
        ):
            inside = context._replace(prefix="" if alone else f"{name}/", position=position)
            try:
                holds_many = is_container(path)
            except VqtokError as error:
                yield failure(error)
                continue
            if path.is_dir():
                yield from folder.samples(path, inside, self._output)
            elif holds_many:
                has_tar = path.with_suffix(".tar") in self.paths  # as img2dataset's tables have
                yield from folder.contained(
                    str(path), following, inside, is_beside_pictures=has_tar
                )
            else:
                texts = self._texts_beside(str(path))
                used.update(texts.values())
                clash = stem_of(name).casefold() in clashes
                sample = folder.loose_sample(str(path), name, texts, position, clash)
                yield tables.describe(sample)
        self.account.field_files += len(used)
        tables.close()

    def _texts_beside(self, path: str) -> dict[str, str]:
        suffixes = sorted(fields.text_suffixes(self.selection, is_shard=False))
        spellings = [
            stem + spelling
            for stem in (stem_of(path), path)
            for suffix in suffixes
            for spelling in (suffix.upper(), suffix)
        ]
        return fields.pair_by_stem([path], filter(os.path.isfile, spellings)).get(path, {})


class _TablesAbove:
    """For pictures that are named one by one: the table beside them, or in the folder above."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._tables: dict[Path, MetadataTable | None] = {}

    def describe(self, sample: Sample) -> Sample:
        path = Path(os.path.abspath(sample.place))
        for parent in path.parents[:2] if self._context.selection.fields else ():
            relative = path.relative_to(parent).as_posix()
            if (table := self._table_in(parent)) and table.lists(relative):
                return table.describe(sample, relative)
        return sample

    def close(self) -> None:
        for table in filter(None, self._tables.values()):
            table.close()

    def _table_in(self, parent: Path) -> MetadataTable | None:
        if parent not in self._tables:
            self._tables[parent] = None
            for path in [parent / name for name in TABLE_NAMES if (parent / name).is_file()][:1]:
                with suppress(NoPictures):
                    self._tables[parent] = folder.open_table(str(path), self._context)
        return self._tables[parent]


def _positions(paths: Sequence[Path], names: Sequence[str]) -> list[Position]:
    """Several inputs are read as the contents of one folder: cats/ dogs/, or train/ val/."""
    # Files, as from photos/*/*.jpg, take their class and split from the folders that they are in,
    # unless those are too far apart to be one data set's.
    parents = {
        path: Path(os.path.abspath(path)).parent.parts for path in paths if not path.is_dir()
    }
    depth = next((n for n in range(3) if len({p[: len(p) - n] for p in parents.values()}) == 1), 0)
    folders = [
        parents[path][len(parents[path]) - depth :] if path in parents else tuple(name.split("/"))
        for path, name in zip(paths, names, strict=True)
    ]
    siblings: dict[tuple[str, ...], set[str]] = {}
    for parts in folders:
        for depth, part in enumerate(parts):
            siblings.setdefault(tuple(parts[:depth]), set()).add(part)
    positions = []
    for parts in folders:
        position = Position()
        for depth, part in enumerate(parts):
            position = position.inside(part, siblings[tuple(parts[:depth])], False)
        positions.append(position._replace(settled=False))  # its own class folders come first
    return positions


def _size_in_container(sample: Sample) -> int:
    content = sample.content
    if isinstance(content, Span):
        return max(0, content.size)
    if isinstance(content, Pixels):
        return content.place.end - content.place.offset
    return len(content) if isinstance(content, bytes) else content.nbytes


class _Survey(NamedTuple):
    loose: int  # pictures
    container_bytes: int
    tables: list[str]  # parquet files that could name some of the loose files


def _survey(paths: Sequence[Path]) -> _Survey:
    loose = unmarked = container_bytes = 0
    tables = []
    for path in paths:
        listed = ((f.path, f.files) for f in walk(path)) if path.is_dir() else [("", [str(path)])]
        for parent, files in listed:
            for file in files:
                if (suffix := suffix_of(file)) in PICTURE_SUFFIXES:
                    loose += 1
                elif file.lower().endswith((*CONTAINER_SUFFIXES, ".npy")):
                    with suppress(OSError):
                        container_bytes += os.path.getsize(os.path.join(parent, file))
                    if suffix == ".parquet" and file.lower() not in TABLE_NAMES:
                        tables.append(os.path.join(parent, file))
                unmarked += not suffix  # it may be a picture
    return _Survey(loose, container_bytes, tables if loose or unmarked else [])
