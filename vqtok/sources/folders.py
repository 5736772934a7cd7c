"""A job's inputs as listings: one for each folder, and one for files named side by side."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby, takewhile
from pathlib import Path

from vqtok.errors import VqtokError
from vqtok.images.arrays import is_meant_as_pictures
from vqtok.images.write import is_named_as_ours, read_stamp
from vqtok.sources import names
from vqtok.sources.inputs import walk
from vqtok.sources.listing import Listing, split_key
from vqtok.sources.sample import suffix_of
from vqtok.storage.npy import locate_array


class NamedFiles(Listing):
    """Their names in the job are given, and the files that could belong to them follow them."""

    def __init__(self, folder: str, files: dict[str, str], beside: list[str]) -> None:
        keys = {split_key(file)[0] for file in files}
        fields = [
            file
            for file in beside
            if file not in files and split_key(file)[0] in keys
            if suffix_of(file) not in names.PICTURE_SUFFIXES and not names.is_table(file)
        ]
        super().__init__(folder, [*files, *fields], len(files))
        self._sample_names = list(files.values())

    def sample_name(self, member: int) -> str:
        return self._sample_names[member]


def list_inputs(
    paths: Sequence[Path], input_names: Sequence[str], output: Path | None, *, with_fields: bool
) -> Iterator[Listing]:
    """What the job writes into `output` is not counted, if that lies within an input."""
    # A layout sees files, as from photos/*/*.jpg, from the folder that they have in common.
    parents = {p.parent: Path(os.path.abspath(p)).parent.parts for p in paths if not p.is_dir()}
    shared = len(list(takewhile(lambda n: len(set(n)) == 1, zip(*parents.values(), strict=False))))
    files_in = cache(lambda folder: next(walk(folder)).files if with_fields else [])
    named = zip(paths, input_names, strict=True)
    for parent, group in groupby(named, lambda pair: None if pair[0].is_dir() else pair[0].parent):
        if parent is None:
            for path, name in group:
                yield from _list_folder(path, "" if len(paths) == 1 else f"{name}/", output)
            continue
        files = {path.name: name for path, name in group}
        listing = NamedFiles("" if parent == Path() else str(parent), files, files_in(parent))
        listing.layout_prefix = "".join(f"{part}/" for part in parents[parent][shared:])
        yield listing


def has_own_pictures(listing: Listing) -> bool:
    """Any that vqtok did not make."""
    places = map(listing.place, listing.contents.pictures)
    return any(not (is_named_as_ours(place) or read_stamp(place)) for place in places)


def is_container(path: Path) -> bool:
    """Whether this input stands for any number of pictures, rather than for one."""
    if suffix_of(path.name) == ".npy" and not path.is_dir():
        return len(locate_array(path).shape) == 4
    return path.is_dir() or path.name.lower().endswith(names.CONTAINER_SUFFIXES)


def _list_folder(root: Path, prefix: str, output: Path | None) -> list[Listing]:
    outputs = (os.path.realpath(output) + os.sep,) if output else ()
    listings = []
    for folder in walk(root, prefix):
        files, hidden = folder.files, folder.hidden
        if (os.path.realpath(folder.path) + os.sep).startswith(outputs):
            files, hidden = [f for f in files if not _is_tokens(os.path.join(folder.path, f))], []
        listings.append(listing := Listing(folder.path, files))
        listing.prefix = listing.layout_prefix = folder.prefix
        listing.problem = folder.problem
        listing.passed_over["hidden"] = sum(_count_files(Path(folder.path, n)) for n in hidden)
        listing.passed_over["device or looping link"] = folder.others
    # A folder of nothing but decoded pictures is given in order to read them.
    skips_ours = any(has_own_pictures(one) or one.contents.containers for one in listings)
    for listing in listings:
        listing.skips_ours = skips_ours
    return listings


def _is_tokens(path: str) -> bool:
    if suffix_of(path) == ".npy":
        with suppress(VqtokError):
            return not is_meant_as_pictures(locate_array(path))
    return suffix_of(path) == ".safetensors" or os.path.basename(path).startswith("vqtok-")


def _count_files(path: Path) -> int:
    is_folder = path.is_dir() and not path.is_symlink()
    return sum(len(files) for _, _, files in os.walk(path)) if is_folder else 1
