"""Passing a task and its result through a file in memory, several times as fast as by a pipe.

Linux's memory files have no name to leak and no /dev/shm quota to exceed. Elsewhere, the pipe does.
"""

import mmap
import os
import pickle
import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

_MOST_TRAYS = 200  # each takes two file descriptors


class Served(NamedTuple):
    pickled: bytes
    places: list[slice]  # of its arrays on the tray


class Trays:
    """Arrays are used where they lie. A tray is free again when the last of them is dropped."""

    def __init__(self) -> None:
        self._free: list[int] = []
        self._memory: dict[int, mmap.mmap | None] = {}

    def lay(self, function: Callable[..., Any], *arguments: Any) -> int | None:
        """A tray with this call on it, if one can be had."""
        if (tray := self._take()) is not None:
            with suppress(OSError), open(tray, "r+b", closefd=False) as file:
                file.seek(0)
                pickle.dump((function, arguments), file, 5)
                file.flush()
                return tray
            self._free.append(tray)
        return None

    def _take(self) -> int | None:
        if self._free:
            return self._free.pop()
        if len(self._memory) == _MOST_TRAYS:
            return None
        try:
            tray = os.memfd_create("vqtok")
        except (AttributeError, OSError):
            return None
        self._memory[tray] = None
        return tray

    def collect(self, tray: int, served: Served) -> Any:
        if not served.places:
            self._free.append(tray)
            return pickle.loads(served.pickled)
        memory = self._memory[tray]
        if memory is None or len(memory) < served.places[-1].stop:
            memory = self._memory[tray] = mmap.mmap(tray, 0)
        whole = np.frombuffer(memory, np.uint8)
        weakref.finalize(whole, self._free.append, tray)
        return pickle.loads(served.pickled, buffers=[whole.data[p] for p in served.places])

    def close(self) -> None:
        while self._memory:
            os.close(self._memory.popitem()[0])


def serve(parent: int, tray: int) -> Served:
    """In a worker: the result of the call on the parent's tray, with its arrays in its place."""
    path, buffers = f"/proc/{parent}/fd/{tray}", list[pickle.PickleBuffer]()
    with open(path, "rb") as file:
        function, arguments = pickle.load(file)
    result = function(*arguments)
    pickled = pickle.dumps(result, 5, buffer_callback=buffers.append)
    try:
        with open(path, "r+b") as file:
            ends = list(accumulate((file.write(buffer.raw()) for buffer in buffers), initial=0))
        return Served(pickled, [slice(*span) for span in pairwise(ends)])
    except OSError:  # memory files count towards a limit on the size of files
        return Served(pickle.dumps(result, 5), [])
