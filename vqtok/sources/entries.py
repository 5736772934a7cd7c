"""From a listing to its pictures and containers, with everything else in it accounted for."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from vqtok.sources import names
from vqtok.sources.columns import file_columns
from vqtok.sources.listing import Listing, pair, split_key
from vqtok.sources.sample import Account, mention
from vqtok.sources.selection import Selection
from vqtok.storage.names import kind_of, stem_of, suffix_of

_MOST_PICTURE_FIELDS = 16
_ANNOTATION_SUFFIXES = {".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet", ".xlsx", ".mat"}
_NO_ANNOTATIONS = ("state.json", "dataset_info.json", "dataset_dict.json", "_stats.json")


class Entry(NamedTuple):
    """A picture, with the members that hold the fields to read of it, or a container."""

    listing: Listing
    member: int
    is_container: bool
    files: Mapping[str, int] = {}
    shares_stem: bool = False

    @property
    def place(self) -> str:
        return self.listing.place(self.member)

    @property
    def layout_path(self) -> str:
        return self.listing.layout_prefix + self.listing.names[self.member]


def entries_of(
    listing: Listing,
    selection: Selection,
    account: Account,
    pictures: list[int],
    is_read: Callable[[str], object],
) -> list[Entry]:
    """The chosen `pictures` and the containers, in the order of reading.

    `is_read` knows the places of the files that are read in another way.
    """
    contents = listing.contents
    pairs = {} if selection.reads == "pictures" else pair(listing, pictures)
    clashes = names.shared_stems(map(listing.sample_name, pictures))
    entries, used = [], set[int]()
    for member in pictures:
        files = pairs.get(member, {})
        if files:
            wanted = file_columns(tuple(files), selection)
            mention(account.left_out, wanted.left_out(files))
            files = {field: files[field] for field in wanted.used}
            used.update(files.values())
        shares = bool(clashes) and stem_of(listing.sample_name(member)).casefold() in clashes
        entries.append(Entry(listing, member, False, files, shares))
    entries += [
        Entry(listing, m, True) for m in contents.containers if not is_read(listing.place(m))
    ]

    account.passed_over += listing.passed_over
    account.field_files += len(used)
    mention(account.notes, filter(None, [listing.note]))
    _count_picture_fields(listing, pictures, account.picture_fields)
    owned = {member for files in pairs.values() for member in files.values()}
    for member in sorted({*contents.pictures, *contents.others, *contents.tables} - {*pictures}):
        place = listing.place(member)
        if member not in used and not is_read(place) and not 0 < listing.named <= member:
            pass_over(place, account, is_field=member in owned or selection.reads != "all")
    return sorted(sorted(entries, key=lambda e: e.member), key=lambda e: listing.order(e.member))


def pass_over(place: str, account: Account, *, is_field: bool = False) -> None:
    account.passed_over[kind_of(place)] += 1
    may_annotate = suffix_of(place) in _ANNOTATION_SUFFIXES and not place.endswith(_NO_ANNOTATIONS)
    if may_annotate and not is_field:
        mention(account.unread, [place])


def _count_picture_fields(listing: Listing, pictures: list[int], taken: Counter[str]) -> None:
    """Where a WebDataset sample has several pictures, the user may want only one."""
    if not listing.is_archive:
        return
    keys = Counter(split_key(listing.names[member])[0] for member in listing.contents.pictures)
    for member in pictures if len(keys) < len(listing.contents.pictures) else ():
        key, field = split_key(listing.names[member])
        if 1 < keys[key] <= _MOST_PICTURE_FIELDS:
            taken[field if field in taken or len(taken) < _MOST_PICTURE_FIELDS else "others"] += 1
