"""A folder of token files that mirrors the inputs, and that a rerun brings up to date."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from vqtok.errors import VqtokError
from vqtok.images.arrays import is_meant_as_pictures
from vqtok.storage.atomic import UnusableName, fitted, remove, remove_partial_files, write_bytes
from vqtok.storage.inputs import walk
from vqtok.storage.names import is_safe_name, stem_of, suffix_of
from vqtok.storage.npy import locate_array
from vqtok.tokens.collection import FOLDER_RECORD, PACK_INDEX, Collection
from vqtok.tokens.file import (
    TOKEN_SUFFIXES,
    read_sidecar,
    read_token_file,
    sidecar_path,
    write_tokens,
)
from vqtok.tokens.info import Encoded, TokenInfo
from vqtok.tokens.sample_index import SampleIndex


def described_files(folder: Path, *, tidy: bool = False) -> Iterator[tuple[str, TokenInfo]]:
    """The token files that say what they hold, by relative path. Inner outputs are left out.

    The folder's owner may `tidy` away what a killed job was writing.
    """
    for inner in walk(folder):
        if inner.prefix and (PACK_INDEX in inner.files or FOLDER_RECORD in inner.hidden):
            inner.folders.clear()
            continue
        if tidy and inner.hidden:
            remove_partial_files(Path(inner.path))
        for file in inner.files:
            if suffix_of(file) in TOKEN_SUFFIXES:
                with suppress(VqtokError):
                    yield inner.prefix + file, _read_encoded(Path(inner.path, file)).info


class TokenFolder:
    """Making one only looks."""

    def __init__(
        self, folder: Path, wanted: Collection, *, is_recorded: bool, tidy: bool, force: bool
    ) -> None:
        self.folder, self._force = folder, force
        self._bare = wanted.layout.startswith("bare")
        self._suffix = "." + wanted.layout.split()[-1]
        self._files: list[str] = []
        self.strays = 0  # token files that are not where this job would put them
        self.index = SampleIndex(self._own_files(wanted, is_recorded, tidy))
        self.claimed = np.zeros(len(self.index), bool)  # the job has a sample of this name
        self.before_first_write: Callable[[], None] | None = None
        self._written: set[int] = set()  # hashes of the files that --force wrote, in lower case

    def held(self, name: str) -> tuple[str, ...]:
        """The start of the digest that needs no encoding under this name."""
        row = self.index.named(name)
        return () if self._force or row is None else (self.index.digest(row),)

    def claim(self, name: str) -> Encoded | None:
        """What is stored under this name, which is then no orphan."""
        if (row := self.index.named(name)) is None:
            return None
        self.claimed[row] = True
        return _read_encoded(self.folder / self._files[row])

    def stored_digest(self, name: str) -> str | None:
        return None if (row := self.index.named(name)) is None else self.index.digest(row)

    def put(
        self, encoded: Encoded, old: TokenInfo | None, place: str, *, whole_name: bool, is_own: bool
    ) -> bool:
        """Whether another picture's tokens were replaced. Raises UnusableName for this one sample.

        `is_own` says that `old` came from the same place, and is no name collision.
        """
        row, info = self.index.named(encoded.name), encoded.info
        # a.png gives a.npy, or a.png.npy beside an a.jpg. A file keeps the name it first got.
        file = self._file(encoded.name, whole_name) if row is None else self._files[row]
        path = self.folder / file
        if not is_safe_name(file):
            raise UnusableName(f"{place}: its name would leave the output folder. Rename it.")
        is_changed = old is None or old.source.sha256 != info.source.sha256
        exists = old is not None or os.path.lexists(path)
        if exists and is_changed and not (old and (is_own or not old.source.sha256)):
            self._check_replaceable(file, place)
        if self._force or old != info:
            if self.before_first_write:
                self.before_first_write()
                self.before_first_write = None
            self._write(path, encoded, exists=exists, is_changed=is_changed or self._force)
        if self._force:
            self._written.add(hash(file.casefold()))
        return exists and is_changed

    def finish_claims(self) -> np.ndarray:
        """Where a disk ignores case, cats/a.npy may have been written over Cats/a.npy."""
        taken = [hash(file.casefold()) in self._written for file in self._files]
        return self.claimed | np.array(taken, bool)

    def remove(self, rows: np.ndarray) -> None:
        for path in (self.folder / self._files[row] for row in rows):
            remove(path)
            remove(sidecar_path(path))
            with suppress(OSError):  # it stops at the folder that holds the record
                os.removedirs(path.parent)

    def _own_files(
        self, wanted: Collection, is_recorded: bool, tidy: bool
    ) -> Iterator[tuple[str, str]]:
        for file, info in described_files(self.folder, tidy=tidy):
            if not is_recorded:
                wanted.check_same(info, self.folder / file)
            # By where it lies, since a file made beside its picture knows only the last part.
            name = file[: file.rfind("/") + 1] + (info.source.name or "").rpartition("/")[2]
            is_in_place = file in (self._file(name, False), self._file(name, True))
            if is_in_place and not wanted.differences(info):
                self._files.append(file)
                yield name, info.source.sha256
            else:
                self.strays += 1

    def _file(self, name: str, whole_name: bool) -> str:
        return fitted(name if whole_name else stem_of(name), self._suffix)

    def _check_replaceable(self, file: str, place: str) -> None:
        path, is_input = self.folder / file, False
        with suppress(VqtokError):
            is_input = self._suffix == ".npy" and is_meant_as_pictures(locate_array(path))
        if is_input:
            raise UnusableName(
                f"{path}: is also an input, which is never overwritten. Change `output`."
            )
        if hash(file.casefold()) in self._written:
            raise UnusableName(
                f"{place}: its name differs from another's only in case, which {self.folder} "
                "ignores. Rename it, or use `pack=True`."
            )
        if not self._force:
            raise UnusableName(
                f"{path}: already exists, and is not from {place}. "
                "Pass `force=True` to replace it, or choose another `output`."
            )

    def _write(self, path: Path, encoded: Encoded, *, exists: bool, is_changed: bool) -> None:
        grid, info = encoded.grids[0], encoded.info
        if not self._bare:
            write_tokens(path, grid, info, replace=exists)
            return
        sidecar = sidecar_path(path)
        if exists and is_changed:
            # With no digest between the two writes, a kill leaves tokens that are made again.
            unsure = info.source.model_copy(update={"sha256": ""})
            write_bytes(sidecar, info.model_copy(update={"source": unsure}).to_json().encode())
            write_tokens(path, grid, None, replace=True)
        write_bytes(sidecar, info.to_json().encode())
        if not exists:
            write_tokens(path, grid, None, replace=False)


def _read_encoded(path: Path) -> Encoded:
    grid, info = read_token_file(path, None)
    info = info or read_sidecar(path)
    if info is None or (info.grid_shape != grid.shape and info.source.sha256):
        raise VqtokError(f"{path}: does not say what it holds. Encode it again.")
    return Encoded(np.array(grid[None]), info)
