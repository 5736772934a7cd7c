"""Passing a call and its result through shared memory, several times as fast as by a pipe.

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

_MOST_BUFFERS = 200  # each takes two file descriptors


class PickledResult(NamedTuple):
    pickled: bytes
    places: list[slice]  # of its arrays in the buffer


class SharedBuffers:
    """Arrays are used where they lie. A buffer is free again when the last of them is dropped."""

    def __init__(self) -> None:
        self._free: list[int] = []
        self._memory: dict[int, mmap.mmap | None] = {}

    def write_call(self, function: Callable[..., Any], *arguments: Any) -> int | None:
        """A buffer with this call in it, if one can be had."""
        if (buffer := self._take()) is not None:
            with suppress(OSError), open(buffer, "r+b", closefd=False) as file:
                file.seek(0)
                pickle.dump((function, arguments), file, 5)
                file.flush()
                return buffer
            self._free.append(buffer)
        return None

    def _take(self) -> int | None:
        if self._free:
            return self._free.pop()
        if len(self._memory) == _MOST_BUFFERS:
            return None
        try:
            buffer = os.memfd_create("vqtok")
        except (AttributeError, OSError):
            return None
        self._memory[buffer] = None
        return buffer

    def read_result(self, buffer: int, result: PickledResult) -> Any:
        if not result.places:
            self._free.append(buffer)
            return pickle.loads(result.pickled)
        memory = self._memory[buffer]
        if memory is None or len(memory) < result.places[-1].stop:
            memory = self._memory[buffer] = mmap.mmap(buffer, 0)
        whole = np.frombuffer(memory, np.uint8)
        weakref.finalize(whole, self._free.append, buffer)
        return pickle.loads(result.pickled, buffers=[whole.data[p] for p in result.places])

    def close(self) -> None:
        while self._memory:
            os.close(self._memory.popitem()[0])


def run_call(parent: int, buffer: int) -> PickledResult:
    """In a worker: the result of the call in the parent's buffer, with its arrays in its place."""
    path, arrays = f"/proc/{parent}/fd/{buffer}", list[pickle.PickleBuffer]()
    with open(path, "rb") as file:
        function, arguments = pickle.load(file)
    result = function(*arguments)
    pickled = pickle.dumps(result, 5, buffer_callback=arrays.append)
    try:
        with open(path, "r+b") as file:
            ends = list(accumulate((file.write(array.raw()) for array in arrays), initial=0))
        return PickledResult(pickled, [slice(*span) for span in pairwise(ends)])
    except OSError:  # memory files count towards a limit on the size of files
        return PickledResult(pickle.dumps(result, 5), [])
