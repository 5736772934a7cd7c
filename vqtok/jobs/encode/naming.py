"""Which of a job's inputs an output knows already, so that they keep their names and options."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from vqtok.errors import UsageError, VqtokError
from vqtok.images.read import digest_of
from vqtok.jobs.encode.settings import Request
from vqtok.sources.folders import Prefix, is_container, root_of, roots_of
from vqtok.sources.layout import is_split_file
from vqtok.sources.names import container_suffix
from vqtok.sources.recorded import record_of, with_recorded
from vqtok.sources.sample import Sample, load
from vqtok.sources.scan import Scan
from vqtok.sources.selection import Selection
from vqtok.storage.inputs import parts_of, walk
from vqtok.storage.locations import Location, at, identity
from vqtok.tokens.collection import Collection, InputRecord
from vqtok.tokens.splits import SPLIT_WORDS

_PROBED = 8


class Sources(NamedTuple):
    """One scan for each set of options under which the inputs were stored."""

    scans: list[Scan]
    records: dict[str, InputRecord]  # of these inputs
    others: dict[str, InputRecord]  # of the stored inputs that were not given
    unknown_inputs: tuple[str, ...]  # the places of inputs that the output does not know
    is_known: bool  # whether the output holds pictures of any of them

    @property
    def latest(self) -> dict[str, Any] | None:
        """The options that an input which joins later starts from."""
        return next(reversed(self.records.values())).selection

    def is_own(self, sample: Sample) -> bool:
        """Whether another picture stored under its name was its earlier version."""
        return not (
            self.unknown_inputs and os.path.abspath(sample.place).startswith(self.unknown_inputs)
        )


class Stored(NamedTuple):
    """What an output has to tell its inputs by."""

    folder: Location
    record: Collection | None
    is_empty: bool
    digest_of: Callable[[str], str | None]  # the start of it, for a sample's name
    fields: Callable[[], set[str]]


def scan_inputs(
    paths: Sequence[Location], given: Selection, stored: Stored, request: Request
) -> Sources:
    """An input is known by its place, or else by its first pictures, if it has been moved."""
    roots, record = roots_of(paths), stored.record
    members = defaultdict[Location, list[Location]](list)
    for path in paths:
        members[root_of(path, is_lone=len(paths) == 1)].append(path)
    known = dict(record.places) if record and record.finished else {}
    if record and not record.places and not stored.is_empty:
        known = _places_of_0_2(paths, roots, record.inputs)
    found = {root: _recorded(root, known) for root in roots}
    # A token folder may have been filled from two places under the same prefix.
    given_keys = {_key(place) for root in roots for place, _ in _lineage(root)} if known else set()
    shared = {one.prefix for key, one in known.items() if key not in given_keys}
    unknown_inputs = []
    for root in [root for root, one in found.items() if one is None or one.prefix in shared]:
        unknown_inputs.append(os.path.abspath(str(root)))
        if found[root] is None and not stored.is_empty:
            found[root] = _recognised(
                root, members[root], roots[root], given, stored, known, request.append
            )
            if found[root] and record and not record.records_inputs:
                unknown_inputs.pop()
    earlier = next(filter(None, found.values()), None)
    is_known = earlier is not None or any(_key(path) in known for path in paths)
    prefixes = {
        root: Prefix(one.prefix, one.layout_prefix)
        if (one := found[root])
        else _new_prefix(root, members[root], roots[root], known)
        if (request.append or is_known) and not stored.is_empty
        else roots[root]
        for root in roots
    }
    if not any(found.values()) and request.append and record and record.has_hashed_splits:
        _check_no_split_is_hidden(roots, known, stored.folder)
    used: dict[str, InputRecord] = {}  # the stored inputs that these are, or hold

    def prefix_of(path: Location) -> Prefix | None:
        if known and (key := _key(path)) in known:
            one = used[key] = _seen_from(path, known[key], roots, prefixes, given)
            return Prefix(one.prefix, one.layout_prefix)
        return prefixes.get(path)

    groups = defaultdict[Selection, list[Location]](list)
    for root in roots:
        own = found[root] or (None if request.append else earlier)
        selection = _selection(given, own, stored, request.append)
        # Where stored pictures have no classes, one more folder does not give them any.
        if own and record and not (request.force or _has_classes(selection, record)):
            selection = replace(selection, infers_classes=False)
        groups[selection].append(root)
    scans, records = [], dict[str, InputRecord]()
    for selection, group in groups.items():
        mine = {path for root in group for path in members[root]}
        mine_in_order = [path for path in paths if path in mine]
        used.clear()
        scan = Scan(mine_in_order, selection, stored.folder, prefixes=prefix_of, given=given)
        scans.append(scan)
        options = record_of(scan, stored.folder)
        for key, one in used.items():
            own_options = _selection(given, one, stored, request.append)
            if one.selection is not None and own_options.stated != selection.stated:
                raise UsageError(
                    f"{scan.origin}: holds inputs that {stored.folder} has stored with different "
                    "options, such as `tables`. Name each of those inputs, or give the options "
                    "for all."
                )
            records[key] = one.model_copy(update={"selection": options})
        records |= {
            _key(root): InputRecord(
                prefix=prefixes[root].name, layout_prefix=prefixes[root].layout, selection=options
            )
            for root in group
            if _key(root) not in used
        }
    moved = [one for root, one in found.items() if _key(root) not in known]
    others = {
        k: one for k, one in known.items() if k not in records and not any(one is m for m in moved)
    }
    return Sources(scans, records, others, tuple(unknown_inputs), is_known)


def _key(path: Location) -> str:
    """A hash, so that no home folder is stored."""
    return hashlib.sha256(os.fsencode(identity(path))).hexdigest()[:32]


def _lineage(path: Location) -> Iterator[tuple[Location, str]]:
    """Itself and each folder above it, with the path from there to its contents."""
    path, below = at(identity(path)), ""
    for _ in range(len(path.parts) - 1):
        yield path, below
        path, below = path.parent, f"{path.name}/{below}"


def _recorded(root: Location, known: dict[str, InputRecord]) -> InputRecord | None:
    for place, below in _lineage(root) if known else ():
        if one := known.get(_key(place)):
            prefixes = {"prefix": one.prefix + below, "layout_prefix": one.layout_prefix + below}
            return one.model_copy(update=prefixes) if below else one
    return None


def _seen_from(
    path: Location,
    one: InputRecord,
    roots: dict[Location, Prefix],
    prefixes: dict[Location, Prefix],
    given: Selection,
) -> InputRecord:
    """A stored folder's own name starts to count where it is a split among others, or where a
    new --layout describes the folder above it. Its samples keep their names.
    """
    if one.layout_prefix or container_suffix(path.name):
        return one
    stated = tuple((one.selection or {}).get("layout", ())) or None
    has_new_layout = given.layout not in (None, stated)
    is_split = is_split_file(path.name) and (has_new_layout or stated is None)
    parts = parts_of(path)
    if path in roots:
        layout = roots[path].layout if is_split else ""
    elif is_split or has_new_layout:
        root = next(root for root in roots if parts[: len(parts_of(root))] == parts_of(root))
        layout = prefixes[root].layout + "".join(f"{p}/" for p in parts[len(parts_of(root)) :])
    else:
        return one
    return one.model_copy(update={"layout_prefix": layout})


def _check_no_split_is_hidden(
    roots: dict[Location, Prefix], known: dict[str, InputRecord], folder: Location
) -> None:
    """A lone val/ is stored as a whole data set, most of which counts as training data."""
    held_out = [word for word, split in SPLIT_WORDS.items() if split != "train"]
    for root, word in product(filter(lambda root: is_split_file(root.name), roots), held_out):
        if (one := known.get(_key(sibling := root.parent / word))) and not one.layout_prefix:
            raise UsageError(
                f"{folder}: holds {sibling} without its split, so its pictures would be trained "
                f"on. Give {sibling} again, together with {root}."
            )


def _recognised(
    root: Location,
    paths: list[Location],
    default: Prefix,
    given: Selection,
    stored: Stored,
    known: dict[str, InputRecord],
    append: bool,
) -> InputRecord | None:
    """Some of its first pictures must be stored under one prefix, and with --append all of them."""

    def prefix_of(path: Location) -> Prefix | None:
        one = known.get(_key(path))
        return Prefix(one.prefix, "") if one else Prefix("", "") if path == root else None

    selection, digests = Selection(image_field=given.image_field, reads="pictures"), {}
    for sample in Scan(paths, selection, stored.folder, prefixes=prefix_of).first_samples(_PROBED):
        with suppress(VqtokError):
            digests[sample.name] = digest_of(load(sample.content, sample.place))
    tails = ["".join(f"{part}/" for part in parts_of(root)[-n:]) for n in range(1, 5)]
    candidates = [InputRecord(prefix=default.name, layout_prefix=default.layout)]
    candidates += [InputRecord(prefix=tail, layout_prefix=tail) for tail in ["", *tails]]
    for candidate in [*known.values(), *candidates]:
        same = [
            d.startswith(stored.digest_of(candidate.prefix + n) or "?") for n, d in digests.items()
        ]
        if any(same) and (all(same) or not append):
            return candidate
    return None


def _new_prefix(
    root: Location, paths: list[Location], default: Prefix, known: dict[str, InputRecord]
) -> Prefix:
    """An input that joins others goes by its own name, lengthened until no other has it."""
    parts, taken = parts_of(root), [one.prefix for one in known.values() if one.prefix]
    tails = (
        "".join(f"{part.strip('/:') or 'root'}/" for part in parts[-n:])
        for n in range(1, len(parts) + 1)
    )
    free = (t for t in tails if not any(t.startswith(p) or p.startswith(t) for p in taken))
    name = next(free, f"{_key(root)[:8]}/")
    if paths != [root]:
        return Prefix(name, default.layout)
    # Next month's folder is laid out as the first one was, unless it is itself a split or a class.
    began_alone = not known or any(not one.layout_prefix for one in known.values())
    is_data_set = root.is_dir() and bool(next(walk(root)).folders) and not is_split_file(root.name)
    return Prefix(name, "" if began_alone and is_data_set else f"{root.name}/")


def _selection(
    given: Selection, own: InputRecord | None, stored: Stored, append: bool
) -> Selection:
    """An output's options fill in for those that were not given."""
    record = stored.record
    if record is None:
        return given
    if own and own.selection is not None:
        return with_recorded(given, own.selection, stored.folder)
    if record.selection is None:  # 0.2.0 recorded no options
        fields = (field.removeprefix("original.") for field in stored.fields() - {"txt"})
        return replace(given, inherited=tuple(sorted(fields)))
    # Another input's table could match this one's pictures by their file names.
    without = ("tables",) if append and not own and not stored.is_empty else ()
    options = {key: value for key, value in record.selection.items() if key not in without}
    return with_recorded(given, options, stored.folder)


def _has_classes(selection: Selection, record: Collection) -> bool:
    if selection.inherited is not None:
        return bool(record.classes) or record.layout != "pack"
    return any("{label}" in pattern for pattern in selection.inferred)


def _places_of_0_2(
    paths: Sequence[Location], roots: dict[Location, Prefix], inputs: str
) -> dict[str, InputRecord]:
    """It recorded one hash for all its inputs, in which pictures counted as their folder."""

    def place_of(path: Location) -> Location:
        with suppress(VqtokError):
            return path if is_container(path) else path.parent
        return path

    def hash_of(places: list[Location]) -> str:
        return hashlib.sha256(
            b"\0".join(sorted({os.fsencode(identity(p)) for p in places}))
        ).hexdigest()

    places = list(map(place_of, paths))
    if hash_of(places) == inputs:
        return {
            _key(r): InputRecord(prefix=p.name, layout_prefix=p.layout) for r, p in roots.items()
        }
    return {_key(place): InputRecord() for place in places if hash_of([place]) == inputs}
