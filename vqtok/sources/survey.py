"""What is settled before any picture is read, so that its meaning is the same for every reader."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from vqtok.errors import UsageError, VqtokError
from vqtok.sources import layout, names
from vqtok.sources.annotation import annotate
from vqtok.sources.columns import spelled
from vqtok.sources.entries import Entry
from vqtok.sources.folders import has_own_pictures
from vqtok.sources.listing import Listing
from vqtok.sources.reader import Found, Reader, Visit
from vqtok.sources.sample import Account, Sample
from vqtok.sources.selection import Selection
from vqtok.storage.names import stem_of

# A first look takes in the first and the last container of so many numbered series, and so many
# members of each.
_LOOK_SERIES, LOOK_MEMBERS = 32, 64
_MOST_SEARCHED = 100_000  # samples in which an option must match, if none of the first look does


def join_tables(reader: Reader) -> None:
    """Those on disk. An archive's own are joined when it is opened."""
    tables = reader.tables
    added = [tables.add(place, "stated") for place in reader.selection.tables or ()]
    for listing in reader.listings if reader.finds_tables else ():
        for place in map(listing.place, listing.contents.tables):
            added += [] if tables.at(place) else [tables.add(place, "found")]
        for place in _tables_above(listing):
            added += [] if tables.at(place) else [tables.add(place, "above")]
    reader.containers = [entry for entry in reader.containers if not tables.at(entry.place)]
    if added:
        loose = (one.place(m) for one in reader.listings for m in one.contents.pictures)
        # A metadata table describes files, and not the rows of other tables.
        reached = [e for e in reader.containers if tables.stated or _is_reached_archive(reader, e)]
        inside = (found for entry in reached for found in reader.read(entry, Visit(Account())))
        tables.join(
            added, chain(loose, (found.table_path for found in inside if found.sample.name))
        )


def infer_layout(reader: Reader, inputs: Sequence[str]) -> layout.Layout:
    folders = {
        listing.layout_prefix
        for listing in reader.listings
        if reader.chosen(listing) and (not listing.skips_ours or has_own_pictures(listing))
    }
    looked = {e.place: (e, most) for e, most in _first_look(reader) if _is_archive(e)}
    folders |= {reader.prefixes(e)[1] for e in reader.containers if e.place not in looked}
    for entry, most in looked.values():
        inside = reader.read(entry, Visit(Account(), most=most))
        folders |= {folder_of(found.layout_path) for found in inside if found.sample.name}
    return layout.infer(
        folders, inputs, reader.selection.inferred, classes=reader.selection.infers_classes
    )


def check_options(
    reader: Reader, given: Selection, origin: str, meaning: Callable[[Found, Account], Sample]
) -> None:
    """An option that matches nothing is an error."""
    visit, example = Visit(Account()), ""
    # What an output has recorded may be meant for other inputs, but its captions must not go.
    fields = replace(reader.selection, fields=given.fields).named_fields()
    stated = layout.Layout(given.layout or ())
    patterns = set(stated.patterns)
    look = (
        islice(reader.read(entry, visit._replace(most=most)), LOOK_MEMBERS)
        for entry, most in _first_look(reader)
    )
    everything = islice(reader.found(visit), None if reader.tables.stated else _MOST_SEARCHED)
    loose = reader.found(visit, with_containers=False)
    for found in chain(chain.from_iterable(look), loose, everything) if fields or patterns else ():
        example = example or found.layout_path
        patterns -= stated.matching(found.layout_path)
        if fields:
            fields = _lacking(fields, meaning(found, visit.account), reader)
        if not (fields or patterns):
            return
    if not example:
        return  # the job says that there are no images
    if patterns:
        raise UsageError(
            f"`layout={min(patterns)!r}`: matches no name, such as {example}. Correct it."
        )
    account = visit.account
    field, option = fields.popitem()
    others = f" Its fields are {', '.join(account.left_out):.200}." if account.left_out else ""
    table_hint = f", or join {next(iter(account.unread))} with `tables`" if account.unread else ""
    raise UsageError(f"{origin}: has no field '{field}'.{others} Correct {option}{table_hint}.")


def folder_of(path: str) -> str:
    return path[: path.rfind("/") + 1]


def _lacking(fields: dict[str, str], sample: Sample, reader: Reader) -> dict[str, str]:
    try:
        texts, label, split = annotate(sample._replace(label=None, split=None), reader.selection)
    except UsageError:
        raise
    except VqtokError:
        return fields  # it is named when it is read
    stored = {spelled(name) for key in texts for name in (key, stem_of(key))}
    roles = {"`caption_field`": texts.get("txt"), "`label_field`": label is not None}
    roles |= {"`split_field`": split}
    return {
        f: option for f, option in fields.items() if not roles.get(option, spelled(f) in stored)
    }


def _first_look(reader: Reader) -> Iterator[tuple[Entry, int | None]]:
    """The containers that stand for all, each with how many of its members to list."""
    series: dict[str, list[Entry]] = {}
    for entry in reader.containers:
        series.setdefault(re.sub(r"\d+", "", entry.layout_path), []).append(entry)
    for first, *rest in islice(series.values(), _LOOK_SERIES):
        is_whole = not (rest and first.place.lower().endswith(names.TAR_SUFFIXES))
        yield from ((entry, None if is_whole else LOOK_MEMBERS) for entry in [first, *rest[-1:]])


def _is_archive(entry: Entry) -> bool:
    return entry.place.lower().endswith(names.ARCHIVE_SUFFIXES)


def _is_reached_archive(reader: Reader, entry: Entry) -> bool:
    return _is_archive(entry) and bool(reader.tables.over(entry.place))


def _tables_above(listing: Listing) -> Iterator[str]:
    """For pictures that are named one by one: the table beside them, or in the folder above."""
    if listing.named and listing.contents.pictures:
        for folder in (listing.path, os.path.join(listing.path, os.pardir)):
            places = (os.path.normpath(os.path.join(folder, name)) for name in names.TABLE_NAMES)
            yield from islice(filter(os.path.isfile, places), 1)
