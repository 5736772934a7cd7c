"""Zip files, read as the folders that they were made from."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress

from vqtok.errors import VqtokError, cause_of, reading
from vqtok.sources import archive
from vqtok.sources.sample import Context, Sample

_DAMAGE = (zipfile.BadZipFile, EOFError, OSError, ValueError, zlib.error, lzma.LZMAError)
_UTF8_FLAG = 0x800


def samples(path: str, context: Context) -> Iterator[Sample]:
    with reading(path), open(path, "rb") as file:
        try:
            opened = zipfile.ZipFile(file)
        except (*_DAMAGE, NotImplementedError) as error:
            raise VqtokError(
                f"{path}: not a complete zip ({cause_of(error)}). Download it again."
            ) from error
        yield from archive.samples(_Zip(path, opened), context)


class _Zip:
    is_shard = False

    def __init__(self, path: str, opened: zipfile.ZipFile) -> None:
        self.path, self._zip = path, opened
        self._members = [member for member in opened.infolist() if not member.is_dir()]
        if any(member.flag_bits & 1 for member in self._members):
            raise VqtokError(f"{path}: is protected by a password. Unpack it first.")
        self.names = [archive.member_name(_name_of(member)) for member in self._members]

    def size(self, member: int) -> int:
        return self._members[member].file_size

    def order(self, member: int) -> int:
        return member

    def content(self, member: int, most: int) -> bytes:
        try:
            with self._zip.open(self._members[member]) as file:
                return file.read(most)
        except (*_DAMAGE, NotImplementedError) as error:
            raise VqtokError(
                f"{self.path}/{self.names[member]}: cannot be unpacked ({cause_of(error)}). "
                "Download the zip again, or unpack it first."
            ) from error


def _name_of(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without the flag for them, and PowerShell writes backslashes."""
    name = member.filename
    if not member.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")
