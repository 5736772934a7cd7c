"""Writing a pack. Shard n holds the n-th run of inputs, whichever rank or rerun writes it."""

import os
import threading
from array import array
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

import numpy as np

from vqtok.errors import VqtokError, reading
from vqtok.files.atomic import write_bytes, writing
from vqtok.jobs.pipeline import Encoding, Numbered
from vqtok.models.catalog import MODEL_FILE, bundled_models
from vqtok.models.file import StoredModel
from vqtok.nn.ranks import rank, world_size
from vqtok.sources.sample import BrokenSource, ImageSource, is_hidden
from vqtok.tokenizer import Tokenizer
from vqtok.tokens.collection import Collection, ShardEntry, read_collection
from vqtok.tokens.file import Tokens
from vqtok.tokens.pack import OpenShards, Shard, build_shard, shard_name

_SHARDS = "shard-*-*.safetensors"


class PackOutput:
    """Making one only checks the folder; `begin` is the first write."""

    def __init__(
        self,
        folder: Path,
        wanted: Collection,
        tokenizer: Tokenizer,
        sources: Iterable[ImageSource],
        shard_size: int,
        *,
        force: bool,
    ) -> None:
        self.folder, self.tokenizer, self.shard_size = folder, tokenizer, shard_size
        self.unfinished = wanted.model_copy(update={"finished": False})
        found = read_collection(folder)
        if found:
            wanted.check_same(found, folder)
        elif folder.is_dir() and not all(map(is_hidden, os.listdir(folder))):
            raise VqtokError(f"{folder}: holds other files. Give the pack an empty or new folder.")
        self._is_new = found is None
        self._open, self._lock = OpenShards(), threading.Lock()
        self._paths = [] if force else [p for p in sorted(folder.glob(_SHARDS)) if _is_intact(p)]

        # Hashes of names, not names, so that memory hardly grows with the pack.
        places = array("q")
        for number, path in enumerate(self._paths):
            shard = Shard(path)
            for row in range(len(shard)):
                places.extend((hash(shard.info(row).source.name), number, row))
        table = np.array(places, np.int64).reshape(-1, 3)
        self._places = table[table[:, 0].argsort(kind="stable")]
        self._keys = self._places[:, 0].copy()
        if len(table):
            self._refuse_to_drop(sources)

    def _refuse_to_drop(self, sources: Iterable[ImageSource]) -> None:
        present, problem = array("q"), ""
        for source in sources:
            present.append(hash(source.name))
            if isinstance(source, BrokenSource):
                problem = source.problem
        gone = self._places[~np.isin(self._keys, present)]
        if len(gone) and problem:
            raise VqtokError(f"{problem} Until then, {self.folder} is left as it is.")
        if len(gone):
            example = Shard(self._paths[gone[0, 1]]).info(gone[0, 2]).source.name
            raise VqtokError(
                f"{self.folder}: would lose samples that the inputs no longer have ({example}, "
                f"{len(gone):,} in all). Pass --force to rebuild it, or choose another -o."
            )

    def begin(self) -> None:
        if self._is_new:
            self.unfinished.save(self.folder)
        copy, info = self.folder / MODEL_FILE, self.tokenizer.info
        is_bundled = info.weights_sha256 in [model.weights_sha256 for model in bundled_models()]
        if not is_bundled and not copy.exists():
            model = StoredModel(info, self.tokenizer.network.weights())
            write_bytes(copy, model.to_bytes(), durable=True)

    def fill(self, encoding: Encoding, sources: Iterable[Numbered]) -> list[ShardEntry]:
        entries, marked = [], False
        for number, group in groupby(sources, lambda pair: pair[0] // self.shard_size):
            if number % world_size() != rank():
                continue
            items = encoding.run(list(group), self._lookup, fallback=self._lookup)
            if shard := build_shard(number, (item.tokens for item in items if item.tokens)):
                entry, data = shard
                entries.append(entry)
                path = self.folder / entry.file
                if not (path.exists() and _is_intact(path)):
                    if not marked:
                        self.unfinished.save(self.folder)
                        marked = True
                    write_bytes(path, data, durable=True)
        return entries

    def finish(self, parts: list[list[ShardEntry]]) -> None:
        entries = sorted((entry for part in parts for entry in part), key=lambda e: _number(e.file))
        if not entries:
            return  # every image failed, which is no reason to empty the pack
        self.unfinished.model_copy(update={"finished": True, "shards": tuple(entries)}).save(
            self.folder
        )
        listed = {entry.file for entry in entries}
        self._open = OpenShards()
        for path in [*self.folder.glob(_SHARDS), *self.folder.glob(".*.partial")]:
            if path.name not in listed:
                with writing(path):
                    path.unlink()

    def _lookup(self, source: ImageSource, digest: str | None = None) -> Tokens | None:
        """With no digest, whatever is stored: an image that turns unreadable keeps its sample."""
        key = hash(source.name)
        matches = slice(self._keys.searchsorted(key), self._keys.searchsorted(key, "right"))
        for _, number, row in self._places[matches].tolist():
            with self._lock:
                tokens = self._open.get(self._paths[number]).read(row)
            stored = tokens.info and tokens.info.source
            if stored and stored.name == source.name and digest in (None, stored.sha256):
                return tokens
        return None


def _number(file: str) -> int:
    return int(file.split("-")[1])


def _is_intact(path: Path) -> bool:
    """A shard's name ends in a hash of its bytes; a damaged one is made again."""
    with reading(path):
        return path.name.split("-")[-1] == shard_name(0, path.read_bytes()).split("-")[-1]
