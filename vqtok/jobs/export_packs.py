"""Packs as one parquet file, or as a folder that the Hugging Face Hub reads by split."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

from vqtok.errors import UsageError, VqtokError
from vqtok.runtime.progress import Progress
from vqtok.storage import locations
from vqtok.storage.atomic import already_exists, remove_partial_files
from vqtok.storage.locations import Location, staged
from vqtok.tokens.collection import MODEL_FILE, Collection
from vqtok.tokens.info import Encoded
from vqtok.tokens.pack import Packs
from vqtok.tokens.parquet import (
    DATA_FOLDER,
    ExportColumns,
    ExportFile,
    ExportRecord,
    parquet_files,
    split_file_name,
    write_parquet,
)
from vqtok.tokens.splits import split_named

_MOST_FILES = 99_999  # their names have five digits
_FILE_TOKENS = 1 << 27  # about 250 MB
# A stream has work for as many workers as it has files, so a split that is not tiny gets several.
_STREAM_FILES, _FEWEST_SAMPLES = 8, 500


class PackExport:
    def __init__(
        self,
        paths: list[Location],
        split: str | None,
        fields: Sequence[str] | None,
        on_progress: Progress,
    ) -> None:
        self._paths, self._on_progress, self._done = paths, on_progress, 0
        self._split, self._packs = split and split_named(split), Packs(paths, split, in_order=True)
        if not len(self._packs):
            raise UsageError(f"{paths[0]}: its split {split} is empty. Choose another `split`.")
        indexes = [pack.index for pack in self._packs.packs]
        stored = list(dict.fromkeys(name for index in indexes for name in index.field_names))
        for field in set(fields or ()) - {"all", *stored}:
            raise UsageError(
                f"{paths[0]}: stores no field {field}, only {', '.join(stored) or 'tokens'}. "
                "Correct `fields`, or encode again with it."
            )
        others = [name for name in stored if name != "txt"]  # which is the caption
        self.columns = ExportColumns(
            ExportRecord.of(indexes[0]),
            self._packs.classes,
            has_views=any(index.preprocessing.views > 1 for index in indexes),
            has_splits=any(index.splits for index in indexes),
            fields=others if "all" in (fields or ()) else list(dict.fromkeys(fields or ())),
        )

    def write_file(self, path: Location, *, replace: bool) -> int:
        """Returns the number of rows."""
        with staged(path, replace=replace) as partial:
            return write_parquet(partial, self.columns, self._samples(self._packs))

    def write_folder(
        self, folder: Location, shard_size: int | None, *, force: bool
    ) -> tuple[list[Location], dict[str, int], int]:
        """Returns the files, the rows of each split, and how many files were replaced.

        All files appear together, since a reader takes whichever are there for the whole.
        """
        columns, splits = self.columns._replace(has_splits=True), self._splits()
        model = self._model_copy(folder)
        old = self._replaced_files(folder, columns, list(splits), force=force)
        files, rows = [], dict.fromkeys(splits, 0)
        with ExitStack() as stack:
            for name, packs in splits.items():
                count, samples = _file_count(packs, shard_size), self._samples(packs)
                for number in range(count):
                    files.append(folder / DATA_FOLDER / split_file_name(name, number, count))
                    share = len(packs) * (number + 1) // count - len(packs) * number // count
                    partial = stack.enter_context(staged(files[-1], replace=True))
                    rows[name] += write_parquet(partial, columns, islice(samples, share))
            if model:
                locations.write(folder / MODEL_FILE, model)
        locations.remove([path for path in old if path not in files])
        return files, rows, len(old)

    def _samples(self, packs: Packs) -> Iterator[tuple[Encoded, int, str]]:
        splits = (split for pack in packs.packs for split in pack.splits())
        for position, split in enumerate(splits):
            encoded, label = packs.read(position)
            self._done += 1
            self._on_progress(self._done, len(self._packs))
            yield encoded, label, encoded.info.split or split

    def _splits(self) -> dict[str, Packs]:
        """Those with samples, by the names that the Hub allows them."""
        names = (name for pack in self._packs.packs for name in pack.index.split_names)
        splits: dict[str, Packs] = {}
        for split in [self._split] if self._split else dict.fromkeys(["train", *names]):
            if len(packs := self._packs.of_split(split)):
                if (name := re.sub(r"\W", "_", split, flags=re.ASCII)) in splits:
                    raise VqtokError(
                        f"{self._paths[0]}: two splits would be named {name}. Export each `split` "
                        "to a folder of its own."
                    )
                splits[name] = packs
        return splits

    def _model_copy(self, folder: Location) -> bytes | None:
        """Tokens may depend on a model that is already there, so that is never replaced."""
        if Collection.read(folder):
            raise VqtokError(f"{folder}: holds tokens. Give the export a folder of its own.")
        own, there = (
            locations.read(path) if (path := place / MODEL_FILE).exists() else None
            for place in (self._paths[0], folder)
        )
        if there not in (None, own):
            raise VqtokError(
                f"{folder / MODEL_FILE}: is another model. Move it, or choose another `output`."
            )
        return None if there else own

    def _replaced_files(
        self, folder: Location, columns: ExportColumns, splits: list[str], *, force: bool
    ) -> list[Location]:
        """A file that stays is read along with the new ones, so it must fit them."""
        old = []
        for path in parquet_files(folder / DATA_FOLDER):
            if (file := ExportFile.read(path)) is None:
                raise VqtokError(f"{path}: was not written by vqtok. Choose another `output`.")
            if not self._split or path.name.partition("-")[0] in splits:
                old.append(path)
            elif not file.schema.equals(columns.schema()) or (file.record, file.classes) != (
                columns.record,
                columns.classes,
            ):
                raise VqtokError(
                    f"{path}: has another model, other classes or other columns. Export all "
                    "splits at once, or choose another `output`."
                )
        if old and not force:
            raise already_exists(old[0])
        if isinstance(folder, Path):
            remove_partial_files(folder / DATA_FOLDER)
        return old


def _file_count(packs: Packs, shard_size: int | None) -> int:
    if shard_size:
        if (count := math.ceil(len(packs) / shard_size)) > _MOST_FILES:
            raise UsageError(f"That would be over {_MOST_FILES:,} files. Raise `shard_size`.")
        return count
    tokens = sum(
        int(pack.shapes().prod(1).sum()) * pack.index.preprocessing.views for pack in packs.packs
    )
    several = min(_STREAM_FILES, len(packs) // _FEWEST_SAMPLES)
    return min(len(packs), max(math.ceil(tokens / _FILE_TOKENS), several))
