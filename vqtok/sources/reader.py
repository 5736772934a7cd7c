"""Going through the listed inputs: a picture gives one sample, and a container many."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from io import BytesIO
from itertools import repeat
from pathlib import Path
from typing import IO, Any, NamedTuple

from vqtok.errors import TryAgain, UsageError, VqtokError
from vqtok.limits import MAX_MEMBER_BYTES, MAX_TEXT_BYTES
from vqtok.runtime.workers import Submitted, Workers
from vqtok.sources import array, arrow, layout, names, tar
from vqtok.sources.entries import Entry, entries_of, pass_over
from vqtok.sources.folders import Prefixes, list_inputs
from vqtok.sources.listing import Listing, has_field
from vqtok.sources.sample import Account, ByteRange, Content, FieldFile, NoPictures, Sample, failure
from vqtok.sources.selection import Selection
from vqtok.sources.tables import DamagedTable, Tables
from vqtok.sources.zip import Zip
from vqtok.storage.locations import Location, at
from vqtok.storage.names import stem_of, suffix_of

_KEPT_OPEN = 4
_GET_READY_EVERY = 256


class Found(NamedTuple):
    """A sample before the layout and the tables have had their say."""

    sample: Sample
    layout_path: str = ""
    table_path: str = ""  # by which a table's row would know it


class Visit(NamedTuple):
    """One time through the inputs, or through one container."""

    account: Account
    reads_pictures: bool = False
    most: int | None = None  # members to list of a tar
    # Which of a container's members or rows to read, given their number. None takes all.
    share: Callable[[int], Collection[int]] | None = None
    is_partial: bool = False  # whether that leaves any out
    following: Entry | None = None  # the container to get ready meanwhile, which is read whole
    pool: Workers | None = None  # to list that one
    on_open: Callable[[str, int], None] = lambda place, samples: None

    def wanted(self, place: str, count: int) -> Collection[int]:
        wanted = self.share(count) if self.share else range(count)
        self.on_open(place, len(wanted))
        return wanted


class Reader:
    def __init__(
        self,
        paths: Sequence[Location],
        prefixes: Prefixes,
        selection: Selection,
        output: Location | None,
    ) -> None:
        with_fields = selection.reads != "pictures"
        self.listings = list(list_inputs(paths, prefixes, output, with_fields=with_fields))
        self.selection, self.tables = selection, Tables(selection)
        self.containers = [
            Entry(listing, member, True)
            for listing in self.listings
            for member in listing.contents.containers
        ]
        self._own_prefixes = {entry.place: prefixes(at(entry.place)) for entry in self.containers}
        self.loose = sum(len(listing.contents.pictures) for listing in self.listings)
        self.claimed: set[str] = set()  # loose files that a parquet file yields
        self._inputs = [Path(os.path.abspath(str(path))) for path in paths]
        kinds = {suffix_of(entry.place) for entry in self.containers}
        self._has_one_kind = not self.loose and len(kinds) == 1
        # Listing a compressed tar means unpacking it, so what a first look has listed is kept.
        self._kept: dict[str, Listing] = {}
        self._indexing: dict[str, tuple[Workers, Submitted[Any]]] = {}
        self._fetching: dict[str, IO[bytes]] = {}

    def close(self) -> None:
        self.tables.close()
        for listing in self._kept.values():
            listing.close()
        for file in self._fetching.values():
            file.close()

    @property
    def finds_tables(self) -> bool:
        """A metadata table may say which pictures to take, too."""
        is_needed = self.selection.reads != "pictures" or bool(self.selection.image_field)
        return is_needed and self.selection.tables != ()

    def claim_named_files(self) -> None:
        """Before any is read, since a picture may come before the table that names it."""
        for place in (entry.place for entry in self.containers if self.loose):
            if suffix_of(place) in names.ROW_SUFFIXES:
                named = arrow.files_named_in(place, self._image_column(place))
                self.claimed.update(map(os.path.abspath, named))

    def walk(self, account: Account) -> Iterator[Entry | Found]:
        """The pictures and containers of the inputs, and what could not be listed."""
        for table in self.tables.stated:
            self.tables.count(table, account)
        for listing in self.listings:
            yield from self.entries(listing, account)
            yield from _problems_of(listing)

    def found(self, visit: Visit, *, with_containers: bool = True) -> Iterator[Found]:
        for entry in self.walk(visit.account):
            if isinstance(entry, Found):
                yield entry
            elif with_containers or not entry.is_container:
                yield from self.read(entry, visit)

    def read(self, entry: Entry, visit: Visit) -> Iterable[Found]:
        return self._contained(entry, visit) if entry.is_container else [_picture(entry, visit)]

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
        if (own := None if listing.is_archive else self._own_prefixes[container.place]) is None:
            # It keeps its extension as a folder name, so it cannot clash with a real folder.
            return f"{listing.sample_name(container.member)}/", path
        # One that was given alone is to a layout as a folder would be, unless its name says more.
        stated, file = self.selection.layout, listing.names[container.member]
        patterns = self.selection.inferred if stated is None else stated
        is_meant = any(names.container_suffix(file) in pattern for pattern in patterns)
        return own.name, f"{file}/" if is_meant or (
            stated is None and layout.is_split_file(file)
        ) else ""

    def _contained(self, entry: Entry, visit: Visit) -> Iterator[Found]:
        """A container's samples, and then what went wrong with it."""
        place, listing = entry.place, entry.listing
        try:
            for number, found in enumerate(self._inside(entry, visit)):
                if visit.following and not number % _GET_READY_EVERY:  # workers start late
                    self._get_ready(visit.following, visit.pool)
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
                start = b"" if isinstance(error, TryAgain) else listing.read(entry.member, 64)
                if start.startswith(b"version https://git-lfs"):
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
        place, account = entry.place, Account()
        listing = self._kept.pop(place, None) or self._open(entry, visit)
        listing.prefix, listing.layout_prefix = prefix, layout_prefix
        with ExitStack() as stack:
            is_last = visit.reads_pictures or visit.most or listing.is_remote or listing.problem
            if is_last or len(self._kept) >= _KEPT_OPEN:
                stack.enter_context(closing(listing))
            else:
                self._kept[place] = listing
            if self.finds_tables and not visit.most:
                self._join_own_tables(listing)
            if suffix_of(place) == ".npz" and not listing.contents.containers:
                raise NoPictures(f"{place}: holds no uint8 array of shape (N, H, W, C). Save one.")
            entries = self.entries(listing, account)
            wanted = visit.wanted(place, len(entries))
            if 0 in wanted or not entries:  # of those who share it, one counts what else is there
                visit.account.merge(account)
            inner = visit._replace(share=None, following=None)
            for position in sorted(wanted):
                if entries[position].is_container:
                    for found in self._contained(entries[position], inner):
                        yield found._replace(sample=found.sample._replace(position=(0, position)))
                else:
                    yield _picture(entries[position], visit, position)
            yield from _problems_of(listing)
        if not (entries or listing.contents.refused or listing.is_cut):
            kinds = ", ".join(+account.passed_over)
            advice = "Correct `image_field`" if self.selection.image_field else "Leave it out"
            raise VqtokError(
                f"{place}: gave no picture; it holds {f'only {kinds}' if kinds else 'nothing'}. "
                f"{advice}, or give its pictures an extension such as .jpg."
            )

    def _open(self, entry: Entry, visit: Visit) -> Listing:
        place = entry.place
        if not place.lower().endswith(names.TAR_SUFFIXES):
            return Zip(place, self._file(entry, visit, needs_all=False))
        pool, task = self._indexing.pop(place, (None, None))
        index = pool.result(task, place) if pool and task else None
        fields = [*self.selection.named_fields(), *self.selection.stored_fields]
        return tar.Tar(
            place, self._file(entry, visit, needs_all=not visit.most), fields, index, visit.most
        )

    def _file(self, entry: Entry, visit: Visit, *, needs_all: bool) -> IO[bytes]:
        whole = needs_all or (visit.reads_pictures and not (visit.is_partial or visit.most))
        glance = bool(visit.most or not visit.reads_pictures) and not whole
        return self._fetching.pop(entry.place, None) or entry.listing.open_file(
            entry.member, whole=whole, glance=glance
        )

    def _get_ready(self, entry: Entry, pool: Workers | None) -> None:
        """The next container is fetched or listed while this one is read, so that none waits."""
        place = entry.place
        if entry.listing.is_remote:
            if place not in self._fetching and suffix_of(place) != ".npy":
                self._fetching[place] = entry.listing.open_file(entry.member, whole=True)
        elif place in self._indexing or place in self._kept:
            return
        elif suffix_of(place) == ".tar" and pool and pool.has_processes:
            self._indexing[place] = pool, pool.submit(tar.plain_index, place)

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
        source = self._file(entry, visit, needs_all=False) if entry.listing.is_remote else None
        with arrow.opened(place, source) as file:
            wanted = visit.wanted(place, file.count)
            for sample in arrow.samples(
                file, self.selection, self._image_column(place), visit.account, wanted
            ):
                is_file = isinstance(sample.content, ByteRange)
                if is_file and not any(
                    map(Path(os.path.abspath(sample.place)).is_relative_to, allowed)
                ):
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


def _picture(entry: Entry, visit: Visit, position: int = 0) -> Found:
    listing, member, place = entry.listing, entry.member, entry.place
    content: Content = b""
    # What was not listed may hold its caption.
    files, problem, try_again = [], names.why_unsupported(place), bool(listing.problem)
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
        problem, try_again = str(error), try_again or isinstance(error, TryAgain)
    sample = Sample(
        listing.sample_name(member),
        place,
        content,
        field_files=tuple(files),
        shares_stem=entry.shares_stem,
        may_be_ours=listing.skips_ours,
        problem=problem,
        try_again=try_again,
        position=(0, position),
    )
    return Found(sample, entry.layout_path, place)


def _stack(entry: Entry, visit: Visit) -> Iterator[Sample]:
    if not (count := entry.listing.array(entry.member).shape[0]):
        raise NoPictures(f"{entry.place}: holds no pictures. Leave it out.")
    rows = sorted(visit.wanted(entry.place, count))
    contents = (
        array.stack(entry.listing, entry.member, rows) if visit.reads_pictures else repeat(b"")
    )
    for row, content in zip(rows, contents, strict=False):
        yield Sample(f"{row:06}", f"{entry.place}[{row}]", content, position=(0, row))


def _problems_of(listing: Listing) -> Iterator[Found]:
    for member, problem in listing.contents.refused.items():
        place = listing.place(member)
        sample = failure(f"{place}: {problem}")
        is_picture = suffix_of(place) in names.PICTURE_SUFFIXES
        yield Found(sample._replace(place=place, try_again=False) if is_picture else sample)
    if listing.problem:
        yield Found(failure(listing.problem))
