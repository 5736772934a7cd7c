"""Writing files so that a reader sees all of one or none of it."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from vqtok.errors import VqtokError, cause_of


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the operating system's refusal to write into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise VqtokError(
            f"{path}: cannot be written ({cause_of(error)}). "
            "Choose a writable place with enough free space."
        ) from error


@contextmanager
def atomic_write(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Write beside `path`, then rename. `durable` also survives a power cut, at a cost."""
    # Hidden, so that what a killed job leaves behind is never taken for an input.
    partial = path.parent / f".{uuid.uuid4().hex[:12]}.partial"
    try:
        with writing(path):
            if path.exists() and not path.is_file():
                raise OSError("it is not a regular file")
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("xb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise


def write_bytes(path: Path, data: bytes, *, durable: bool = False) -> None:
    with atomic_write(path, durable=durable) as file:
        file.write(data)


def check_output(path: Path, *, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse to replace a file without `force`, and to replace an input at all."""
    with writing(path):
        if not path.exists():
            return
    if any(source.exists() and path.samefile(source) for source in inputs):
        raise VqtokError(f"{path}: is also an input, which is never overwritten. Change -o.")
    if not force:
        raise VqtokError(f"{path}: already exists. Pass --force to replace it, or change the name.")
