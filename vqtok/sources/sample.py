"""Images wherever they are stored: in files, in WebDataset tars, or as rows of a .npy array."""

import hashlib
import io
import os
import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

import numpy as np

from vqtok.errors import VqtokError, cause_of, reading
from vqtok.files.npy import check_image_array, open_array
from vqtok.images.read import IMAGE_SUFFIXES, Picture, ReadOptions, read_picture, read_stream
from vqtok.limits import MAX_TEXT_BYTES

TEXT_SUFFIXES = (".txt", ".cls", ".json")


@dataclass(frozen=True, slots=True)
class ImageSource:
    """One image, not yet read. `name` is its relative path within the job, with / separators."""

    name: str
    path: str
    shares_stem: bool = False

    @property
    def label(self) -> str:
        """Where a user would look for it."""
        return self.path

    def picture(self, options: ReadOptions) -> Picture:
        raise NotImplementedError

    def digest(self) -> str:
        """SHA-256 of the stored bytes."""
        raise NotImplementedError

    def texts(self) -> dict[str, str]:
        """Captions and labels, by extension without the dot."""
        return {}


@dataclass(frozen=True, slots=True)
class BrokenSource(ImageSource):
    """Stands for a folder or container that cannot be read, so that a job can name it and go on."""

    problem: str = ""

    def picture(self, options: ReadOptions) -> Picture:
        raise VqtokError(self.problem)

    def digest(self) -> str:
        raise VqtokError(self.problem)


@dataclass(frozen=True, slots=True)
class FileSource(ImageSource):
    text_paths: tuple[str, ...] = ()

    def picture(self, options: ReadOptions) -> Picture:
        return read_picture(self.path, options)

    def digest(self) -> str:
        with reading(self.path), open(self.path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def texts(self) -> dict[str, str]:
        texts = {}
        for path in self.text_paths:
            with reading(path), open(path, "rb") as file:
                texts[suffix_of(path)[1:]] = _read_text(file, path)
        return texts


@dataclass(frozen=True, slots=True)
class TarSource(ImageSource):
    members: tuple[tuple[str, int, int], ...] = ()  # name, offset, size: the image, then its texts

    @property
    def label(self) -> str:
        return f"{self.path}/{self.members[0][0]}"

    def picture(self, options: ReadOptions) -> Picture:
        return read_stream(self._open(*self.members[0][1:]), options, self.label)

    def digest(self) -> str:
        return hashlib.file_digest(self._open(*self.members[0][1:]), "sha256").hexdigest()

    def texts(self) -> dict[str, str]:
        return {
            suffix_of(name)[1:]: _read_text(self._open(offset, size), f"{self.path}/{name}")
            for name, offset, size in self.members[1:]
        }

    def _open(self, offset: int, size: int) -> io.BytesIO:
        with reading(self.path), open(self.path, "rb") as file:
            file.seek(offset)
            return io.BytesIO(file.read(size))


@dataclass(frozen=True, slots=True)
class ArraySource(ImageSource):
    row: int | None = None

    @property
    def label(self) -> str:
        return self.path if self.row is None else f"{self.path}[{self.row}]"

    def picture(self, options: ReadOptions) -> Picture:
        return read_picture(self._pixels(), options, self.label)

    def digest(self) -> str:
        pixels = np.ascontiguousarray(self._pixels())
        digest = hashlib.sha256(str(pixels.shape).encode())
        digest.update(pixels.data)
        return digest.hexdigest()

    def _pixels(self) -> np.ndarray:
        with reading(self.path):
            status = os.stat(self.path)
        array = _mapped_array(self.path, (status.st_ino, status.st_mtime_ns, status.st_size))
        return array if self.row is None else array[self.row]


@lru_cache(maxsize=4)
def _mapped_array(path: str, _version: tuple[int, ...]) -> np.ndarray:
    return np.asarray(open_array(Path(path)))


def array_sources(path: str, name: str, prefix: str, shares_stem: bool) -> Iterator[ImageSource]:
    """The array as one image called `name`, or its rows as numbered images under `prefix`."""
    array = open_array(Path(path))
    if array.ndim != 4:
        check_image_array(path, array.shape, array.dtype)
        yield ArraySource(name, path, shares_stem)
        return
    check_image_array(path, array.shape[1:], array.dtype)
    for row in range(len(array)):
        yield ArraySource(f"{prefix}{row:06}", path, row=row)


def tar_sources(path: str, prefix: str) -> Iterator[ImageSource]:
    members: dict[str, tuple[str, int, int]] = {}
    texts_by_stem: dict[str, list[tuple[str, int, int]]] = {}
    for member in _tar_members(path):
        parts = PurePosixPath(member.name.lstrip("/")).parts
        name = "/".join(parts)
        suffix = suffix_of(name)
        if member.isdir() or any(part != ".." and is_hidden(part) for part in parts):
            continue
        entry = (name, member.offset_data, member.size)
        if suffix in TEXT_SUFFIXES and member.isreg():
            texts_by_stem.setdefault(stem_of(name), []).append(entry)
        elif suffix in IMAGE_SUFFIXES:
            if name in members or not is_safe_name(name) or not member.isreg():
                problem = (
                    f"{path}/{member.name}: is a link, a repeated name or a path that leaves the "
                    "archive. Rebuild the tar from plain, distinct files."
                )
                yield BrokenSource(prefix + name, path, problem=problem)
                continue
            members[name] = entry
    clashes = shared_stems(members)
    for name, entry in members.items():
        # WebDataset's key ends at the first dot, so 01.left.jpg belongs with 01.txt.
        folder, slash, base = name.rpartition("/")
        key = folder + slash + base.partition(".")[0]
        texts = texts_by_stem.get(stem_of(name)) or texts_by_stem.get(key, [])
        shares_stem = stem_of(name).casefold() in clashes
        yield TarSource(prefix + name, path, shares_stem, (entry, *texts))


def _tar_members(path: str) -> list[tarfile.TarInfo]:
    with reading(path), open(path, "rb") as file:
        try:
            with tarfile.open(fileobj=file, mode="r:") as tar:
                members = tar.getmembers()
                # tarfile stops in silence at a cut or damaged header.
                file.seek(tar.offset)
                if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise tarfile.ReadError("no end marker")
        except (tarfile.TarError, ValueError) as error:
            raise VqtokError(
                f"{path}: not a complete, uncompressed tar ({cause_of(error)}). "
                "Download it again, or decompress it."
            ) from error
    return members


def _read_text(file: IO[bytes], name: str) -> str:
    data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise VqtokError(f"{name}: is over the 1 MiB limit for a caption. Shorten or rename it.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").strip()
    except UnicodeDecodeError:
        raise VqtokError(f"{name}: the caption is not UTF-8 text. Save it as UTF-8.") from None


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def stem_of(name: str) -> str:
    return os.path.splitext(name)[0]


def shared_stems(names: Iterable[str]) -> set[str]:
    """Stems whose outputs could clash: those of a.png and a.jpg, and that of a.png.jpg."""
    counts = Counter(stem_of(name).casefold() for name in names)
    suffixes = IMAGE_SUFFIXES | {".npy"}
    return {stem for stem, count in counts.items() if count > 1 or suffix_of(stem) in suffixes}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_safe_name(name: str) -> bool:
    """Whether joining `name` to a folder stays inside it, on any system."""
    path = PureWindowsPath(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name
