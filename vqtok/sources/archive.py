"""From the members of a tar or zip to samples."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from typing import Protocol

from vqtok.errors import UsageError, VqtokError
from vqtok.files.npy import read_header
from vqtok.limits import MAX_MEMBER_BYTES, MAX_TEXT_BYTES
from vqtok.sources import fields, metadata, names
from vqtok.sources.labels import Position
from vqtok.sources.metadata import TABLE_NAMES, MetadataTable
from vqtok.sources.sample import (
    Content,
    Context,
    FieldFile,
    NoPictures,
    Sample,
    Span,
    failure,
    is_hidden,
    load,
    stem_of,
    suffix_of,
)

_NESTED = (*names.TAR_SUFFIXES, *names.UNSUPPORTED_ARCHIVES, ".zip", ".parquet")
_MOST_PICTURE_FIELDS = 16


class Archive(Protocol):
    path: str
    is_shard: bool  # whether WebDataset's keys group its members
    names: list[str]  # of its files, as stored

    def size(self, member: int) -> int: ...

    def order(self, member: int) -> int:
        """A sort key for the order that is cheapest to read."""

    def content(self, member: int, most: int) -> bytes | Span:
        """At most `most` bytes. Raises VqtokError."""


def member_name(raw: str) -> str:
    return "/".join(part for part in raw.split("/") if part not in ("", "."))


def is_table(name: str) -> bool:
    return name.rpartition("/")[2].lower() in TABLE_NAMES


def samples(archive: Archive, context: Context, *, is_cut: bool = False) -> Iterator[Sample]:
    """The last sample of an archive that `is_cut` may lack its caption, so it is left out."""
    before = context.account.passed_over.copy()
    found = False
    with ExitStack() as stack:
        for sample in _Members(archive, context, stack, is_cut).samples():
            found = True
            yield sample
    if not found and not is_cut:
        kinds = ", ".join(context.account.passed_over - before)
        advice = "Correct --image-field" if context.selection.image_field else "Leave it out"
        yield failure(
            f"{archive.path}: gave no picture; it holds {f'only {kinds}' if kinds else 'nothing'}. "
            f"{advice}, or give its pictures an extension such as .jpg."
        )


class _Members:
    def __init__(self, archive: Archive, context: Context, stack: ExitStack, is_cut: bool) -> None:
        self.archive, self.context, self.names = archive, context, archive.names
        self.problems: list[str] = []
        self.pictures: dict[int, dict[str, int]] = {}  # each with the member of each field
        self.tables: dict[str, MetadataTable] = {}
        self.unused: set[int] = set()  # members that nothing has accounted for yet
        self.texts = fields.text_suffixes(context.selection, is_shard=archive.is_shard)
        groups: defaultdict[str, list[int]] = defaultdict(list)
        for member, name in enumerate(self.names):
            if any(part != ".." and is_hidden(part) for part in name.split("/")):
                context.account.passed_over["hidden"] += 1
            elif is_table(name):
                self._open_table(member, stack)
            elif name.lower().endswith(_NESTED):
                self._refuse(member, "is an archive or table within an archive. Unpack it first.")
            else:
                groups[fields.split_key(name)[0]].append(member)
                self.unused.add(member)
        if not self.tables:
            self._check_chosen_fields()
        if is_cut and self.names:
            groups.pop(fields.split_key(self.names[-1])[0], None)
        for members in groups.values():
            self._add_key(members)

    def samples(self) -> Iterator[Sample]:
        account = self.context.account
        clashes = names.shared_stems(self.names[member] for member in self.pictures)
        position_of = _positions([self.names[m] for m in self.pictures], self.context.position)
        for member in sorted(sorted(self.pictures), key=self.archive.order):
            name, files = self.names[member], self.pictures[member]
            place, position = self._place(member), position_of(name.rpartition("/")[0])
            try:
                if (content := self._picture(member)) is None:
                    continue
                field_files = tuple(
                    FieldFile(key, self._place(m), self.archive.content(m, MAX_TEXT_BYTES + 1))
                    for key, m in files.items()
                )
                problem = names.why_unsupported(place)
            except VqtokError as error:
                content, field_files, problem = b"", (), str(error)
            account.field_files += len(self.unused.intersection(files.values()))
            self.unused.difference_update((member, *files.values()))
            sample = Sample(
                self.context.prefix + name,
                place,
                content,
                field_files=field_files,
                label=None if fields.has_label_file(files) else position.label,
                split=position.split,
                shares_stem=stem_of(name).casefold() in clashes,
                problem=problem,
            )
            relative, table = self._nearest_table(name)
            yield table.describe(sample, relative) if table else sample
        account.passed_over.update(names.kind_of(self.names[member]) for member in self.unused)
        yield from map(failure, self.problems)

    def _check_chosen_fields(self) -> None:
        selection, some_json = self.context.selection, b""
        for role, field in (("caption", selection.caption_field), ("label", selection.label_field)):
            if not field:
                continue
            for member in [m for m in self.unused if suffix_of(self.names[m]) == ".json"][:1]:
                content = self.archive.content(member, MAX_TEXT_BYTES)
                some_json = bytes(load(content, self._place(member), MAX_TEXT_BYTES))
            if not fields.has_field(field, self.names, some_json):
                raise UsageError(
                    f"{self.archive.path}: has no {role} field '{field}', as a member or in its "
                    f"JSON. Correct --{role}-field."
                )

    def _add_key(self, members: list[int]) -> None:
        """A key that comes again is another sample. The first keeps the name and its own texts."""
        if len({self.names[member] for member in members}) == len(members):
            self._add_sample(members)
            return
        runs: list[dict[str, int]] = []
        tangled = False
        for previous, member in zip([-2, *members], members, strict=False):
            adjacent = member == previous + 1
            if not adjacent or self.names[member] in runs[-1]:
                tangled |= adjacent
                runs.append({})
            runs[-1][self.names[member]] = member
        # Within one unbroken run, only equal sets of fields show where a sample ends.
        is_clear = not tangled or all(run.keys() >= runs[0].keys() for run in runs)
        taken = list(runs[0].values()) if is_clear else []
        self._add_sample(taken)
        others = [member for member in members if member not in taken]
        pictures = [m for m in others if suffix_of(self.names[m]) in names.PICTURE_SUFFIXES]
        texts = [m for m in others if suffix_of(self.names[m]) in self.texts]
        for member in pictures or texts[:1]:
            self._refuse(member, "its name or key is repeated. Give each sample a key of its own.")

    def _add_sample(self, members: list[int]) -> None:
        by_name = {self.names[member]: member for member in members}
        texts = [name for name in by_name if suffix_of(name) in self.texts]
        pictures = [name for name in by_name if suffix_of(name) in names.PICTURE_SUFFIXES]
        several = 1 < len(pictures) <= _MOST_PICTURE_FIELDS and self.archive.is_shard
        if not pictures or self.context.selection.image_field:
            # Members such as 0.img and 0.npy are looked into when their turn comes.
            pictures = [name for name in by_name if suffix_of(name) not in fields.TEXT_SUFFIXES]
        pair = fields.pair_by_key if self.archive.is_shard else fields.pair_by_stem
        pairs = pair(pictures, texts)
        taken = self.context.account.picture_fields
        for name in pictures:
            if not metadata.is_chosen(*self._nearest_table(name), self.context.selection):
                continue
            if not names.is_safe_name(name):
                self._refuse(by_name[name], "its path leaves the archive. Rebuild the archive.")
                continue
            self.pictures[by_name[name]] = {k: by_name[t] for k, t in pairs.get(name, {}).items()}
            if several:
                field = fields.split_key(name)[1]
                has_room = field in taken or len(taken) < _MOST_PICTURE_FIELDS
                taken[field if has_room else "others"] += 1

    def _picture(self, member: int) -> Content | None:
        """None if the member turns out to be something else."""
        place, suffix = self._place(member), suffix_of(self.names[member])
        is_named = suffix in names.PICTURE_SUFFIXES
        if self.archive.size(member) > MAX_MEMBER_BYTES:
            if not is_named:
                return None
            raise VqtokError(f"{place}: is over the limit of 1 GiB for a member. Unpack it first.")
        try:
            content = self.archive.content(member, MAX_MEMBER_BYTES)
            if suffix == ".npy":
                file = io.BytesIO(data := bytes(load(content, place)))
                array = read_header(file, len(data), place)
                return array.read(file) if array.dtype == "u1" and len(array.shape) > 1 else None
        except VqtokError:
            if is_named or suffix == ".npy":
                raise
            return None
        if is_named:
            return content
        start = bytes(load(content, place, names.SIGNATURE_BYTES))
        return content if names.starts_like_a_picture(start) else None

    def _open_table(self, member: int, stack: ExitStack) -> None:
        name, place = self.names[member], self._place(member)
        folder = name[: name.rfind("/") + 1]
        if not self.context.selection.reads_tables:
            self.context.account.passed_over[names.kind_of(name)] += 1
        elif folder in self.tables or self.archive.size(member) > MAX_MEMBER_BYTES:
            self._refuse(member, "is a second metadata table, or is over 1 GiB. Unpack and fix it.")
        else:
            data = bytes(load(self.archive.content(member, MAX_MEMBER_BYTES), place))
            try:
                self.tables[folder] = MetadataTable(io.BytesIO(data), place, self.context)
                stack.callback(self.tables[folder].close)
            except NoPictures as error:
                self.problems.append(str(error))

    def _nearest_table(self, name: str) -> tuple[str, MetadataTable | None]:
        """With the member's path from that table's folder."""
        folder = max(filter(name.startswith, self.tables), key=len, default="")
        return name.removeprefix(folder), self.tables.get(folder)

    def _refuse(self, member: int, problem: str) -> None:
        self.unused.discard(member)
        self.problems.append(f"{self._place(member)}: {problem}")

    def _place(self, member: int) -> str:
        return f"{self.archive.path}/{self.names[member]}"


def _positions(pictures: list[str], top: Position) -> Callable[[str], Position]:
    """The class and split of each folder, by the rules for folders on disk."""
    holding = {name.rpartition("/")[0] for name in pictures}
    children: defaultdict[str, set[str]] = defaultdict(set)
    for folder in holding:
        while folder:
            folder, _, child = folder.rpartition("/")
            children[folder].add(child)

    @cache
    def position_of(folder: str) -> Position:
        position, parent = top, ""
        for child in filter(None, folder.split("/")):
            position = position.inside(child, children[parent], parent in holding)
            parent = f"{parent}/{child}" if parent else child
        return position.of_pictures(children[parent])

    return position_of
