"""Tars, plain or compressed."""

import posixpath
import tarfile
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, NamedTuple

from vqtok.errors import VqtokError, cause_of, temporary_space
from vqtok.limits import MAX_MEMBER_BYTES, MAX_TEXT_BYTES
from vqtok.sources import names
from vqtok.sources.columns import is_text
from vqtok.sources.listing import HEAD_BYTES, Listing, member_name, unpacking
from vqtok.sources.sample import ByteRange
from vqtok.storage.names import suffix_of

_MOST_LINKS = 16
_HEADER_BYTES = 512
_ZERO_CHUNK = 1 << 16
_EXTENDED_HEADERS = b"LKxgX"  # long names and pax records, which tarfile reads whole


class _Entry(NamedTuple):
    offset: int
    size: int
    sparse: tarfile.TarInfo | None = None
    spooled: tuple[int, int] = (0, -1)  # the offset and size of what was set aside


Index = tuple[list[str], list[_Entry | str], str, bool]


class _Header(tarfile.TarInfo):
    def _proc_member(self, tar: tarfile.TarFile) -> Any:
        if self.type in _EXTENDED_HEADERS and self.size > MAX_TEXT_BYTES:
            raise ValueError("a header is over the limit of 1 MiB")
        member = super()._proc_member(tar) if self.size >= 0 else self  # type: ignore[misc]
        if member.size < 0:  # tarfile would step back, and list the same members for ever
            raise ValueError("a member has a negative size")
        return member


def plain_index(path: str) -> Index | None:
    """For a worker to list a tar ahead. None if it is compressed after all, or cannot be read."""
    with suppress(VqtokError, OSError), open(path, "rb", buffering=0) as file:
        tar = Tar(path, file, mode="r:")
        return tar.names, tar.entries, tar.problem, tar.is_cut
    return None


class Tar(Listing):
    """Listed first, since a caption may lie anywhere in it.

    A compressed one is cheap to read only forwards. So its texts, and the first bytes of members
    that might be pictures, are set aside while it is listed, and a second pass takes the pictures.
    """

    is_archive = True

    def __init__(
        self,
        path: str,
        file: IO[bytes],
        fields: Collection[str] = (),
        index: Index | None = None,
        most: int | None = None,
        mode: Any = "r",
    ) -> None:
        """`fields` are those that were asked for. With `most`, only so many members are listed."""
        super().__init__(path, [])
        self.entries: list[_Entry | str] = []  # a string is the target of a link
        self._suffixes = {"." + field.rpartition(".")[2].lower() for field in fields}
        self._last: tuple[_Entry | None, bytes] = (None, b"")
        self._spool: IO[bytes] | None = None
        with ExitStack() as stack:
            stack.enter_context(file)
            with unpacking(lambda error: f"{path}: not a complete tar{_detail(error)}."):
                # Most tars are plain, and trying each compression first reads far more.
                if file.read(_HEADER_BYTES)[257:262] == b"ustar":
                    mode = "r:"
                file.seek(0)
                self._tar = tarfile.open(fileobj=file, mode=mode, tarinfo=_Header)  # noqa: SIM115
            if self._tar.fileobj is not file:
                self._spool = tempfile.SpooledTemporaryFile(1 << 24)  # noqa: SIM115
                stack.enter_context(suppress(OSError))  # a full disk fails its last write again
                stack.enter_context(self._spool)
            if index:
                self.names, self.entries, self.problem, self.is_cut = index
            else:
                self._list(most)
                self._follow_links()
            self._files = stack.pop_all()

    def size(self, member: int) -> int:
        entry = self.entries[member]
        return 0 if isinstance(entry, str) else entry.size

    def order(self, member: int) -> int:
        entry = self.entries[member]
        return entry.offset if self._spool and not isinstance(entry, str) else member

    def byte_range(self, member: int) -> ByteRange | None:
        entry = self._entry(member)
        is_plain = not (self._spool or entry.sparse or self.is_remote)
        return ByteRange(self.path, entry.offset, entry.size) if is_plain else None

    @contextmanager
    def open(self, member: int) -> Iterator[IO[bytes]]:
        with unpacking(lambda e: f"{self.place(member)}: cannot be unpacked ({cause_of(e)})."):
            yield self._extract(self._entry(member))

    def read(self, member: int, most: int) -> bytes:
        entry = self._entry(member)
        most, (start, size) = min(most, entry.size), entry.spooled
        if self._spool and most <= size:
            self._spool.seek(start)
            return self._spool.read(most)
        # Links to one file are neighbours, and going back is slow.
        if (entry, most) != (self._last[0], len(self._last[1])):
            with self.open(member) as file:
                self._last = entry, file.read(most)
        return self._last[1]

    def close(self) -> None:
        self._files.close()

    def _entry(self, member: int) -> _Entry:
        if isinstance(entry := self.entries[member], str):
            raise VqtokError(
                f"{self.place(member)}: is a device, or a link to a file outside the archive. "
                "Rebuild the tar with --dereference."
            )
        return entry

    def _list(self, most: int | None) -> None:
        members = self._members()
        while len(self.names) != most:
            try:
                with unpacking(self._why_cut):
                    if (found := next(members, None)) is None:
                        return
            except VqtokError as error:
                self.problem, self.is_cut = str(error), True
                return
            if self._spool and found and not isinstance(entry := self.entries[-1], str):
                self.entries[-1] = entry._replace(spooled=(self._spool.tell(), len(found)))
                with temporary_space(self.path):
                    self._spool.write(found)
                    self._spool.flush()

    def _why_cut(self, error: Exception) -> str:
        return f"{self.path}: not a complete tar ({cause_of(error)}), so it was read only in part."

    def _members(self) -> Iterator[bytes]:
        """Lists each member in turn, and gives what is to be set aside of it."""
        resumed = None
        while True:
            while member := self._tar.next():
                self._tar.members.clear()  # type: ignore[attr-defined]
                if not member.isdir():
                    yield self._add(member)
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

    def _add(self, member: tarfile.TarInfo) -> bytes:
        self.names.append(name := member_name(member.name))
        if member.issym() or member.islnk() or member.isdev():
            folder = posixpath.dirname(name) if member.issym() else ""
            target = posixpath.normpath(posixpath.join(folder, member.linkname))
            self.entries.append("" if member.isdev() else member_name(target))
            return b""
        entry = _Entry(member.offset_data, member.size, member if member.issparse() else None)
        self.entries.append(entry)
        if not self._spool or suffix_of(name) in names.PICTURE_SUFFIXES:
            return b""
        is_field = is_text(name) or suffix_of(name) in self._suffixes
        most = MAX_TEXT_BYTES + 1 if is_field else HEAD_BYTES
        return self._extract(entry).read(MAX_MEMBER_BYTES if names.is_table(name) else most)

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

    def _extract(self, entry: _Entry) -> IO[bytes]:
        member = entry.sparse or tarfile.TarInfo()
        member.offset_data, member.size = entry.offset, entry.size
        file = self._tar.extractfile(member)
        assert file
        return file


def _detail(error: Exception) -> str:
    """tarfile reports on every compression that it tried."""
    return "" if isinstance(error, tarfile.ReadError) else f" ({cause_of(error)})"
