"""Token files, folders and packs to pictures. Everything is checked before anything is written."""

import hashlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from vqtok.distributed import process_group
from vqtok.errors import VqtokError
from vqtok.files.atomic import check_output
from vqtok.images.read import IMAGE_SUFFIXES
from vqtok.images.write import check_picture_format, read_stamp, write_picture
from vqtok.jobs.pipeline import stack
from vqtok.jobs.targets import decode_target
from vqtok.limits import MAX_PIXELS
from vqtok.models.catalog import ModelSpec, TokenModels
from vqtok.nn.ranks import rank, wait_for_ranks, world_size
from vqtok.prefetch import worker_count
from vqtok.sources.sample import FileSource, is_safe_name, stem_of
from vqtok.sources.scan import Inputs, PathLike, input_paths
from vqtok.tokenizer import Tokenizer, load
from vqtok.tokens.file import check_values
from vqtok.tokens.stored import StoredTokens, find_tokens

_LARGEST_BATCH = 256
# A larger picture is written before the next is decoded, so only one is in memory.
_OVERLAPPED_PIXELS = 1 << 24


@dataclass(frozen=True)
class DecodeResult:
    output: Path | None  # None when several pictures were written beside their tokens
    models: list[str]
    images: int
    decoded: int
    unchanged: int
    seconds: float
    size: tuple[int, int] | None  # (width, height) of a single picture
    failed: list[str]


class _Task(NamedTuple):
    tokenizer: Tokenizer
    size: tuple[int, int]
    grid: np.ndarray
    path: Path
    label: str
    source_sha256: str | None

    @property
    def stamp(self) -> str:
        tokens = hashlib.sha256(str(self.size).encode() + self.grid.astype("<u4").tobytes())
        return f"vqtok {self.tokenizer.info.weights_sha256[:16]} {tokens.hexdigest()[:16]}"


def decode_files(
    inputs: Inputs,
    output: PathLike | None = None,
    *,
    model: ModelSpec | None = None,
    format: str | None = None,
    shape: tuple[int, int] | None = None,
    max_pixels: int = MAX_PIXELS,
    force: bool = False,
    device: str = "auto",
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> DecodeResult:
    """What `vqtok decode` does. With no `model`, tokens find theirs by fingerprint."""
    plan = _Plan(input_paths(inputs), output, format, shape, max_pixels, model, device)
    began = time.monotonic()
    with process_group(torch.device("cpu")):
        wanted = bytearray()
        last = None
        for last in plan.tasks():
            wanted.append(force or not plan.is_done(last))
            if wanted[-1]:
                _refuse_to_replace_source(last)
                check_output(last.path, force=force, inputs=[Path(last.label)])
        wait_for_ranks()
        todo = (task for task, flag in zip(plan.tasks(), wanted, strict=True) if flag)
        mine = (task for number, task in enumerate(todo) if number % world_size() == rank())
        total = sum(wanted)
        _decode(mine, lambda done: on_progress(min(total, done * world_size()), total))
        wait_for_ranks()
    failed = list(plan.failed)
    if last is None and len(failed) == 1:
        raise VqtokError(failed[0])
    single = last if len(wanted) == 1 and not plan.folder else None
    return DecodeResult(
        output=single.path if single else plan.folder,
        models=sorted({tokenizer.name for tokenizer in plan.tokenizers.values()}),
        images=len(wanted),
        decoded=total,
        unchanged=len(wanted) - total,
        seconds=time.monotonic() - began,
        size=single.size if single else None,
        failed=failed,
    )


class _Plan:
    """Which grid becomes which picture, by which model."""

    def __init__(
        self,
        paths: Sequence[Path],
        output: PathLike | None,
        format: str | None,
        shape: tuple[int, int] | None,
        max_pixels: int,
        model: ModelSpec | None,
        device: str,
    ) -> None:
        self.paths, self.shape, self.max_pixels, self.device = paths, shape, max_pixels, device
        self.models = TokenModels([] if model is None else [model])
        self.tokenizers: dict[Path, Tokenizer] = {}
        self.failed: dict[str, None] = {}
        self._stems: Counter[str] = Counter()
        batch = False
        for stored in self._found():
            self._stems[stem_of(stored.name).casefold()] += 1
            batch |= stored.grids.ndim == 3 and (len(stored.grids) > 1 or not _has_suffix(output))
        self.file, self.folder, self.suffix = decode_target(paths, output, format, batch=batch)
        if self.file:
            check_picture_format(self.file)

    def tasks(self) -> Iterator[_Task]:
        for stored in self._found():
            path = self.models.path_for(stored)
            if path not in self.tokenizers:
                self.tokenizers[path] = load(path, self.device)
            tokenizer = self.tokenizers[path]
            try:
                _refuse_pixels(stored)
                check_values(stored.label, stored.grids, tokenizer.codebook_size)
                size = tokenizer.decoded_size(next(stored.samples()), stored.label, self.max_pixels)
                check_picture_format(self._path(stored, 0), *size)
            except VqtokError as error:
                self.failed[str(error)] = None
                continue
            digest = stored.origin.source.sha256 if stored.origin else None
            for number, tokens in enumerate(stored.samples()):
                output = self._path(stored, number)
                yield _Task(tokenizer, size, tokens.grid, output, stored.label, digest)

    def is_done(self, task: _Task) -> bool:
        """A rerun into a folder passes over what the same model made from the same tokens."""
        stamp = read_stamp(task.path) if self.folder and os.path.exists(task.path) else None
        if stamp and stamp.startswith("vqtok ") and stamp != task.stamp:
            same_model = stamp.split()[1:2] == task.stamp.split()[1:2]
            other = "other tokens" if same_model else "another model"
            raise VqtokError(
                f"{task.path}: already exists, decoded with {other}. "
                "Pass --force to replace it, or choose another -o."
            )
        return stamp == task.stamp

    def _found(self) -> Iterator[StoredTokens]:
        for stored in find_tokens(self.paths, self.shape, self.max_pixels):
            if isinstance(stored, VqtokError):
                self.failed[str(stored)] = None
            else:
                yield stored

    def _path(self, stored: StoredTokens, number: int) -> Path:
        if self.file:
            return self.file
        if stored.pack and not is_safe_name(stored.name):
            raise VqtokError(f"{stored.label}: its name leaves the output folder. Repack it.")
        name = stored.name if self.folder else stored.label
        # a.npy and a.safetensors keep their extensions, and so does a.npy.npy beside them.
        stem = stem_of(stored.name).casefold()
        if self._stems[stem] == 1 and self._stems[stem_of(stem)] < 2:
            name = stem_of(name)
        base = self.folder / name if self.folder else Path(f"{name}.decoded")
        if stored.grids.ndim == 2:
            return Path(f"{base}{self.suffix}")
        alone = self.folder if len(self.paths) == 1 and self.paths[0].is_file() else None
        return (alone or base) / f"{number:06}{self.suffix}"


def _has_suffix(output: PathLike | None) -> bool:
    return output is not None and Path(output).suffix.lower() in IMAGE_SUFFIXES


def _refuse_to_replace_source(task: _Task) -> None:
    if os.path.isfile(task.path) and FileSource("", str(task.path)).digest() == task.source_sha256:
        raise VqtokError(
            f"{task.path}: is the original of {task.label}, which is never overwritten. Change -o."
        )


def _refuse_pixels(stored: StoredTokens) -> None:
    grids = stored.grids
    if grids.dtype == np.uint8 and grids.ndim == 3 and grids.shape[2] in (3, 4):
        raise VqtokError(
            f"{stored.label}: a uint8 array of shape {grids.shape} looks like an image. "
            "Give it to encode; if these are tokens, save them as int64."
        )


def _decode(tasks: Iterator[_Task], report: Callable[[int], None]) -> None:
    """Each batch is written on threads while the next one is decoded."""
    writes: list[Future[None]] = []
    done = 0

    def settle() -> None:
        nonlocal done
        while writes:
            writes.pop().result()
            done += 1
            report(done)

    with ThreadPoolExecutor(worker_count()) as pool:
        for batch in _batches(tasks):
            tokenizer, (width, height) = batch[0].tokenizer, batch[0].size
            pictures = tokenizer.decode_grids(stack([task.grid for task in batch]), width, height)
            settle()
            writes += [
                pool.submit(write_picture, task.path, pictures[index], task.stamp)
                for index, task in enumerate(batch)
            ]
            del pictures
            if width * height > _OVERLAPPED_PIXELS:
                settle()
        settle()


def _batches(tasks: Iterator[_Task]) -> Iterator[list[_Task]]:
    for (tokenizer, (width, height)), alike in groupby(tasks, lambda t: (t.tokenizer, t.size)):
        count = min(_LARGEST_BATCH, max(1, tokenizer.pass_pixels // (width * height)))
        # Copies, since each mapped file holds a descriptor.
        while batch := [task._replace(grid=task.grid.copy()) for task in islice(alike, count)]:
            yield batch
