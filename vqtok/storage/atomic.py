"""Writing files so that a reader sees all of one or none of it."""

import errno
import hashlib
import os
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from vqtok.errors import UsageError, VqtokError, cause_of, without_secrets

PARTIAL_FILES = "." + "[0-9a-f]" * 12 + ".partial"
# With one slash too, since pathlib drops the second. One letter is a drive.
URL_START = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://?")
_LONGEST_NAME = 255
_NAME_ERRORS = {errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.EINVAL}
_NAME_ERRORS |= {errno.ENOENT, errno.EILSEQ}  # how some disks refuse a name's letters


class UnusableName(VqtokError):
    """This one path cannot be written, though others beside it can."""


class AlreadyExists(UnusableName):
    pass


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the operating system's refusal to write into an error that names the file."""
    try:
        yield
    except OSError as error:
        problem = f"{path}: cannot be written ({cause_of(error)})."
        if error.errno in _NAME_ERRORS:
            raise UnusableName(f"{problem} Choose another name or place.") from error
        raise VqtokError(f"{problem} Choose a writable place with enough free space.") from error


@contextmanager
def atomic_path(path: Path, *, replace: bool = True, durable: bool = False) -> Iterator[Path]:
    """A name beside `path`, renamed to it once written. `durable` also survives a power cut."""
    # Hidden, so that what a killed job leaves behind is never taken for an input.
    partial = path.parent / f".{uuid.uuid4().hex[:12]}.partial"
    try:
        with writing(path):
            if path.exists() and not path.is_file():
                raise OSError(errno.EISDIR, "it is not a regular file")
            if not path.parent.is_dir():
                path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            if durable:
                _sync(partial, os.O_RDWR)
            if not replace:
                _claim(partial, path)
            _rename(partial, path)
            if durable and os.name == "posix":  # the new name is in the folder's own data
                _sync(path.parent, os.O_RDONLY)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def atomic_write(path: Path, *, replace: bool = True, durable: bool = False) -> Iterator[BinaryIO]:
    with atomic_path(path, replace=replace, durable=durable) as partial, partial.open("xb") as file:
        yield file


def write_bytes(path: Path, data: bytes, *, replace: bool = True, durable: bool = False) -> None:
    with atomic_write(path, replace=replace, durable=durable) as file:
        file.write(data)


def _rename(source: Path, target: Path) -> None:
    """Windows refuses while another program, such as a virus scanner, has the target open."""
    for seconds in (0.05, 0.2, 0.75, 2):
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(seconds)
    source.replace(target)


def remove_partial_files(folder: Path) -> None:
    """What a killed job was in the middle of writing. Only the folder's owner may call this."""
    for path in folder.glob(PARTIAL_FILES):
        remove(path)


def remove(path: Path) -> None:
    with writing(path):
        path.unlink(missing_ok=True)


def check_output(path: Path, *, force: bool, inputs: Iterable[Path] = ()) -> bool:
    """Whether `path` exists. Replacing it needs `force`, and an input is never replaced."""
    if found := URL_START.match(text := path.as_posix()):
        raise not_local(f"{found[1]}://{text[found.end() :]}")
    with writing(path):
        if not path.exists():
            return False
    if any(source.exists() and path.samefile(source) for source in inputs):
        raise VqtokError(f"{path}: is also an input, which is never overwritten. Change `output`.")
    if not force:
        raise already_exists(path)
    return True


def fitted(path: str, suffix: str) -> str:
    """`path + suffix`. A name too long for a file system is cut, and a hash keeps it distinct."""
    folder, name = os.path.split(path)
    stem, room = os.fsencode(name), _LONGEST_NAME - len(os.fsencode(suffix))
    if len(stem) <= room:
        return path + suffix
    kept = stem[: room - 17].decode(errors="ignore")
    return os.path.join(folder, f"{kept}-{hashlib.sha256(stem).hexdigest()[:16]}{suffix}")


def _claim(partial: Path, path: Path) -> None:
    """Of two jobs that write one new file, only one can link its name."""
    try:
        os.link(partial, path)
    except OSError:  # or the file system has no links
        if os.path.lexists(path):
            raise already_exists(path) from None


def not_local(url: object) -> VqtokError:
    return UsageError(
        f"{without_secrets(str(url))}: only a pack or an export can be written to a URL. Name a "
        "place on a disk, or make a pack with `pack=True`."
    )


def already_exists(path: object) -> VqtokError:
    return AlreadyExists(
        f"{path}: already exists. Pass `force=True` to replace it, or change the name."
    )


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
