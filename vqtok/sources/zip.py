"""Zip files, read as the folders that they were made from. An .npz is a zip of arrays."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from vqtok.errors import VqtokError, cause_of
from vqtok.sources.listing import Listing, member_name, unpacking

_UTF8_FLAG = 0x800
_UNICODE_PATH = 0x7075
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


class Zip(Listing):
    is_archive = True

    def __init__(self, path: str, file: IO[bytes]) -> None:
        with ExitStack() as stack:
            stack.enter_context(file)
            with unpacking(lambda error: f"{path}: not a complete zip ({cause_of(error)})."):
                self._zip = zipfile.ZipFile(file)
            self._members = [member for member in self._zip.infolist() if not member.is_dir()]
            _check_readable(path, self._members)
            self._files = stack.pop_all()
        known = list(map(_name_of, self._members))
        names = [name or m.filename for name, m in zip(known, self._members, strict=True)]
        super().__init__(path, list(map(member_name, names)))
        if None in known:
            self.note = (
                f"{path}: its names are not UTF-8, so they were read in code page 437. "
                "If they look wrong, unpack it first."
            )

    def size(self, member: int) -> int:
        return self._members[member].file_size

    def byte_range(self, member: int) -> None:
        return None

    @contextmanager
    def open(self, member: int) -> Iterator[IO[bytes]]:
        with (
            unpacking(
                lambda error: f"{self.place(member)}: cannot be unpacked ({cause_of(error)})."
            ),
            self._zip.open(self._members[member]) as file,
        ):
            yield file

    def close(self) -> None:
        self._files.close()


def _check_readable(path: str, members: list[zipfile.ZipInfo]) -> None:
    if any(member.flag_bits & 1 for member in members):
        raise VqtokError(f"{path}: is protected by a password. Unpack it first.")
    for method in {member.compress_type for member in members}.difference(_METHODS):
        name = zipfile.compressor_names.get(method, method)  # type: ignore[attr-defined]
        raise VqtokError(f"{path}: its compression, {name}, is not read. Unpack it first.")


def _name_of(member: zipfile.ZipInfo) -> str | None:
    """None if it is in some code page, where even a backslash may be half of a letter.

    macOS writes UTF-8 without the flag for it, and PowerShell writes backslashes.
    """
    if member.flag_bits & _UTF8_FLAG or member.orig_filename.isascii():
        return member.filename.replace("\\", "/")
    name, extra = member.orig_filename.encode("cp437"), member.extra
    while len(extra) >= 4:
        kind, size = struct.unpack_from("<HH", extra)
        body, extra = extra[4 : 4 + size], extra[4 + size :]
        if kind == _UNICODE_PATH and body[1:5] == struct.pack("<I", zlib.crc32(name)):
            name = body[5:]
    with suppress(UnicodeError):
        return name.decode().replace("\\", "/")
    return None
