"""The paths that a user gives: checked, named, and walked."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vqtok.errors import UsageError, VqtokError, reading
from vqtok.storage.locations import Location, PathLike, expanded
from vqtok.storage.names import is_hidden
from vqtok.storage.remote import Stat, Url, at_once

Inputs = PathLike | Sequence[PathLike]


class Folder(NamedTuple):
    path: str
    prefix: str  # of the names under it: empty, or ending in /
    files: list[str]
    folders: list[str]  # the walk goes on into whichever the caller leaves here
    hidden: list[str]
    others: int = 0  # devices, pipes and links that loop
    problem: str = ""
    stats: dict[str, Stat] | None = None  # of its files, which a store gives with their names


def as_list(value: Any) -> list[Any]:
    """An argument that may be one value or several. A string is one."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def input_paths(inputs: Inputs) -> list[Location]:
    """The inputs in order, each existing, and none repeated or inside another."""
    found = [path for spec in as_list(inputs) for path in expanded(spec)]
    at_once(Url.exists, [path for path in found if isinstance(path, Url)])
    paths: dict[tuple[str, ...], Location] = {}
    for path in found:
        with reading(path):
            if not path.exists():
                raise VqtokError(f"{path}: no such file or folder. Check the path.")
            if not path.is_dir() and not path.is_file():
                raise VqtokError(f"{path}: is a pipe or device. Save it to a file first.")
        paths.setdefault(parts_of(path), path)
    for parts, path in paths.items():
        if outer := next((paths[parts[:n]] for n in range(len(parts)) if parts[:n] in paths), None):
            raise UsageError(f"{path}: is inside the input {outer}. Give only one of the two.")
    return list(paths.values())


def parts_of(path: Location) -> tuple[str, ...]:
    return path.parts if isinstance(path, Url) else Path(os.path.abspath(path)).parts


def input_names(paths: Sequence[Location]) -> list[str]:
    """The shortest ends of the paths that tell them apart, so that no home folder is stored.

    Inputs from one folder get equally long names.
    """
    parts = list(map(parts_of, paths))
    lengths = dict.fromkeys((part[:-1] for part in parts), 1)
    while True:
        names = [part[-lengths[part[:-1]] :] for part in parts]
        counts = Counter(names)
        # Neither may one name be a folder of another's.
        above = {name[:end] for name in names for end in range(1, len(name))}
        unclear = {
            part[:-1]
            for part, name in zip(parts, names, strict=True)
            if (counts[name] > 1 or name in above) and len(name) < len(part)
        }
        if not unclear:
            # Only a path's root has these characters.
            return ["/".join([name[0].strip("/\\:") or "root", *name[1:]]) for name in names]
        for folder in unclear:
            lengths[folder] += 1


def walk(root: Location, prefix: str = "") -> Iterator[Folder]:
    """Visible folders, depth first and sorted. Links are followed, unless they loop."""
    if isinstance(root, Url):
        yield from _walk_store(str(root), prefix, root.files(deep=True))
        return
    stack = [(os.fspath(root), prefix, frozenset([os.path.realpath(root)]))]
    while stack:
        path, prefix, above = stack.pop()
        folder = _list(path, prefix, above)
        yield folder
        for name in reversed(folder.folders):
            child = os.path.join(path, name)
            stack.append((child, f"{prefix}{name}/", above | {os.path.realpath(child)}))


def _walk_store(path: str, prefix: str, below: dict[str, Stat]) -> Iterator[Folder]:
    """A store lists everything below a path at once."""
    stats, hidden, inner = {}, set(), defaultdict[str, dict[str, Stat]](dict)
    for key, stat in below.items():
        name, slash, rest = key.partition("/")
        if is_hidden(name):
            hidden.add(name)
        elif slash:
            inner[name][rest] = stat
        else:
            stats[name] = stat
    yield (
        folder := Folder(path, prefix, sorted(stats), sorted(inner), sorted(hidden), stats=stats)
    )
    for name in folder.folders:
        yield from _walk_store(f"{path}/{name}", f"{prefix}{name}/", inner[name])


def _list(path: str, prefix: str, above: frozenset[str]) -> Folder:
    files: list[str] = []
    folders: list[str] = []
    hidden: list[str] = []
    others = 0
    try:
        with reading(path), os.scandir(path) as entries:
            for entry in entries:
                if is_hidden(entry.name):
                    hidden.append(entry.name)
                elif entry.is_symlink() and not os.path.exists(entry.path):
                    files.append(entry.name)  # a picture's dead link fails when it is read
                elif entry.is_file():
                    files.append(entry.name)
                elif entry.is_dir() and not (entry.is_symlink() and _leads_back(entry.path, above)):
                    folders.append(entry.name)
                else:
                    others += 1
    except VqtokError as error:
        return Folder(path, prefix, [], [], [], problem=str(error))
    return Folder(path, prefix, sorted(files), sorted(folders), hidden, others)


def _leads_back(link: str, above: frozenset[str]) -> bool:
    """Whether it points at a folder that the walk is in, or at one that holds such a folder."""
    target = Path(os.path.realpath(link))
    return any(Path(folder).is_relative_to(target) for folder in above)
