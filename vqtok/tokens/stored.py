"""Tokens wherever they are stored: in files, folder trees or packs."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vqtok.errors import VqtokError, reading
from vqtok.sources.sample import suffix_of
from vqtok.sources.scan import input_names, walk
from vqtok.tokens.collection import PACK_INDEX
from vqtok.tokens.file import TOKEN_SUFFIXES, TokenInfo, Tokens, read_token_array
from vqtok.tokens.pack import Pack


class StoredTokens(NamedTuple):
    name: str  # relative path within the job
    label: str  # where a user would look for it
    grids: np.ndarray  # (h, w), or (N, h, w) for a bare batch
    info: TokenInfo | None
    pack: Path | None = None
    sidecar: TokenInfo | None = None  # what a token folder recorded about a bare grid

    @property
    def origin(self) -> TokenInfo | None:
        return self.info or self.sidecar

    def samples(self) -> Iterator[Tokens]:
        for grid in self.grids.reshape(-1, *self.grids.shape[-2:]):
            yield Tokens(grid, self.info)


def find_tokens(
    paths: Sequence[Path], shape: tuple[int, int] | None, max_pixels: int
) -> Iterator[StoredTokens | VqtokError]:
    """An unreadable file is yielded as its error, so that a job can name it and go on."""
    found = False
    for name, path in token_paths(paths):
        found = True
        if path.is_dir():
            yield from _pack_tokens(Pack(path), name)
            continue
        try:
            grids, info = read_token_array(path, shape, max_pixels)
            sidecar = None if info else read_sidecar(path, grids)
            yield StoredTokens(name, str(path), grids, info, sidecar=sidecar)
        except VqtokError as error:
            yield error
    if not found:
        raise VqtokError(
            f"{', '.join(map(str, paths))}: no token files found. "
            "Give .npy or .safetensors files, folders of them, or a pack."
        )


def token_paths(paths: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """Each token file with its name, and each pack's folder with the prefix of its names."""
    for path, name in zip(paths, input_names(paths), strict=True):
        if not path.is_dir():
            yield name, path
            continue
        for folder in walk(path, "" if len(paths) == 1 else f"{name}/"):
            if folder.problem:
                raise VqtokError(folder.problem)
            if PACK_INDEX in folder.files:
                yield folder.prefix, Path(folder.path)
                continue
            for file in folder.files:
                if suffix_of(file) in TOKEN_SUFFIXES:
                    yield folder.prefix + file, Path(folder.path, file)


def sidecar_path(path: Path) -> Path:
    """Where a token folder keeps a bare grid's metadata."""
    return path.with_name(f".{path.name}.json")


def read_sidecar(path: Path, grid: np.ndarray) -> TokenInfo | None:
    """None if there is none, or if the grid has since been replaced by one of another shape."""
    sidecar = sidecar_path(path)
    if not os.path.exists(sidecar):
        return None
    with reading(sidecar):
        info = TokenInfo.from_json(sidecar.read_bytes(), sidecar)
    return info if info.grid_shape == grid.shape else None


def _pack_tokens(pack: Pack, prefix: str) -> Iterator[StoredTokens]:
    for position in range(len(pack)):
        tokens = pack.read(position)
        assert tokens.info
        name = tokens.info.source.name or f"{position:06}"
        label = f"{pack.folder}/{name}"
        yield StoredTokens(prefix + name, label, tokens.grid, tokens.info, pack.folder)
