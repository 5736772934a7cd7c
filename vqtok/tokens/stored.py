"""Tokens wherever they are stored: in files, folder trees, packs or exports."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vqtok.errors import UsageError, VqtokError
from vqtok.limits import MAX_PIXELS
from vqtok.storage.inputs import Folder, input_names, walk
from vqtok.storage.locations import Location
from vqtok.storage.names import kind_of, stem_of, suffix_of
from vqtok.storage.remote import Url
from vqtok.tokens.collection import FOLDER_RECORD, MODEL_FILE, PACK_INDEX
from vqtok.tokens.file import TOKEN_SUFFIXES, as_grids, read_sidecar, read_token_file, sidecar_path
from vqtok.tokens.info import TokenInfo
from vqtok.tokens.pack import Pack
from vqtok.tokens.parquet import (
    DATA_FOLDER,
    export_files,
    export_folder,
    is_parquet,
    missing_files,
    read_export,
)
from vqtok.tokens.splits import of_split, split_named


class GridOptions(NamedTuple):
    """How to read what a generator wrote."""

    shape: tuple[int, int] | None = None
    offset: int = 0
    max_pixels: int = MAX_PIXELS
    split: str | None = None  # the only one to take


class StoredTokens(NamedTuple):
    name: str  # relative path within the job
    place: str  # where a user would look for it
    grids: np.ndarray  # (h, w), or (N, h, w) for a bare batch or a sample's views
    info: TokenInfo | None
    pack: Location | None = None  # or export, which may hold its model
    sidecar: TokenInfo | None = None  # what a token folder recorded about a bare grid

    @property
    def origin(self) -> TokenInfo | None:
        return self.info or self.sidecar

    @property
    def batch(self) -> np.ndarray:
        return self.grids.reshape(-1, *self.grids.shape[-2:])

    def size(self, stride: int) -> tuple[int, int]:
        """(width, height) when decoded."""
        if self.info:
            return self.info.width, self.info.height
        return self.grids.shape[-1] * stride, self.grids.shape[-2] * stride


def find_tokens(
    paths: Sequence[Location], options: GridOptions, passed_over: Counter[str]
) -> Iterator[StoredTokens | VqtokError]:
    """What is unreadable is yielded as its error, so that a job can name it and go on."""
    stored = _all_tokens(paths, options, passed_over)
    if first := next(stored, None):
        yield from chain([first], stored)
    elif options.split:
        raise UsageError(
            f"{paths[0]}: has no tokens of the split {options.split}. Correct `split`."
        )


def _all_tokens(
    paths: Sequence[Location], options: GridOptions, passed_over: Counter[str]
) -> Iterator[StoredTokens | VqtokError]:
    found, exported = False, Counter[int]()
    for name, path in _token_paths(paths, passed_over):
        found = True
        if isinstance(path, VqtokError):
            yield path
        elif is_parquet(path):
            yield from _export_tokens(path, name, options, exported)
        elif isinstance(path, Url) or path.is_dir():
            yield from _pack_tokens(Pack(path, options.split, in_order=True), name, options)
        else:
            try:
                stored = _file_tokens(path, name, options)
            except UsageError:
                raise
            except VqtokError as error:
                yield error
                continue
            split = stored.origin.split if stored.origin else None
            if options.split and split != split_named(options.split):
                passed_over[of_split(split)] += 1
            else:
                yield stored
    if not found:
        raise VqtokError(
            f"{', '.join(map(str, paths))}: no token files found. "
            "Give .npy or .safetensors files, folders of them, a pack or an export."
        )


def _token_paths(
    paths: Sequence[Location], passed_over: Counter[str]
) -> Iterator[tuple[str, Location | VqtokError]]:
    """Each token file with its name, and each pack or parquet file with the prefix of its names."""
    for path, name in zip(paths, input_names(paths), strict=True):
        prefix = "" if len(paths) == 1 else f"{name}/"
        if is_parquet(path):
            yield "", path
            continue
        if isinstance(path, Url):
            if not (found := [path] if (path / PACK_INDEX).exists() else export_files(path)):
                raise UsageError(
                    f"{path}: is not a pack or an export. Copy other tokens to a disk first."
                )
            yield from ((prefix, one) for one in (*missing_files(found), *found))
            continue
        if not path.is_dir():
            yield name, path
            continue
        for folder in walk(path, prefix):
            if folder.problem:
                yield folder.prefix, VqtokError(folder.problem)
            if PACK_INDEX in folder.files:
                yield folder.prefix, Path(folder.path)
                continue
            if files := _export_in(folder):
                yield from ((folder.prefix, file) for file in (*missing_files(files), *files))
                folder.folders[:] = (name for name in folder.folders if name != DATA_FOLDER)
                taken = {MODEL_FILE, *(file.name for file in files)}
                folder.files[:] = (name for name in folder.files if name not in taken)
            hidden = set(folder.hidden) - {FOLDER_RECORD}
            for file in folder.files:
                if suffix_of(file) not in TOKEN_SUFFIXES:
                    passed_over[kind_of(file)] += 1
                    continue
                if hidden:
                    hidden.discard(sidecar_path(Path(file)).name)
                yield folder.prefix + file, Path(folder.path, file)
            passed_over.update(["hidden"] * len(hidden))


def _export_in(folder: Folder) -> list[Location]:
    if DATA_FOLDER in folder.folders or ".parquet" in map(suffix_of, folder.files):
        return export_files(Path(folder.path))
    return []


def _file_tokens(path: Path, name: str, options: GridOptions) -> StoredTokens:
    array, info = read_token_file(path, options.max_pixels)
    if info:
        _refuse_options(path, array.shape, options)
        return StoredTokens(name, str(path), array, info)
    sidecar = read_sidecar(path)
    if sidecar and sidecar.grid_shape != array.shape:
        sidecar = None  # the grid has since been replaced
    shape = options.shape or (sidecar.grid_shape if sidecar else None)
    grids = as_grids(path, array, shape, options.max_pixels)
    return StoredTokens(name, str(path), grids, None, sidecar=sidecar)


def _pack_tokens(
    pack: Pack, prefix: str, options: GridOptions
) -> Iterator[StoredTokens | VqtokError]:
    for position in range(len(pack)):
        try:
            grids, info = pack.read(position)
            name = info.source.name or f"{position:06}"
            place = f"{pack.folder}/{name}"
            _refuse_options(pack.folder, info.grid_shape, options)
        except VqtokError as error:
            yield error
            continue
        yield StoredTokens(
            prefix + name, place, grids[0] if len(grids) == 1 else grids, info, pack.folder
        )


def _export_tokens(
    path: Location, prefix: str, options: GridOptions, seen: Counter[int]
) -> Iterator[StoredTokens | VqtokError]:
    """Samples of several packs may share a name, and the later ones are numbered."""
    try:
        folder = export_folder(path)
        for grids, info in read_export(path).samples(options.max_pixels):
            if options.split and info.split != split_named(options.split):
                continue
            _refuse_options(path, info.grid_shape, options)
            name = prefix + (info.source.name or "unnamed")
            place = f"{path}/{info.source.name}"
            seen[hash(name)] += 1
            if (count := seen[hash(name)]) > 1:
                name = f"{stem_of(name)}~{count}{suffix_of(name)}"
            yield StoredTokens(name, place, grids[0] if len(grids) == 1 else grids, info, folder)
    except VqtokError as error:
        yield error


def _refuse_options(place: object, shape: tuple[int, ...], options: GridOptions) -> None:
    if options.shape and options.shape != shape:
        raise VqtokError(f"{place}: records its own shape, {shape}. Leave `shape` out.")
    if options.offset:
        raise VqtokError(f"{place}: was written by vqtok, with no offset. Leave `offset` out.")
