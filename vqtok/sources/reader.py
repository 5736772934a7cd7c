"""Going through the listed inputs: a picture gives one sample, and a container many."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from vqtok.errors import UsageError, VqtokError
from vqtok.limits import MAX_MEMBER_BYTES, MAX_TEXT_BYTES
from vqtok.sources import array, arrow, layout, names, tar
from vqtok.sources.entries import Entry, entries_of, pass_over
from vqtok.sources.listing import Listing, has_field
from vqtok.sources.sample import (
    Account,
    Content,
    FieldFile,
    NoPictures,
    Sample,
    Span,
    failure,
    stem_of,
    suffix_of,
)
from vqtok.sources.selection import Selection
from vqtok.sources.tables import DamagedTable, Tables
from vqtok.sources.zip import Zip
from vqtok.workers import Task, Workers

_KEPT_OPEN = 4
_LIST_AHEAD_EVERY = 256


class Found(NamedTuple):
    """A sample before the layout and the tables have had their say."""

    sample: Sample
    layout_path: str = ""
    table_path: str = ""  # by which a table's row would know it


class Visit(NamedTuple):
    """One time through the inputs."""

    account: Account
    reads_pictures: bool = False
    most: int | None = None  # members to list of a tar
    pool: Workers | None = None  # to list tars ahead
    on_open: Callable[[Entry, int], None] = lambda container, samples: None


class Reader:
    def __init__(
        self, paths: Sequence[Path], listings: list[Listing], selection: Selection
    ) -> None:
        self.listings, self.selection, self.tables = listings, selection, Tables(selection)
        self.containers = [
            Entry(listing, member, True)
            for listing in listings
            for member in listing.contents.containers
        ]
        self.loose = sum(len(listing.contents.pictures) for listing in listings)
        self.claimed: set[str] = set()  # loose files that a parquet file yields
        self._inputs = [Path(os.path.abspath(path)) for path in paths]
        self._following = {this.place: then.place for this, then in pairwise(self.containers)}
        kinds = {suffix_of(entry.place) for entry in self.containers}
        self._has_one_kind = not self.loose and len(kinds) == 1
        # Listing a compressed tar means unpacking it, so what a first look has listed is kept.
        self._kept: dict[str, Listing] = {}
        self._ahead: dict[str, tuple[Workers, Task[Any]]] = {}

    def close(self) -> None:
        self.tables.close()
        for listing in self._kept.values():
            listing.close()

    @property
    def finds_tables(self) -> bool:
        """A metadata table may say which pictures to take, too."""
        is_needed = self.selection.reads != "pictures" or bool(self.selection.image_field)
        return is_needed and self.selection.tables != ()

    def claim_named_files(self) -> None:
        """Before any is read, since a picture may come before the table that names it."""
        for place in (entry.place for entry in self.containers if self.loose):
            if suffix_of(place) in names.ROW_SUFFIXES:
                self.claimed.update(arrow.files_named_in(place, self._image_column(place)))

    def found(self, visit: Visit, *, with_containers: bool = True) -> Iterator[Found]:
        for listing in self.listings:
            for entry in self.entries(listing, visit.account):
                if not entry.is_container:
                    yield _picture(entry, visit)
                elif with_containers:
                    yield from self.contained(entry, visit)
            yield from _problems_of(listing)

    def entries(self, listing: Listing, account: Account) -> list[Entry]:
        for table in filter(None, map(self.tables.at, map(listing.place, listing.contents.tables))):
            if table.origin == "found":
                self.tables.count(table, account)
        return entries_of(listing, self.selection, account, self.chosen(listing), self._is_read)

    def _is_read(self, place: str) -> bool:
        """As a table, or through the parquet file that names it."""
        return bool(
            self.tables.at(place) or (self.claimed and os.path.abspath(place) in self.claimed)
        )

    def chosen(self, listing: Listing) -> list[int]:
        """Its pictures, less those that --image-field leaves out or that a parquet file yields."""
        pictures = listing.contents.pictures
        if self.claimed:
            pictures = [m for m in pictures if not self._is_read(listing.place(m))]
        if field := self.selection.image_field:
            pictures = [m for m in pictures if self._is_in_field(listing.place(m), field)]
        return pictures

    def prefixes(self, container: Entry) -> tuple[str, str]:
        """Of its samples' names, and of their paths as the layout sees them."""
        listing, path = container.listing, f"{container.layout_path}/"
        if not (listing.named and len(self._inputs) == 1):
            # It keeps its extension as a folder name, so it cannot clash with a real folder.
            return f"{listing.sample_name(container.member)}/", path
        # A lone container's name is no part of its samples', but it may still say something.
        stated, file = self.selection.layout, listing.names[container.member]
        patterns = self.selection.inferred if stated is None else stated
        is_meant = any(names.container_suffix(file) in pattern for pattern in patterns)
        return "", path if is_meant or (stated is None and layout.is_split_file(file)) else ""

    def contained(self, entry: Entry, visit: Visit) -> Iterator[Found]:
        """A container's samples, and then what went wrong with it."""
        place, listing = entry.place, entry.listing
        try:
            for number, found in enumerate(self._inside(entry, visit)):
                if number % _LIST_AHEAD_EVERY == 0:  # the workers may only just have started
                    self._list_ahead(self._following.get(place, ""), visit.pool)
                yield found
        except NoPictures as error:
            # img2dataset's tables come with their tars.
            twin = stem_of(listing.names[entry.member]) + ".tar"
            has_tar = twin in listing.names[: listing.named or None]
            if has_tar or not (listing.named or self._has_one_kind):
                pass_over(place, visit.account, is_field=has_tar)
            else:
                yield Found(failure(error))
        except (UsageError, DamagedTable):
            raise
        except VqtokError as error:
            problem = str(error)
            with suppress(VqtokError):
                if listing.read(entry.member, 64).startswith(b"version https://git-lfs"):
                    problem = f"{place}: is a Git LFS pointer, not the file. Run git lfs pull."
            yield Found(failure(problem))

    def _inside(self, entry: Entry, visit: Visit) -> Iterator[Found]:
        place, (prefix, layout_prefix) = entry.place, self.prefixes(entry)
        if place.lower().endswith(names.ARCHIVE_SUFFIXES):
            yield from self._archive(entry, prefix, layout_prefix, visit)
            return
        for sample in (_stack if suffix_of(place) == ".npy" else self._rows)(entry, visit):
            name = sample.name
            yield Found(
                sample._replace(name=prefix + name), layout_prefix + name, f"{place}/{name}"
            )

    def _archive(
        self, entry: Entry, prefix: str, layout_prefix: str, visit: Visit
    ) -> Iterator[Found]:
        place, account = entry.place, visit.account
        listing = self._kept.pop(place, None) or self._open(place, visit.most)
        listing.prefix, listing.layout_prefix = prefix, layout_prefix
        with ExitStack() as stack:
            if visit.reads_pictures or visit.most or len(self._kept) >= _KEPT_OPEN:
                stack.enter_context(closing(listing))
            else:
                self._kept[place] = listing
            if self.finds_tables and not visit.most:
                self._join_own_tables(listing)
            if suffix_of(place) == ".npz" and not listing.contents.containers:
                raise NoPictures(f"{place}: holds no uint8 array of shape (N, H, W, C). Save one.")
            before = account.passed_over.copy()
            entries = self.entries(listing, account)
            visit.on_open(entry, sum(not one.is_container for one in entries))
            for one in entries:
                yield from (
                    self.contained(one, visit) if one.is_container else [_picture(one, visit)]
                )
            yield from _problems_of(listing)
        if not (entries or listing.contents.refused or listing.is_cut):
            kinds = ", ".join(account.passed_over - before)
            advice = "Correct --image-field" if self.selection.image_field else "Leave it out"
            raise VqtokError(
                f"{place}: gave no picture; it holds {f'only {kinds}' if kinds else 'nothing'}. "
                f"{advice}, or give its pictures an extension such as .jpg."
            )

    def _open(self, place: str, most: int | None) -> Listing:
        if not place.lower().endswith(names.TAR_SUFFIXES):
            return Zip(place)
        pool, task = self._ahead.pop(place, (None, None))
        fields = [*self.selection.named_fields(), *self.selection.stored_fields]
        return tar.Tar(place, fields, pool.result(task, place) if pool and task else None, most)

    def _list_ahead(self, place: str, pool: Workers | None) -> None:
        """A worker lists the next tar while this one is read, so that reading never runs dry."""
        is_due = suffix_of(place) == ".tar" and place not in self._ahead and place not in self._kept
        if is_due and pool and pool.has_processes:
            self._ahead[place] = pool, pool.submit(tar.plain_index, place)

    def _join_own_tables(self, listing: Listing) -> None:
        tables = []
        for member in listing.contents.tables:
            if not self.tables.at(place := listing.place(member)):
                if listing.size(member) > MAX_MEMBER_BYTES:
                    raise DamagedTable(f"{place}: is over the limit of 1 GiB. Unpack it first.")
                data = BytesIO(listing.read(member, MAX_MEMBER_BYTES))
                tables.append(self.tables.add(place, "found", data))
        if tables:
            self.tables.join(tables, map(listing.place, listing.contents.pictures))

    def _rows(self, entry: Entry, visit: Visit) -> Iterator[Sample]:
        place = entry.place
        if place.lower().endswith(names.UNSUPPORTED_ARCHIVES):
            raise VqtokError(
                f"{place}: this kind of archive is not read. Unpack it, or use tar or zip."
            )
        if suffix_of(place) not in names.ROW_SUFFIXES:
            raise NoPictures(
                f"{place}: this kind of file is not read. Save it as parquet, a tar or .npy."
            )
        # A table that was downloaded must not reach for the user's other pictures.
        allowed = [Path(os.path.abspath(place)).parent, *self._inputs]
        with arrow.opened(place) as file:
            visit.on_open(entry, file.count)
            for sample in arrow.samples(
                file, self.selection, self._image_column(place), visit.account
            ):
                is_file = isinstance(sample.content, Span)
                if is_file and not any(map(Path(sample.place).is_relative_to, allowed)):
                    problem = (
                        f"{place}: names {sample.place}, which is outside the inputs and the "
                        "table's folder. Give a folder that holds both as the input."
                    )
                    sample = sample._replace(content=b"", problem=problem)
                yield sample

    def _is_in_field(self, place: str, field: str) -> bool:
        """By the column of its table that --image-field names, or else by its own name."""
        for table in self.tables.over(place):
            if table.names_image_field:
                return table.origin == "stated" or bool(self.tables.cells(table, place))
        return has_field(place, field)

    def _image_column(self, place: str) -> str | None:
        is_taken = any(table.names_image_field for table in self.tables.over(place))
        return None if is_taken else self.selection.image_field


def _picture(entry: Entry, visit: Visit) -> Found:
    listing, member, place = entry.listing, entry.member, entry.place
    content: Content = b""
    files, problem = [], names.why_unsupported(place)
    try:
        if listing.is_archive and listing.size(member) > MAX_MEMBER_BYTES:
            raise VqtokError(f"{place}: is over the limit of 1 GiB for a member. Unpack it first.")
        if visit.reads_pictures and suffix_of(place) == ".npy":
            content = array.picture(listing, member)
        elif visit.reads_pictures and not problem:
            content = listing.content(member, MAX_MEMBER_BYTES)
        for key, file in entry.files.items():
            files.append(
                FieldFile(key, listing.place(file), listing.content(file, MAX_TEXT_BYTES + 1))
            )
    except VqtokError as error:
        problem = str(error)
    sample = Sample(
        listing.sample_name(member),
        place,
        content,
        field_files=tuple(files),
        shares_stem=entry.shares_stem,
        may_be_ours=listing.skips_ours,
        problem=problem,
    )
    return Found(sample, entry.layout_path, place)


def _stack(entry: Entry, visit: Visit) -> Iterator[Sample]:
    if not (count := entry.listing.array(entry.member).shape[0]):
        raise NoPictures(f"{entry.place}: holds no pictures. Leave it out.")
    visit.on_open(entry, count)
    contents = array.stack(entry.listing, entry.member) if visit.reads_pictures else [b""] * count
    for row, content in enumerate(contents):
        yield Sample(f"{row:06}", f"{entry.place}[{row}]", content)


def _problems_of(listing: Listing) -> Iterator[Found]:
    for member, problem in listing.contents.refused.items():
        place = listing.place(member)
        sample = failure(f"{place}: {problem}")
        is_picture = suffix_of(place) in names.PICTURE_SUFFIXES
        yield Found(sample._replace(place=place) if is_picture else sample)
    if listing.problem:
        yield Found(failure(listing.problem))
