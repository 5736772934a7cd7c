"""Files at URLs, through fsspec. Retries are its back ends' business."""

import io
import posixpath
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import IO, Any, NamedTuple, TypeVar

from vqtok.errors import (
    TryAgain,
    UsageError,
    VqtokError,
    cause_of,
    require_extra,
    temporary_space,
    without_secrets,
)

T = TypeVar("T")
U = TypeVar("U")

REQUESTS_AT_ONCE = 32
_EXTRAS = {
    "s3": ("s3", "s3fs"),
    "gs": ("gcs", "gcsfs"),
    "gcs": ("gcs", "gcsfs"),
    "hf": ("hf", "huggingface_hub"),
    "http": ("http", "aiohttp", "requests"),
    "https": ("http", "aiohttp", "requests"),
}
# What a store changes whenever a file's bytes change.
_VERSION_KEYS = ("ETag", "etag", "blob_id", "Content-MD5", "Digest")
_BLOCK_BYTES, _GLANCE_BYTES = 16 << 20, 256 << 10
_MOST_COPIED_BYTES = 2 << 30
# Everywhere else a URL goes without its password or signed query, so that none can leak.
_secrets: dict[str, str] = {}


class Stat(NamedTuple):
    size: int
    version: str  # it changes with the file's bytes. Empty if there is no telling
    modified: float = 0.0  # known on a disk only


class Url:
    """The little of pathlib's interface that inputs and packs need."""

    def __init__(self, text: str) -> None:
        """`text` has no secrets. What a user has typed goes through `Url.typed`."""
        self._text = text.rstrip("/")
        self.parts = tuple(filter(None, self._text.split("/")))
        self.name = self.parts[-1]
        self.suffix = posixpath.splitext(self.name)[1]

    @classmethod
    def typed(cls, text: str) -> "Url":
        url = cls(without_secrets(text.replace(" ", "\0")).replace("\0", " "))
        if text.rstrip("/") != url._text:
            _secrets[url._text] = text
        return url

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Url({self._text!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self._text}/{name}")

    @property
    def parent(self) -> "Url":
        return Url(self._text.rpartition("/")[0])

    @cached_property
    def info(self) -> dict[str, Any] | None:
        with self.system() as (system, path):
            try:
                return system.info(path)
            except FileNotFoundError as error:
                if getattr(error.__cause__, "status", 404) == 404 and not isinstance(
                    error.__cause__, OSError
                ):
                    return None
                raise error.__cause__ or error from None  # fsspec calls any HTTP failure this

    def exists(self) -> bool:
        return self.info is not None

    def is_dir(self) -> bool:
        return self.info is not None and self.info["type"] == "directory"

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir()

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        with self.system() as (system, path):
            data = system.cat_file(path, start=start, end=end)
        # A plain web server may ignore a range.
        return data[start:end] if end is not None and len(data) > end - (start or 0) else data

    def files(self, *, deep: bool = False) -> dict[str, Stat]:
        """By their paths from here."""
        with self.system() as (system, path):
            try:
                found = system.find(path, maxdepth=None if deep else 1, detail=True)
            except FileNotFoundError:
                return {}
        start = path.rstrip("/") + "/"
        return {
            name.removeprefix(start): stat_of(info)
            for name, info in found.items()
            if name.startswith(start) and not name.endswith("/") and info["type"] != "directory"
        }

    def glob(self) -> list["Url"]:
        with self.system() as (system, path):
            found = system.glob(path, detail=True)
        scheme = self._text.partition("://")[0]
        urls = [Url(name if "://" in name else f"{scheme}://{name}") for name in sorted(found)]
        for url, name in zip(urls, sorted(found), strict=True):
            url.info = found[name]
        return urls

    @contextmanager
    def system(self, verb: str = "read") -> Iterator[tuple[Any, str]]:
        """Its file system and its path there. Any failure names the URL, and nothing secret."""
        scheme = self._text.partition("://")[0].lower()
        if scheme in _EXTRAS:
            require_extra(_EXTRAS[scheme][0], f"{self}: a URL of this kind", *_EXTRAS[scheme][1:])
        import fsspec

        try:
            fsspec.get_filesystem_class(scheme)
        except (ValueError, ImportError) as error:
            raise UsageError(
                f"{self}: cannot be opened ({cause_of(error)}). Check the URL."
            ) from None
        with self.failing(verb):
            # Another job may write at any time, so no listing is remembered.
            yield fsspec.url_to_fs(self._with_secrets(), use_listings_cache=False)

    @contextmanager
    def failing(self, verb: str = "read") -> Iterator[None]:
        try:
            yield
        except (VqtokError, MemoryError):
            raise
        except Exception as error:  # each back end has errors of its own
            cause = "no such file" if isinstance(error, FileNotFoundError) else cause_of(error)
            raise TryAgain(
                f"{self}: cannot be {verb} ({cause}). Check the URL, your credentials and the "
                "network, and run the command again."
            ) from None

    def _with_secrets(self) -> str:
        for known, text in () if self._text in _secrets else list(_secrets.items()):
            if self._text.startswith(f"{known}/") and "?" not in text:
                return text.rstrip("/") + self._text.removeprefix(known)
        return _secrets.get(self._text, self._text)


def stat_of(info: dict[str, Any]) -> Stat:
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return Stat(-1 if info.get("size") is None else info["size"], version)


def at_once(function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """Requests take their time, but hardly any work."""
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        return list(pool.map(function, items))


class RemoteFile(io.RawIOBase):
    """One that is `whole` starts at once to stream into the temp folder, where it can be read in
    any order at no further cost. One that is larger, or wanted only in part, is read by blocks.
    """

    def __init__(self, url: Url, size: int, *, whole: bool = False, glance: bool = False) -> None:
        self._url, self._size, self._glance = url, size, glance
        self._file: IO[bytes] | None = None
        self._error: VqtokError | None = None
        self._copying: threading.Thread | None = None
        if size < 0 or (whole and size <= _MOST_COPIED_BYTES):
            self._start_copy()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        file = self._opened()
        start = file.tell()
        with self._url.failing():
            try:
                return file.read(size)
            except ValueError:  # a plain web server gives no ranges
                if self._copying:
                    raise
        self._start_copy()
        self.seek(start)
        return self.read(size)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return self._opened().seek(offset, whence)
        except ValueError as error:  # as a disk would, which zipfile relies on
            raise OSError(str(error)) from None

    def tell(self) -> int:
        return self._opened().tell()

    def close(self) -> None:
        if self._file:
            self._file.close()  # which ends a copy that is under way
        super().close()

    def _opened(self) -> IO[bytes]:
        if self._copying:
            self._copying.join()
        if self._error:
            raise self._error
        if self._file is None:
            block, cache = (
                (_GLANCE_BYTES, "readahead") if self._glance else (_BLOCK_BYTES, "background")
            )
            with self._url.system() as (system, path):
                self._file = system.open(path, block_size=block, cache_type=cache)
        return self._file

    def _start_copy(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with this file)
        self._copying = threading.Thread(target=self._copy, args=(self._file,), daemon=True)
        self._copying.start()

    def _copy(self, copy: IO[bytes]) -> None:
        try:
            with self._url.system() as (system, path):
                is_web = str(self._url).startswith("http")  # a block size of 0 is one request
                with system.open(path, block_size=0 if is_web else None, cache_type="none") as file:
                    while block := file.read(_BLOCK_BYTES):
                        with temporary_space(self._url):
                            copy.write(block)
                            copy.flush()
                if copy.tell() < self._size:
                    raise OSError(f"it ended after {copy.tell():,} of {self._size:,} bytes")
                copy.seek(0)
        except VqtokError as error:
            self._error = error
