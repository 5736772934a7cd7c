"""A job's inputs as listings: one for each folder, and one for files named side by side."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby, takewhile
from pathlib import Path
from typing import NamedTuple

from vqtok.errors import VqtokError
from vqtok.images.arrays import is_meant_as_pictures
from vqtok.images.write import is_named_as_ours, read_stamp
from vqtok.sources import names
from vqtok.sources.listing import Listing, split_key
from vqtok.storage.inputs import input_names, parts_of, walk
from vqtok.storage.locations import Location, at, identity, stat
from vqtok.storage.names import suffix_of
from vqtok.storage.npy import locate_array
from vqtok.storage.remote import Stat, Url


class Prefix(NamedTuple):
    """What stands before the files of a folder or container. Each is empty, or ends in /."""

    name: str  # in their names
    layout: str  # in their paths as a layout sees them


# For the folders and containers that have a prefix of their own, and do not follow their parents.
Prefixes = Callable[[Location], Prefix | None]


def roots_of(paths: Sequence[Location], names: Sequence[str] = ()) -> dict[Location, Prefix]:
    """Each folder or lone container among the inputs, and each folder of named files."""
    if len(paths) == 1:
        return {root_of(paths[0], is_lone=True): Prefix("", "")}
    # A layout sees files, as from photos/*/*.jpg, from the folder that they have in common.
    parents = {path.parent: parts_of(path)[:-1] for path in paths if not path.is_dir()}
    shared = len(list(takewhile(lambda n: len(set(n)) == 1, zip(*parents.values(), strict=False))))
    roots = {}
    for path, name in zip(paths, names or input_names(paths), strict=True):
        if path.is_dir():
            roots[path] = Prefix(f"{name}/", f"{name}/")
        else:
            layout = "".join(f"{part}/" for part in parents[path.parent][shared:])
            roots[path.parent] = Prefix(name.removesuffix(path.name), layout)
    return roots


def root_of(path: Location, *, is_lone: bool) -> Location:
    with suppress(VqtokError):  # a damaged array is named when it is read
        if path.is_dir() or (is_lone and is_container(path)):
            return path
    return path.parent


def list_inputs(
    paths: Sequence[Location], prefixes: Prefixes, output: Location | None, *, with_fields: bool
) -> Iterator[Listing]:
    """What the job writes into `output` is not counted, if that lies within an input."""
    beside = cache(_files_beside)
    for parent, group in groupby(paths, lambda path: None if path.is_dir() else path.parent):
        if parent is None:
            for path in group:
                yield from _list_folder(path, prefixes, output)
            continue
        files = {path.name: path for path in group}
        keys = {split_key(file)[0] for file in files if not names.container_suffix(file)}
        fields = {
            file: found
            for file, found in (beside(parent) if with_fields and keys else {}).items()
            if file not in files and split_key(file)[0] in keys
            if suffix_of(file) not in names.PICTURE_SUFFIXES and not names.is_table(file)
        }
        stats = (
            {file: stat(p) for file, p in files.items()} | fields
            if isinstance(parent, Url)
            else None
        )
        listing = Listing(
            "" if parent == Path() else str(parent), [*files, *fields], len(files), stats
        )
        listing.prefix, listing.layout_prefix = prefixes(parent) or Prefix("", "")
        yield listing


def has_own_pictures(listing: Listing) -> bool:
    """Any that vqtok did not make."""
    places = map(listing.place, listing.contents.pictures)
    return any(not (is_named_as_ours(place) or read_stamp(place)) for place in places)


def is_container(path: Location) -> bool:
    """Whether this input stands for any number of pictures, rather than for one."""
    if suffix_of(path.name) == ".npy" and not path.is_dir():
        stats = {path.name: stat(path)} if isinstance(path, Url) else None
        return len(Listing(str(path.parent), [path.name], 1, stats).array(0).shape) == 4
    return path.is_dir() or path.name.lower().endswith(names.CONTAINER_SUFFIXES)


def _files_beside(folder: Location) -> dict[str, Stat]:
    if isinstance(folder, Path):
        return dict.fromkeys(next(walk(folder)).files, Stat(0, ""))
    return {} if folder.parts[0].startswith("http") else folder.files()  # which has no listing


def _list_folder(root: Location, prefixes: Prefixes, output: Location | None) -> list[Listing]:
    outputs = (os.path.join(identity(output), ""),) if output else ()
    listings, inherited = [], {"": Prefix("", "")}
    for folder in walk(root):
        path, files, hidden = at(folder.path), folder.files, folder.hidden
        if os.path.join(identity(path), "").startswith(outputs):
            files, hidden = [f for f in files if not _is_tokens(os.path.join(folder.path, f))], []
        listings.append(listing := Listing(folder.path, files, stats=folder.stats))
        name, layout = prefixes(path) or inherited[folder.prefix]
        inherited |= {
            f"{folder.prefix}{n}/": Prefix(f"{name}{n}/", f"{layout}{n}/") for n in folder.folders
        }
        listing.prefix, listing.layout_prefix, listing.problem = name, layout, folder.problem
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
