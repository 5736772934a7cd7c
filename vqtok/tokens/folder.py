"""A folder of token files that mirrors the inputs, and that a rerun brings up to date."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from vqtok.distributed import Team
from vqtok.errors import VqtokError
from vqtok.images.arrays import is_meant_as_pictures
from vqtok.sources.inputs import walk
from vqtok.sources.sample import Sample, stem_of, suffix_of
from vqtok.storage.atomic import UnusableName, fitted, remove, write_bytes
from vqtok.storage.npy import locate_array
from vqtok.tokens.collection import FOLDER_RECORD, PACK_INDEX, Collection, read_collection
from vqtok.tokens.file import (
    TOKEN_SUFFIXES,
    read_sidecar,
    read_token_file,
    sidecar_path,
    write_tokens,
)
from vqtok.tokens.info import Encoded, TokenInfo
from vqtok.tokens.output import CollectionOutput, Holdings

# In place of a hash of the inputs, once the folder holds samples from several places.
_MIXED = "mixed"


def described_files(folder: Path) -> Iterator[tuple[str, TokenInfo]]:
    """The token files that say what they hold, by relative path. Inner outputs are left out."""
    for inner in walk(folder):
        if inner.prefix and (PACK_INDEX in inner.files or FOLDER_RECORD in inner.hidden):
            inner.folders.clear()
            continue
        for file in inner.files:
            if suffix_of(file) in TOKEN_SUFFIXES:
                with suppress(VqtokError):
                    yield inner.prefix + file, _read_encoded(Path(inner.path, file)).info


class FolderOutput(CollectionOutput):
    def __init__(
        self, folder: Path, wanted: Collection, found: Collection | None, *, force: bool
    ) -> None:
        super().__init__(folder, wanted, found, force=force)
        self._bare = wanted.layout.startswith("bare")
        self._suffix = "." + wanted.layout.split()[-1]
        self._files: list[str] = []
        self._strays = 0
        self._has_written = False
        self._taken_over: set[str] = set()  # files that --force gave to another sample
        self.holdings = Holdings(self._own_files())

    def put(self, number: int, sample: Sample, encoded: Encoded) -> None:
        rows, info = self.holdings.named(sample.name), encoded.info
        old = self.row(rows[0]).info if rows else None
        # a.png gives a.npy, or a.png.npy beside an a.jpg. A file keeps the name it first got.
        file = self._files[rows[0]] if rows else self._file(sample.name, sample.shares_stem)
        path = self.folder / file
        is_changed = old is None or old.source.sha256 != info.source.sha256
        exists = old is not None or os.path.lexists(path)
        if exists and is_changed and not (old and (self.same_inputs or not old.source.sha256)):
            self._check_replaceable(path, sample)
        if self.force or old != info:
            self._begin(adds=is_changed)
            self._write(path, encoded, exists=exists, is_changed=is_changed or self.force)
        self.holdings.claimed[rows[:1]] = True
        self._note_moves(info, rows[:1])
        if old:
            self._note_change(old, info)
        elif exists:
            self.changes["replaced"] += 1
            self._taken_over.add(file)

    def keep(self, number: int, sample: Sample) -> TokenInfo | None:
        rows = self.holdings.named(sample.name)
        self.holdings.claimed[rows] = True
        return self.row(rows[0]).info if rows else None

    def finish(self, team: Team, classes: list[str]) -> None:
        if self._taken_over:
            self.holdings.claimed |= np.array([f in self._taken_over for f in self._files], bool)
        moved, gone = self._unclaimed(team)
        anything = any(team.gather(self._has_written or self.holdings.claimed.any()))
        team.first(lambda: self._tidy(moved, gone, is_complete=anything))

    def _tidy(self, moved: np.ndarray, gone: np.ndarray, *, is_complete: bool) -> None:
        for row in np.flatnonzero(moved):
            path = self.folder / self._files[row]
            remove(path)
            remove(sidecar_path(path))
            with suppress(OSError):  # it stops at the folder that holds the record
                os.removedirs(path.parent)
        self.changes["renamed"] += int(moved.sum())
        self.changes["orphaned"] += int(gone.sum()) + self._strays
        # A folder that holds this job's samples alone is now these inputs'.
        if is_complete and not gone.any() and not self.same_inputs:
            self.wanted.save(self.folder)
        elif (record := read_collection(self.folder)) and record.selection != self.wanted.selection:
            record.model_copy(update={"selection": self.wanted.selection}).save(self.folder)

    def _own_files(self) -> Iterator[tuple[str, str]]:
        for file, info in described_files(self.folder):
            if self.found is None:
                self.wanted.check_same(info, self.folder / file)
            # By where it lies, since a file made beside its picture knows only the last part.
            name = file[: file.rfind("/") + 1] + (info.source.name or "").rpartition("/")[2]
            is_in_place = file in (self._file(name, False), self._file(name, True))
            if is_in_place and not self.wanted.differences(info):
                self._files.append(file)
                yield name, info.source.sha256
            else:
                self._strays += 1

    def _file(self, name: str, whole_name: bool) -> str:
        return fitted(name if whole_name else stem_of(name), self._suffix)

    def _read(self, row: int) -> Encoded:
        return _read_encoded(self.folder / self._files[row])

    def _check_replaceable(self, path: Path, sample: Sample) -> None:
        is_input = False
        with suppress(VqtokError):
            is_input = self._suffix == ".npy" and is_meant_as_pictures(locate_array(path))
        if is_input:
            raise UnusableName(f"{path}: is also an input, which is never overwritten. Change -o.")
        if not self.force:
            raise UnusableName(
                f"{path}: already exists, and is not from {sample.place}. "
                "Pass --force to replace it, or choose another -o."
            )

    def _begin(self, *, adds: bool) -> None:
        if self._has_written or (self.found and (self.same_inputs or not adds)):
            return
        is_empty = not (len(self.holdings) or self._strays)
        self.wanted.model_copy(update={} if is_empty else {"inputs": _MIXED}).save(self.folder)
        self._has_written = True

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
