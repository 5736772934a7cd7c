"""The files of a folder, tar or zip behind one interface, and which of them belong together."""

import io
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Any

from vqtok.errors import TryAgain, VqtokError, reading
from vqtok.images.arrays import is_meant_as_pictures
from vqtok.sources import names
from vqtok.sources.columns import is_text
from vqtok.sources.sample import ByteRange
from vqtok.storage.locations import is_url, local_stat
from vqtok.storage.names import is_safe_name, stem_of, suffix_of
from vqtok.storage.npy import ArrayPlace, read_header
from vqtok.storage.remote import RemoteFile, Stat, Url

HEAD_BYTES = 4096  # enough to tell what a file is
_HIDDEN = re.compile(r"(^|/)(\.(?!\.(/|$))|__MACOSX(/|$))")


@dataclass
class Contents:
    """A listing's members, by what they are."""

    pictures: list[int] = field(default_factory=list)
    containers: list[int] = field(default_factory=list)
    tables: list[int] = field(default_factory=list)
    others: list[int] = field(default_factory=list)
    refused: dict[int, str] = field(default_factory=dict)


class Listing:
    """Files by number. This class reads them from a folder, and its subclasses from an archive.

    The first `named` were given as inputs, and the rest then only lie beside them.
    """

    is_archive = False
    is_cut = False  # then its last sample may lack its caption
    problem = ""  # why it was not listed to its end
    note = ""
    # Where in the job it is.
    prefix = ""  # of its samples' names: empty, or ending in /
    layout_prefix = ""  # the same, as a layout sees it
    skips_ours = False

    def __init__(
        self, path: str, names: list[str], named: int = 0, stats: dict[str, Stat] | None = None
    ) -> None:
        """A store gives the `stats` of its files."""
        self.path, self.names, self.named, self._stats = path, names, named, stats
        self.is_remote = is_url(path)
        self.passed_over: Counter[str] = Counter()  # what was left out of `names`
        self._start = f"{path}/" if self.is_archive or self.is_remote else os.path.join(path, "")

    def place(self, member: int) -> str:
        return self._start + self.names[member]

    def sample_name(self, member: int) -> str:
        return self.prefix + self.names[member]

    def stat(self, member: int) -> Stat:
        if self._stats is not None:
            return self._stats[self.names[member]]
        try:
            return local_stat(os.stat(self.place(member)))
        except OSError:  # it is named when it is read
            return Stat(0, "")

    def size(self, member: int) -> int:
        return self.stat(member).size

    def order(self, member: int) -> int:
        """A sort key for the order that is cheapest to read."""
        return member

    def byte_range(self, member: int) -> ByteRange | None:
        """Where its bytes lie, if a worker can read them from there."""
        return ByteRange(self.place(member))

    @contextmanager
    def open(self, member: int) -> Iterator[IO[bytes]]:
        with reading(self.place(member)), self.open_file(member) as file:
            yield file

    def open_file(self, member: int, *, whole: bool = False, glance: bool = False) -> Any:
        """Of a folder's file. It is unbuffered, so that listing a tar reads only its headers."""
        place = self.place(member)
        if self.is_remote:
            return RemoteFile(Url(place), self.size(member), whole=whole, glance=glance)
        with reading(place):
            return open(place, "rb", buffering=0)

    def read(self, member: int, most: int) -> bytes:
        if self.is_remote and not self.is_archive:
            return Url(self.place(member)).read_bytes(0, most) if self.size(member) else b""
        with self.open(member) as file:
            return file.read(most)

    def close(self) -> None:
        pass

    def content(self, member: int, most: int) -> bytes | ByteRange:
        return self.byte_range(member) or self.read(member, most)

    def array(self, member: int) -> ArrayPlace:
        head = io.BytesIO(self.read(member, HEAD_BYTES))
        size = self.size(member)
        return read_header(head, sys.maxsize if size < 0 else size, self.place(member))

    @cached_property
    def contents(self) -> Contents:
        found = Contents()
        unknown = []
        for member in _unrepeated(self, found.refused):
            name = self.names[member]
            if self.is_archive and _HIDDEN.search(name):  # a folder's walk leaves them out
                self.passed_over["hidden"] += 1
            elif suffix_of(name) in names.PICTURE_SUFFIXES:
                found.pictures.append(member)
            else:
                unknown.append(member)
        stems = stems_of(self.names[member] for member in found.pictures) if unknown else set()
        for member in unknown:
            self._sort(member, found, owner_of(self.names[member], stems) is not None)
        for members in (found.pictures, found.containers, found.tables) if self.is_archive else ():
            for member in [m for m in members if not is_safe_name(self.names[m])]:
                members.remove(member)
                found.refused[member] = "its path leaves the archive. Rebuild the archive."
        return found

    def _sort(self, member: int, found: Contents, has_owner: bool) -> None:
        """`has_owner` says that it is named after a picture, as a caption or an embedding is."""
        name, suffix = self.names[member], suffix_of(self.names[member])
        is_named = member < self.named
        if names.is_table(name):
            kind = found.tables
        elif self.named and not is_named:
            kind = found.others
        elif suffix == ".npy":
            kind = self._kind_of_array(member, found, has_owner)
        elif name.lower().endswith(names.CONTAINER_SUFFIXES):
            # `datasets` leaves cache files beside what it saved, which repeat its rows.
            is_cache = suffix == ".arrow" and name.startswith("cache-") and not is_named
            is_field = suffix == ".npz" and (has_owner or self.is_archive)
            if self.is_archive and not (is_field or name.endswith(names.UNSUPPORTED_TABLES)):
                found.refused[member] = "is an archive or table within an archive. Unpack it first."
                return
            kind = found.others if is_cache or is_field or self.is_archive else found.containers
        elif has_owner or (suffix and is_text(name) and not is_named):
            kind = found.others
        else:
            kind = found.pictures if is_named or self._is_picture(member) else found.others
        kind.append(member)

    def _kind_of_array(self, member: int, found: Contents, has_owner: bool) -> list[int]:
        try:
            array = self.array(member)
        except VqtokError:
            return found.others if has_owner else found.pictures  # so that it is named
        is_meant = is_meant_as_pictures(array) and (array.dtype == "u1" or not has_owner)
        if not is_meant and member >= self.named:
            return found.others
        return found.containers if len(array.shape) == 4 else found.pictures

    def _is_picture(self, member: int) -> bool:
        try:
            return names.starts_like_a_picture(self.read(member, HEAD_BYTES))
        except TryAgain:
            return self.is_remote  # so that it is named, and tried again
        except VqtokError:
            return False


def split_key(name: str) -> tuple[str, str]:
    """WebDataset's key and field: a/01.left.jpg is a/01 and left.jpg."""
    folder, slash, base = name.rpartition("/")
    key, _, field = base.partition(".")
    return folder + slash + key, field.lower()


def beginnings(name: str) -> list[str]:
    """d/a.b.jpg gives d/a, d/a.b and d/a.b.jpg."""
    found, end = [], name.rfind("/")
    while (end := name.find(".", end + 1)) >= 0:
        found.append(name[:end])
    return [*found, name]


def stems_of(pictures: Iterable[str]) -> set[str]:
    return {stem for name in pictures for stem in beginnings(name)}


def owner_of(name: str, stems: Collection[str]) -> str | None:
    """The longest beginning that a file shares with a picture. The rest is its field."""
    for stem in beginnings(name)[-2::-1]:
        if stem in stems:
            field = name[len(stem) + 1 :]
            # Numbered names such as cat.1.jpg and cat.2.txt begin alike by accident.
            return None if field[:1].isdigit() else stem
    return None


def pair(listing: Listing, pictures: Iterable[int]) -> dict[int, dict[str, int]]:
    """The member that holds each field of each picture. a.jpg takes a.txt, or rather a.jpg.txt."""
    contents, by_stem = listing.contents, defaultdict[str, dict[str, int]](dict)
    if not contents.others:
        return {}
    whole = {listing.names[member] for member in contents.pictures}
    stems = stems_of(whole)
    for member in contents.others:
        if (stem := owner_of(name := listing.names[member], stems)) is not None:
            by_stem[stem][name[len(stem) + 1 :].lower().removesuffix(".gz")] = member
    pairs: dict[int, dict[str, int]] = {}
    for member in pictures:
        name = listing.names[member]
        for stem in beginnings(name):
            # a.png.txt is a.png's, and not a.png.jpg's.
            if stem in by_stem and (stem == name or stem not in whole):
                pairs[member] = pairs.get(member, {}) | by_stem[stem]
    return pairs


def has_field(picture: str, field: str) -> bool:
    """`mask`, `mask.png` and, in a numbered name, `png` all name the field of 01.mask.png."""
    own = split_key(picture)[1]
    is_numbered = any(map(str.isdigit, own.rpartition(".")[0]))
    spellings = (own, stem_of(own), suffix_of(picture)[1:] if is_numbered else own)
    return field.lower().lstrip(".") in spellings


def _unrepeated(listing: Listing, refused: dict[int, str]) -> Iterable[int]:
    """A key that comes again is another sample. The first keeps the name and its own texts."""
    found = listing.names
    if not listing.is_cut and len(set(found)) == len(found):
        return range(len(found))
    groups, kept = defaultdict(list), []
    for member, name in enumerate(found):
        groups[split_key(name)[0]].append(member)
    if listing.is_cut and found:
        del groups[split_key(found[-1])[0]]
    for members in groups.values():
        if len({found[member] for member in members}) == len(members):
            kept += members
            continue
        runs: list[dict[str, int]] = []
        tangled = False
        for previous, member in zip([-2, *members], members, strict=False):
            adjacent = member == previous + 1
            if not adjacent or found[member] in runs[-1]:
                tangled |= adjacent
                runs.append({})
            runs[-1][found[member]] = member
        # Within one unbroken run, only equal sets of fields show where a sample ends.
        is_clear = not tangled or all(run.keys() >= runs[0].keys() for run in runs)
        kept += (taken := list(runs[0].values()) if is_clear else [])
        others = [member for member in members if member not in taken]
        pictures = [m for m in others if suffix_of(found[m]) in names.PICTURE_SUFFIXES]
        for member in pictures or others[:1]:
            refused[member] = "its name or key is repeated. Give each sample a key of its own."
    return sorted(kept)


def member_name(raw: str) -> str:
    return "/".join(part for part in raw.split("/") if part not in ("", "."))


@contextmanager
def unpacking(problem: Callable[[Exception], str]) -> Iterator[None]:
    """Name the archive in any failure to unpack it."""
    try:
        yield
    except (VqtokError, MemoryError):
        raise
    except Exception as error:  # each decompressor has errors of its own
        if missing := re.search(r"(bz2|lzma|zlib)\W* module", str(error)):
            place = problem(error).partition(": ")[0]
            raise VqtokError(
                f"{place}: may need the {missing[1]} module, which this Python was built without. "
                "Unpack it first, or use another Python."
            ) from error
        raise VqtokError(f"{problem(error)} Download it again.") from error
