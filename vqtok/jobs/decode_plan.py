"""Which grid becomes which picture, by which model, and whether that picture may be written."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vqtok.errors import VqtokError, reading
from vqtok.images.opening import IMAGE_SUFFIXES
from vqtok.images.write import Stamp, check_picture_format, read_stamp
from vqtok.jobs.targets import DecodeTarget, decode_target
from vqtok.limits import check_pixels
from vqtok.models.catalog import Model, ModelSpec, TokenModels, name_of
from vqtok.models.file import ModelInfo, Precision
from vqtok.storage.atomic import check_output, fitted
from vqtok.storage.locations import Location, PathLike
from vqtok.storage.names import is_safe_name, stem_of
from vqtok.tokenizer import Tokenizer, load
from vqtok.tokens.file import check_values
from vqtok.tokens.stored import GridOptions, StoredTokens, find_tokens

# Of a bare grid's tokens. Another picture shares almost none.
_ORIGINAL_SHARE = 0.25


class DecodingModel(NamedTuple):
    tokenizer: Tokenizer
    info: ModelInfo
    realism: float
    precision: str  # as it runs


class DecodeTask(NamedTuple):
    decoder: DecodingModel
    size: tuple[int, int]
    grid: np.ndarray
    path: Path
    place: str
    is_anonymous: bool  # nothing records which picture it came from

    @property
    def stamp(self) -> Stamp:
        tokens = hashlib.sha256(str(self.size).encode() + self.grid.astype("<u4").tobytes())
        weights, realism = self.decoder.info.weights_sha256, round(self.decoder.realism, 6)
        return Stamp(weights[:16], tokens.hexdigest()[:16], realism, self.decoder.precision)


class Action(IntEnum):
    SKIP = 0
    WRITE = 1
    REPLACE = 2


class DecodePlan:
    """Tokens are read again for each pass, so that memory does not grow with them."""

    def __init__(
        self,
        paths: Sequence[Location],
        options: GridOptions,
        model: ModelSpec | None,
        precision: Precision,
        realism: float | None,
        device: str,
        limit: int | None,
        output: PathLike | None,
        format: str | None,
        *,
        sheet: bool,
    ) -> None:
        self.paths, self.options = paths, options
        self._realism, self._device, self._limit = realism, device, limit
        self._precision = precision
        self._models = TokenModels([] if model is None else [model])
        self.decoders: dict[Model, DecodingModel] = {}
        self.failed: dict[str, None] = {}
        self.passed_over: Counter[str] = Counter()
        self._stems: Counter[int] = Counter()
        self._spellings: dict[int, int] = {}  # the first of each name, by its lower case
        self._originals: set[int] = set()
        self.target = self._find_target(output, format, sheet=sheet)

    def _find_target(
        self, output: PathLike | None, format: str | None, *, sheet: bool
    ) -> DecodeTarget:
        """Look through the tokens, to learn what -o means and which names would clash."""
        names_picture = output is not None and Path(str(output)).suffix.lower() in IMAGE_SUFFIXES
        batch = False
        for stored in islice(self._found(), self._limit):
            self._stems[hash(stem_of(stored.name).casefold())] += 1
            self._spellings.setdefault(hash(stored.name.casefold()), hash(stored.name))
            batch |= stored.grids.ndim == 3 and (len(stored.grids) > 1 or not names_picture)
            if stored.origin:
                self._originals.add(hash(stored.origin.source.sha256))
        target = decode_target(self.paths, output, format, batch=batch, sheet=sheet)
        if target.file:
            check_picture_format(target.file)
        return target

    def tasks(self) -> Iterator[DecodeTask]:
        return islice(self._tasks(), self._limit)

    def action_for(self, task: DecodeTask, *, force: bool) -> Action:
        """A rerun into a folder passes over what is done, unless the settings have changed."""
        if not os.path.lexists(task.path):
            return Action.WRITE
        found = read_stamp(task.path)
        if found and self.target.folder and not force:
            wanted = task.stamp
            if task.decoder.tokenizer.precision == "auto":  # which any precision satisfies
                wanted = wanted._replace(precision=found.precision)
            if found[:2] == wanted[:2]:
                return Action.SKIP if found == wanted else Action.REPLACE
            other = "other tokens" if found.weights == wanted.weights else "another model"
            raise VqtokError(
                f"{task.path}: already exists, decoded with {other}. "
                "Pass `force=True` to replace it, or choose another `output`."
            )
        if self._is_original(task, is_ours=found is not None):
            raise VqtokError(
                f"{task.path}: is the original of these tokens, which is never overwritten. "
                "Change `output`."
            )
        check_output(task.path, force=force, inputs=[Path(task.place)])
        return Action.REPLACE

    def _tasks(self) -> Iterator[DecodeTask]:
        for stored in self._found():
            decoder, offset = self._decoder_for(stored), self.options.offset
            size = stored.size(decoder.tokenizer.stride)
            try:
                check_pixels(stored.place, *size, self.options.max_pixels)
                decoder.tokenizer.check_size(stored.place, *size)
                if stored.origin:
                    decoder.tokenizer.check_origin(
                        stored.place, stored.origin, name_of(decoder.info)
                    )
                if not stored.info:
                    check_values(
                        stored.place, stored.grids, decoder.info.config.codebook_size, offset
                    )
                check_picture_format(self._path(stored, 0), *size)
            except VqtokError as error:
                self.failed[str(error)] = None
                continue
            for number, grid in enumerate(stored.batch):
                path = self._path(stored, number)
                indices = np.array(grid, np.int64) - offset
                is_known = stored.origin and stored.origin.source.sha256
                yield DecodeTask(decoder, size, indices, path, stored.place, not is_known)

    def _decoder_for(self, stored: StoredTokens) -> DecodingModel:
        model = self._models.model_for(stored)
        if model not in self.decoders:
            tokenizer = load(model, self._device, precision=self._precision)
            realism = tokenizer.realism_for(self._realism)
            self.decoders[model] = DecodingModel(
                tokenizer, tokenizer.info, realism, tokenizer.decoding_precision(realism)
            )
        return self.decoders[model]

    def _found(self) -> Iterator[StoredTokens]:
        self.passed_over.clear()
        for stored in find_tokens(self.paths, self.options, self.passed_over):
            if isinstance(stored, VqtokError):
                self.failed[str(stored)] = None
            else:
                yield stored

    def _path(self, stored: StoredTokens, number: int) -> Path:
        file, folder, suffix = self.target
        if file:
            return file
        if stored.pack and not is_safe_name(stored.name):
            raise VqtokError(f"{stored.place}: its name leaves the output folder. Repack it.")
        name = stored.name if folder else stored.place
        # a.npy and a.safetensors keep their extensions, and so does a.npy.npy beside them.
        stem = stem_of(stored.name).casefold()
        if self._stems[hash(stem)] == 1 and self._stems[hash(stem_of(stem))] < 2:
            name = stem_of(name)
        elif self._spellings.get(hash(stored.name.casefold()), hash(stored.name)) != hash(
            stored.name
        ):
            # Some disks take A.png and a.png for one file.
            name += "-" + hashlib.sha256(os.fsencode(stored.name)).hexdigest()[:8]
        base, mark = (os.path.join(folder, name), "") if folder else (name, ".decoded")
        if stored.grids.ndim == 2:
            return Path(fitted(base, mark + suffix))
        if stored.pack:
            return Path(fitted(base, f".view{number}{suffix}"))
        alone = folder if len(self.paths) == 1 and self.paths[0].is_file() else None
        return Path(alone or fitted(base, mark), f"{number:06}{suffix}")

    def _is_original(self, task: DecodeTask, *, is_ours: bool) -> bool:
        if not os.path.isfile(task.path):
            return False
        with reading(task.path), open(task.path, "rb") as file:
            if hash(hashlib.file_digest(file, "sha256").hexdigest()) in self._originals:
                return True
        if is_ours or not task.is_anonymous:
            return False
        for size in (None, task.size[::-1]):  # as it is, or as --size would have made it
            with suppress(VqtokError):
                grid = task.decoder.tokenizer.encode(task.path, size=size).grid
                if grid.shape == task.grid.shape and (grid == task.grid).mean() > _ORIGINAL_SHARE:
                    return True
        return False
