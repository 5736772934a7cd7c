"""From the paths that a user gives to an ordered stream of named files and images."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vqtok.errors import UsageError, VqtokError, reading
from vqtok.files.npy import open_array
from vqtok.images.read import IMAGE_SUFFIXES
from vqtok.sources.sample import (
    TEXT_SUFFIXES,
    BrokenSource,
    FileSource,
    ImageSource,
    array_sources,
    is_hidden,
    shared_stems,
    stem_of,
    suffix_of,
    tar_sources,
)

PathLike = str | os.PathLike[str]
Inputs = PathLike | Sequence[PathLike]

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
# Pictures that a user would expect to be read, so they fail by name instead of being passed over.
_UNSUPPORTED_IMAGES = frozenset({".jxl", ".exr", ".hdr", ".tga"})


class Folder(NamedTuple):
    path: str
    prefix: str  # of the names under it: "" or ending in /
    files: list[str]
    problem: str = ""


def input_paths(inputs: Inputs) -> list[Path]:
    """The inputs in order, each existing, and none repeated or inside another."""
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    paths: dict[Path, Path] = {}
    for path in map(Path, given):
        with reading(path):
            if not path.exists():
                raise VqtokError(f"{path}: no such file or folder. Check the path.")
            if not path.is_dir() and not path.is_file():
                raise VqtokError(f"{path}: is a pipe or device. Save it to a file first.")
        paths.setdefault(Path(os.path.abspath(path)), path)
    for absolute, path in paths.items():
        if outer := next((paths[p] for p in absolute.parents if p in paths), None):
            raise UsageError(f"{path}: is inside the input {outer}. Give only one of the two.")
    return list(paths.values())


def input_names(paths: Sequence[Path]) -> list[str]:
    """Each input's name below the folder that they all share, so no two are alike."""
    absolute = [Path(os.path.abspath(path)) for path in paths]
    shared = os.path.commonpath([path.parent for path in absolute]) if paths else ""
    return [path.relative_to(shared).as_posix() for path in absolute]


def walk(root: Path, prefix: str = "", skip: Path | None = None) -> Iterator[Folder]:
    """Visible folders, depth first and sorted. Links are followed, unless they loop."""
    skipped = {os.path.realpath(skip)} if skip else set()
    return _walk(str(root), prefix, skipped | {os.path.realpath(root)})


def _walk(path: str, prefix: str, excluded: set[str]) -> Iterator[Folder]:
    files: list[str] = []
    folders: list[str] = []
    try:
        with reading(path), os.scandir(path) as entries:
            for entry in entries:
                if is_hidden(entry.name):
                    continue
                if entry.is_dir():
                    folders.append(entry.name)
                elif entry.is_file() or not os.path.exists(entry.path):  # a dead link is reported
                    files.append(entry.name)
    except VqtokError as error:
        yield Folder(path, prefix, [], str(error))
        return
    files.sort()
    yield Folder(path, prefix, files)
    for name in sorted(folders):
        child = os.path.join(path, name)
        if (real := os.path.realpath(child)) not in excluded:
            yield from _walk(child, f"{prefix}{name}/", excluded | {real})


def find_images(paths: Sequence[Path], skip: Path | None = None) -> Iterator[ImageSource]:
    """Every image in these files and folders, leaving out the folder `skip`."""
    alone = len(paths) == 1
    names = input_names(paths)
    clashes = shared_stems(names)
    for path, name in zip(paths, names, strict=True):
        if path.is_dir():
            for folder in walk(path, "" if alone else f"{name}/", skip):
                yield from _folder_images(folder)
        else:
            stem = stem_of(str(path))
            spellings = [stem + s for suffix in TEXT_SUFFIXES for s in (suffix, suffix.upper())]
            texts = tuple(filter(os.path.isfile, spellings))
            clash = stem_of(name).casefold() in clashes
            yield from _file_images(str(path), name, clash, texts, alone=alone)


def count_images(paths: Sequence[Path], skip: Path | None = None) -> int:
    """How many images `find_images` yields; none at all is an error."""
    count = sum(1 for _ in find_images(paths, skip))
    if not count:
        raise VqtokError(
            f"{', '.join(map(str, paths))}: no images found. "
            "Give image files, uint8 .npy arrays, .tar shards, or folders of them."
        )
    return count


def is_container(path: Path) -> bool:
    """Whether this input stands for any number of images, rather than for one."""
    if path.is_dir() or path.name.lower().endswith(_TAR_SUFFIXES):
        return True
    return path.suffix.lower() == ".npy" and open_array(path).ndim == 4


def _folder_images(folder: Folder) -> Iterator[ImageSource]:
    if folder.problem:
        yield BrokenSource(folder.prefix, folder.path, problem=folder.problem)
    texts: dict[str, tuple[str, ...]] = {}
    images = []
    for file in folder.files:
        if suffix_of(file) in TEXT_SUFFIXES:
            texts[stem_of(file)] = (*texts.get(stem_of(file), ()), file)
        elif _holds_images(folder.path, file):
            images.append(file)
    clashes = shared_stems(images)
    for file in images:
        stem = stem_of(file)
        text_paths = tuple(os.path.join(folder.path, text) for text in texts.get(stem, ()))
        path = os.path.join(folder.path, file)
        yield from _file_images(path, folder.prefix + file, stem.casefold() in clashes, text_paths)


def _holds_images(folder: str, file: str) -> bool:
    suffix = suffix_of(file)
    if suffix != ".npy":
        is_image = suffix in IMAGE_SUFFIXES or suffix in _UNSUPPORTED_IMAGES
        return is_image or file.lower().endswith(_TAR_SUFFIXES)
    try:
        array = open_array(Path(folder, file))
    except VqtokError:
        return True  # so that it is reported
    # Token files and label vectors often lie beside the images.
    is_tokens = array.dtype.kind in "iu" and array.dtype != np.uint8 and array.ndim < 4
    return array.ndim >= 2 and not is_tokens


def _file_images(
    path: str, name: str, shares_stem: bool, texts: tuple[str, ...], *, alone: bool = False
) -> Iterator[ImageSource]:
    # A container keeps its extension as a folder name, so it cannot clash with a real folder.
    prefix = "" if alone else f"{name}/"
    try:
        if name.lower().endswith(_TAR_SUFFIXES):
            yield from tar_sources(path, prefix)
        elif suffix_of(name) == ".npy":
            yield from array_sources(path, name, prefix, shares_stem)
        else:
            yield FileSource(name, path, shares_stem, texts)
    except VqtokError as error:
        yield BrokenSource(name, path, problem=str(error))
