"""The same few operations on a path and on a URL."""

import atexit
import glob
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

from vqtok.errors import UsageError, VqtokError, reading
from vqtok.storage import atomic
from vqtok.storage.remote import RemoteFile, Stat, Url, stat_of

Location = Path | Url
PathLike = str | os.PathLike[str] | Url

_COARSE_CLOCK_NS = 2_000_000_000
_MOST_TRUSTED_BYTES = 1 << 28


def located(spec: PathLike) -> Location:
    """What a user has typed."""
    if isinstance(spec, Url):
        return spec
    text = os.fspath(spec)
    if not (found := atomic.URL_START.match(text)):
        return Path(text)
    rest = text[found.end() :]
    return Path("/", rest) if found[1].lower() == "file" else Url.typed(f"{found[1]}://{rest}")


def at(place: str) -> Location:
    """What a listing has found."""
    return Url(place) if is_url(place) else Path(place)


def is_url(place: str) -> bool:
    return "://" in place and re.match(r"\w[\w+]+://", place) is not None


def settled(spec: PathLike) -> Location:
    """An output. `new/../old` is `old`, whether or not `new` exists."""
    path = located(spec)
    if isinstance(path, Path) and ".." in path.parts and not path.exists():
        return Path(os.path.realpath(path))
    return path


def on_disk(spec: PathLike) -> Path:
    """An output that cannot be at a URL."""
    if isinstance(path := settled(spec), Url):
        raise atomic.not_local(path)
    return path


def identity(path: Location) -> str:
    """The same for every way to name it."""
    return str(path) if isinstance(path, Url) else os.path.realpath(path)


def stat(path: Location) -> Stat:
    if isinstance(path, Url):
        if path.info is None:
            raise VqtokError(f"{path}: no such file. Check the URL.")
        return stat_of(path.info)
    with reading(path):
        return local_stat(os.stat(path))


def local_stat(found: os.stat_result) -> Stat:
    """A program can set the time of modification, but not that of the last change."""
    changed = found.st_ctime_ns
    # On a clock of whole seconds, a file that has just been written can change again unseen.
    is_unsure = not changed % 1_000_000_000 and time.time_ns() - changed < _COARSE_CLOCK_NS
    version = "" if is_unsure else f"{found.st_mtime_ns} {changed}"
    return Stat(found.st_size, version, found.st_mtime)


def files_in(folder: Location) -> dict[str, Stat]:
    """Empty if there is no such folder."""
    if isinstance(folder, Url):
        return {name.partition("/")[0]: found for name, found in folder.files(deep=True).items()}
    files = {}
    with reading(folder), suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):  # another job has just renamed it
                files[entry.name] = local_stat(entry.stat())
    return files


def open_file(place: str) -> IO[bytes]:
    """To read from start to end."""
    if isinstance(path := at(place), Url):
        return RemoteFile(path, stat(path).size, whole=True)  # type: ignore[return-value]
    with reading(place):
        return open(place, "rb")


def read(path: Location, start: int = 0, size: int = -1) -> bytes:
    return read_ranges(path, [(start, size)])[0]


def read_ranges(path: Location, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """Each is a start and a size, or −1 for all the rest."""
    if isinstance(path, Url):
        return [
            path.read_bytes(a or None, None if n < 0 else a + n) if n else b"" for a, n in ranges
        ]
    parts = []
    with reading(path), open(path, "rb", buffering=0) as file:
        for start, size in ranges:
            file.seek(start)
            # A damaged header may ask for more than there is memory.
            parts.append(
                file.read(size if size < _MOST_TRUSTED_BYTES else -1)[: size if size >= 0 else None]
            )
    return parts


def write(path: Location, data: bytes) -> None:
    """All of it or none, and for good."""
    if isinstance(path, Path):
        atomic.write_bytes(path, data, durable=True)
        return
    with path.system("written") as (system, key):
        system.pipe_file(key, data)


def write_if(path: Location, data: bytes, before: Stat | None) -> bool:
    """Only if the file is still as it was `before`, or still missing. Says whether it was."""
    now = path.parent / path.name  # which has not been looked up yet
    if (stat(now)[:2] if now.exists() else None) != (before and before[:2]):
        return False
    if isinstance(path, Path):
        with suppress(atomic.AlreadyExists):
            atomic.write_bytes(path, data, replace=before is not None, durable=True)
            return True
        return False
    # Where the store can check the condition itself, no other writer can slip in between.
    condition: dict[str, object] = {"mode": "create"} if before is None else {}
    if before and path.parts[0] == "s3:":
        condition = {"IfMatch": before.version, "chunksize": len(data) + 1}
    with path.system("written") as (system, key):
        try:
            system.pipe_file(key, data, **condition)
        except OSError as error:
            if isinstance(error, FileExistsError) or re.search("(?i)pre-?condition", str(error)):
                return False
            raise
    return True


def remove(paths: list[Location]) -> None:
    if paths and isinstance(paths[0], Url):
        with paths[0].system("removed") as (system, _), suppress(FileNotFoundError):
            system.rm(list(map(str, paths)))
    for path in paths:
        if isinstance(path, Path):
            atomic.remove(path)


def check_new(path: Location, *, force: bool) -> bool:
    """Whether `path` exists. Replacing it needs `force`."""
    if isinstance(path, Path):
        return atomic.check_output(path, force=force)
    if path.exists() and not force:
        raise atomic.already_exists(path)
    return path.exists()


@contextmanager
def staged(path: Location, *, replace: bool) -> Iterator[Path]:
    """A file to write on a disk, which then becomes `path`."""
    if isinstance(path, Path):
        with atomic.atomic_path(path, replace=replace, durable=True) as partial:
            yield partial
        return
    with tempfile.TemporaryDirectory() as folder, atomic.writing(copy := Path(folder, "copy")):
        yield copy
        with path.system("written") as (system, key):
            system.put_file(str(copy), key)


def local_copy(path: Location) -> Path:
    """For libraries that read only from a disk. A copy lasts as long as the process."""
    return path if isinstance(path, Path) else _copy(path, stat(path))


@cache
def _copy(url: Url, version: Stat) -> Path:
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    atomic.write_bytes(copy := Path(folder, url.name), url.read_bytes())
    return copy


def expanded(spec: PathLike) -> list[Location]:
    """Each number of a range such as {00..99}, and then each match of a pattern with *."""
    if isinstance(spec, Url) or os.path.lexists(spec):
        return [located(spec)]
    text = os.fspath(spec)
    if found := re.search(r"\{(\d{1,9})\.\.(\d{1,9})\}", text):
        first, last = sorted(map(int, found.groups()))
        if last - first >= 1_000_000:
            raise UsageError(f"{located(spec)}: a range may have a million numbers. Correct it.")
        width = min(map(len, found.groups()))
        names = (
            f"{text[: found.start()]}{n:0{width}}{text[found.end() :]}"
            for n in range(first, last + 1)
        )
        return [path for name in names for path in expanded(name)]
    if "*" not in str(path := located(text)):
        return [path]
    if isinstance(path, Url):
        return [*(path.glob() or [path])]
    return [*(sorted(map(Path, glob.glob(text, recursive=True))) or [path])]
