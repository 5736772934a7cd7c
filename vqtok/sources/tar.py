"""Tars, plain or compressed, with WebDataset's convention for keys and fields."""

import lzma
import posixpath
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, NamedTuple

from vqtok.errors import VqtokError, cause_of, reading
from vqtok.limits import MAX_MEMBER_BYTES, MAX_TEXT_BYTES
from vqtok.sources import archive
from vqtok.sources.fields import text_suffixes
from vqtok.sources.sample import Context, Sample, Span, failure, suffix_of

_DAMAGE = (tarfile.TarError, EOFError, OSError, ValueError, zlib.error, lzma.LZMAError)
_MOST_LINKS = 16
_ZERO_CHUNK = 1 << 16


class _Entry(NamedTuple):
    offset: int
    size: int
    sparse: tarfile.TarInfo | None = None
    is_spooled: bool = False  # then the offset is in the spool


_Listing = tuple[list[str], list[_Entry | str], str, bool]


def samples(path: str, context: Context) -> Iterator[Sample]:
    listing = context.listings.take(path)
    with reading(path), open(path, "rb") as file, tempfile.SpooledTemporaryFile(1 << 24) as spool:
        try:
            opened = tarfile.open(fileobj=file)  # noqa: SIM115 (closed below)
        except _DAMAGE as error:
            raise VqtokError(f"{path}: not a complete tar. Download it again.") from error
        with opened:
            texts = text_suffixes(context.selection, is_shard=True)
            tar = _Tar(path, opened, spool if opened.fileobj is not file else None, texts, listing)
            yield from archive.samples(tar, context, is_cut=tar.is_cut)
        if tar.problem:
            yield failure(tar.problem)


def plain_listing(path: str) -> _Listing | None:
    """None for a tar that is compressed after all, or that fails in a way `samples` will name."""
    with suppress(*_DAMAGE), tarfile.open(path, "r:") as opened:
        tar = _Tar(path, opened, None, frozenset(), None)
        return tar.names, tar.entries, tar.problem, tar.is_cut
    return None


class _Tar:
    """Listed first, since a caption may lie anywhere in it.

    A compressed one is cheap to read only forwards. So its texts are set aside while it is listed,
    and a second pass takes the pictures.
    """

    is_shard = True

    def __init__(
        self,
        path: str,
        tar: tarfile.TarFile,
        spool: IO[bytes] | None,
        texts: frozenset[str],
        listing: _Listing | None,
    ) -> None:
        """Only a compressed tar has a `spool`, for the members with the suffixes `texts`."""
        self.path, self._tar, self._spool, self._texts = path, tar, spool, texts
        self._last: tuple[_Entry | None, bytes] = (None, b"")
        self.problem, self.is_cut = "", False
        self.names: list[str] = []
        self.entries: list[_Entry | str] = []  # a string is the target of a link
        if listing:
            self.names, self.entries, self.problem, self.is_cut = listing
            return
        try:
            self._list()
        except _DAMAGE as error:
            self.is_cut = True
            self.problem = (
                f"{path}: not a complete tar ({cause_of(error)}), so it was read only in part. "
                "Download it again."
            )
        self._follow_links()

    def size(self, member: int) -> int:
        entry = self.entries[member]
        return 0 if isinstance(entry, str) else entry.size

    def order(self, member: int) -> int:
        entry = self.entries[member]
        return entry.offset if self._spool and not isinstance(entry, str) else member

    def content(self, member: int, most: int) -> bytes | Span:
        entry, place = self.entries[member], f"{self.path}/{self.names[member]}"
        if isinstance(entry, str):
            raise VqtokError(
                f"{place}: is a device, or a link to a file outside the archive. "
                "Rebuild the tar with --dereference."
            )
        if entry.is_spooled and self._spool:
            self._spool.seek(entry.offset)
            return self._spool.read(min(entry.size, most))
        if not self._spool and not entry.sparse:
            return Span(self.path, entry.offset, entry.size)
        if entry != self._last[0]:  # links to one file are neighbours, and going back is slow
            try:
                self._last = entry, self._extract(entry, most)
            except _DAMAGE as error:
                raise VqtokError(
                    f"{place}: cannot be unpacked ({cause_of(error)}). Download the tar again."
                ) from error
        return self._last[1]

    def _list(self) -> None:
        resumed = None
        while True:
            while member := self._tar.next():
                self._tar.members.clear()  # type: ignore[attr-defined]
                if not member.isdir():
                    self._add(member)
            # tarfile stops in silence at a cut or damaged header, and at the first end marker.
            end = self._tar.offset
            zeros, is_last = self._zeros_from(end)
            if zeros < tarfile.BLOCKSIZE:
                if end == resumed:
                    self.problem = (
                        f"{self.path}: has data after its end marker that is not a tar, which "
                        "was not read. Download it again."
                    )
                    return
                raise tarfile.ReadError("a header is damaged" if not is_last else "no end marker")
            if is_last:
                return
            resumed = self._tar.offset = end + zeros - zeros % tarfile.BLOCKSIZE
            self._tar.fileobj.seek(resumed)

    def _zeros_from(self, start: int) -> tuple[int, bool]:
        """How many zero bytes follow, and whether the file ends with them."""
        self._tar.fileobj.seek(start)
        count = 0
        while chunk := self._tar.fileobj.read(_ZERO_CHUNK):
            rest = chunk.lstrip(b"\0")
            count += len(chunk) - len(rest)
            if rest:
                return count, False
        return count, True

    def _add(self, member: tarfile.TarInfo) -> None:
        name = archive.member_name(member.name)
        self.names.append(name)
        if member.issym() or member.islnk() or member.isdev():
            folder = posixpath.dirname(name) if member.issym() else ""
            target = posixpath.normpath(posixpath.join(folder, member.linkname))
            self.entries.append("" if member.isdev() else archive.member_name(target))
            return
        entry = _Entry(member.offset_data, member.size, member if member.issparse() else None)
        self.entries.append(entry)
        is_table = archive.is_table(name)
        if self._spool and (is_table or suffix_of(name) in self._texts):
            data = self._extract(entry, MAX_MEMBER_BYTES if is_table else MAX_TEXT_BYTES + 1)
            self.entries[-1] = _Entry(self._spool.tell(), entry.size, is_spooled=True)
            self._spool.write(data)

    def _follow_links(self) -> None:
        links = [member for member, entry in enumerate(self.entries) if isinstance(entry, str)]
        if not links:
            return
        by_name = dict(zip(reversed(self.names), reversed(self.entries), strict=True))
        for member in links:
            entry = self.entries[member]
            for _ in range(_MOST_LINKS):
                entry = by_name.get(entry, "") if isinstance(entry, str) else entry
            self.entries[member] = entry

    def _extract(self, entry: _Entry, most: int) -> bytes:
        member = entry.sparse or tarfile.TarInfo()
        member.offset_data, member.size = entry.offset, entry.size
        file = self._tar.extractfile(member)
        return file.read(min(entry.size, most)) if file else b""
