"""A folder of token files that mirrors the inputs, and that a rerun brings up to date."""

import os
from collections.abc import Iterable
from pathlib import Path

from vqtok.errors import VqtokError
from vqtok.files.atomic import write_bytes, writing
from vqtok.jobs.pipeline import Encoding, Numbered
from vqtok.nn.ranks import rank, world_size
from vqtok.sources.sample import ArraySource, ImageSource, stem_of
from vqtok.tokens.collection import Collection, ShardEntry, read_collection
from vqtok.tokens.file import Tokens, load_tokens
from vqtok.tokens.stored import read_sidecar, sidecar_path, token_paths


class FolderOutput:
    """Making one only checks the folder; `begin` is the first write."""

    def __init__(self, folder: Path, wanted: Collection, max_pixels: int, *, force: bool) -> None:
        self.folder, self.wanted, self.force, self.max_pixels = folder, wanted, force, max_pixels
        self.bare = wanted.layout.startswith("bare")
        self.suffix = "." + wanted.layout.split()[-1]
        found = read_collection(folder)
        if found:
            wanted.check_same(found, folder)
        elif folder.is_dir():
            for _, path in token_paths([folder]):
                if (stored := self._stored(path)) and stored.info:
                    wanted.check_same(stored.info, path)
        self.is_new = found is None
        self.same_inputs = found is not None and found.inputs == wanted.inputs

    def begin(self) -> None:
        if self.is_new or self.force:
            self.wanted.save(self.folder)

    def fill(self, encoding: Encoding, sources: Iterable[Numbered]) -> list[ShardEntry]:
        mine = (pair for pair in sources if pair[0] % world_size() == rank())
        for item in encoding.run(mine, self._lookup):
            if item.needs_writing and item.tokens and item.tokens.info:
                path = self._path(item.source)
                if self.bare:
                    # In this order, a kill never leaves old tokens under a new record.
                    with writing(path):
                        path.unlink(missing_ok=True)
                    write_bytes(sidecar_path(path), item.tokens.info.to_json().encode())
                item.tokens.save(path, bare=self.bare, force=True)
        return []

    def finish(self, parts: list[list[ShardEntry]]) -> None:
        """Each file stands alone, so there is nothing to tie together."""

    def _path(self, source: ImageSource) -> Path:
        """a.png gives a.npy, or a.png.npy beside an a.jpg. A file keeps the name it first got."""
        short = self.folder / (stem_of(source.name) + self.suffix)
        full = self.folder / (source.name + self.suffix)
        if _owner(self._stored(full)) == source.name:
            return full
        if source.shares_stem and _owner(self._stored(short)) != source.name:
            return full
        return short

    def _lookup(self, source: ImageSource, digest: str) -> Tokens | None:
        path = self._path(source)
        with writing(path):
            if not path.exists():
                return None
        stored = self._stored(path)
        if isinstance(source, ArraySource) and path.samefile(source.path):
            raise VqtokError(f"{path}: is also an input, which is never overwritten. Change -o.")
        if self.force:
            return None
        if stored and stored.info and _owner(stored) == source.name:
            self.wanted.check_same(stored.info, path)
            if stored.info.source.sha256 == digest:
                return stored
            if self.same_inputs:
                return None
        raise VqtokError(
            f"{path}: already exists, and is not from {source.label}. "
            "Pass --force to replace it, or choose another -o."
        )

    def _stored(self, path: Path) -> Tokens | None:
        if not os.path.exists(path):
            return None
        try:
            tokens = load_tokens(path, max_pixels=self.max_pixels)
            if not self.bare or tokens.info:
                return tokens
            return Tokens(tokens.grid, read_sidecar(path, tokens.grid))
        except VqtokError:
            return None


def _owner(tokens: Tokens | None) -> str | None:
    return tokens.info.source.name if tokens and tokens.info else None
