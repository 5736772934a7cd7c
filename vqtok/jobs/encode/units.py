"""The inputs as units of work, each with a key that changes whenever its samples could."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from vqtok.errors import VqtokError
from vqtok.jobs.encode.manifest import LAST_LETTER, NameRange
from vqtok.jobs.tally import Tally
from vqtok.sources.entries import Entry
from vqtok.sources.names import TAR_SUFFIXES
from vqtok.sources.sample import Sample
from vqtok.sources.scan import Scan
from vqtok.storage.locations import at, stat


class Unit(NamedTuple):
    """A container, or a run of loose pictures."""

    key: str
    scan: Scan
    entries: list[Entry]
    names: NameRange
    size: int  # in bytes
    is_sure: bool  # whether the same key does mean the same bytes

    @property
    def is_container(self) -> bool:
        return self.entries[0].is_container

    @property
    def folder(self) -> str:
        """The start that the places of its files have in common."""
        first, last = (entry.place for entry in (self.entries[0], self.entries[-1]))
        folders = (first[: n + 1] for n in reversed(range(len(first))) if first[n] in "/\\")
        return next(filter(last.startswith, folders), "")


class Assignment(NamedTuple):
    """The stretch of a unit that one part takes, from 0 to 1."""

    unit: Unit
    start: float = 0.0
    stop: float = 1.0

    def blocks(self, count: int) -> list[int]:
        return [block for block in range(count) if self.has(block, count)]

    def has(self, block: int, count: int) -> bool:
        return self.start <= (block + 0.5) / count < self.stop


def list_units(scans: Sequence[Scan], shard_size: int, salt: object, tally: Tally) -> list[Unit]:
    """`tally` gets whatever else the inputs' folders hold."""
    places: dict[str, str] = {}
    table_stat = cache(lambda place: stat(at(place))[:2])
    units = []
    for scan in scans:
        for entries in _groups(scan, shard_size, tally):
            facts: list[object] = [shard_size, salt]
            stats, names, listing, table_stats = [], [], None, list[tuple[int, str]]()
            for entry in entries:
                if entry.listing is not listing:
                    context, tables = scan.context_of(entry)
                    facts.append(context)
                    table_stats += map(table_stat, tables)
                    listing = entry.listing
                name = (
                    scan.prefix_of(entry)
                    if entry.is_container
                    else listing.sample_name(entry.member)
                )
                if places.setdefault(name, entry.place) != entry.place:
                    raise VqtokError(
                        f"{entry.place}: would get the same name as {places[name]}. Rename it, or "
                        "give it a pack of its own."
                    )
                names.append(name)
                facts += entry.files
                stats += [
                    listing.stat(member)[:2] for member in (entry.member, *entry.files.values())
                ]
            key = hashlib.sha256(ascii((facts, names, stats, table_stats)).encode()).hexdigest()[
                :32
            ]
            last = max(names) + (LAST_LETTER if entries[0].is_container else "")
            size = sum(max(1, size) for size, _ in stats)
            is_sure = all(version for _, version in (*stats, *table_stats))
            units.append(Unit(key, scan, entries, (min(names), last), size, is_sure))
    return units


def share_of(units: Sequence[Unit], part: int, parts: int) -> Iterator[Assignment]:
    """Each part takes an equal stretch of the bytes, as nearly as the units can be divided."""
    each, start = sum(unit.size for unit in units) / parts, 0
    for unit in units:
        low, high = ((n * each - start) / unit.size for n in (part, part + 1))
        low, high = (-1.0 if part == 0 else low), (2.0 if part == parts - 1 else high)
        if not _is_divided(unit, each):
            yield from [Assignment(unit)] if low <= 0.5 < high else []
        elif low < 1 and high > 0:
            yield Assignment(unit, max(0.0, low), min(1.0, high))
        start += unit.size


def _is_divided(unit: Unit, share: float) -> bool:
    """Each part that has some of a container must list it, which for a tar can be dear."""
    entry = unit.entries[0]
    if not entry.place.lower().endswith(TAR_SUFFIXES):
        return unit.is_container and unit.size > share / 4
    is_plain = entry.place.lower().endswith(".tar")
    return is_plain and unit.size > (2 * share if entry.listing.is_remote else share / 4)


def _groups(scan: Scan, shard_size: int, tally: Tally) -> Iterator[list[Entry]]:
    """A run of pictures ends at one name in `shard_size`, so a new picture changes one run."""
    run: list[Entry] = []
    for entry in scan.entries(tally.account):
        if isinstance(entry, Sample):
            tally.add_failure(entry, entry.problem)
        elif entry.is_container:
            yield from filter(None, (run, [entry]))
            run = []
        else:
            run.append(entry)
            name = entry.listing.sample_name(entry.member).encode(errors="surrogatepass")
            if int.from_bytes(hashlib.sha256(name).digest()[:8]) % shard_size == 0:
                yield run
                run = []
    if run:
        yield run
