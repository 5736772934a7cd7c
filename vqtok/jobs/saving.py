"""Writing pictures in worker processes, while the network makes the next ones."""

from collections import deque
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from vqtok.images.write import Stamp, write_picture
from vqtok.runtime.workers import Submitted, Workers
from vqtok.storage.atomic import UnusableName

_CHUNK_PIXELS = 1 << 19
_CHUNK_PICTURES = 64
# A larger picture is written before the next is decoded, so only one is in memory.
_OVERLAPPED_PIXELS = 1 << 24


class _Write(NamedTuple):
    path: Path
    pixels: np.ndarray
    stamp: Stamp
    replace: bool


class Saver:
    """Leaving its context waits for every write. Names that cannot be used go to `failed`."""

    def __init__(self, workers: int | None) -> None:
        self.failed: list[str] = []
        self._pool = Workers(workers, preload=__name__)
        self._chunk: list[_Write] = []
        self._pending: deque[tuple[Path, Submitted[list[str]]]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._pool:
            if kind is None:
                self._submit()
                self._settle(0)

    def save(self, path: Path, pixels: np.ndarray, stamp: Stamp, *, replace: bool) -> None:
        write = _Write(path, pixels, stamp, replace)
        if pixels.size > 3 * _OVERLAPPED_PIXELS:
            self.failed += _write_all([write])
            return
        self._chunk.append(write)
        if len(self._chunk) >= min(_CHUNK_PICTURES, 3 * _CHUNK_PIXELS // pixels.size):
            self._submit()
            self._settle(self._pool.backlog)

    def _submit(self) -> None:
        if self._chunk:
            self._pending.append((self._chunk[0].path, self._pool.submit(_write_all, self._chunk)))
            self._chunk = []

    def _settle(self, most: int) -> None:
        while len(self._pending) > most:
            path, task = self._pending.popleft()
            self.failed += self._pool.result(task, path)


def _write_all(writes: list[_Write]) -> list[str]:
    failed = []
    for path, pixels, stamp, replace in writes:
        try:
            write_picture(path, pixels, stamp, replace=replace)
        except UnusableName as error:
            failed.append(str(error))
    return failed
