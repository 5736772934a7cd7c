"""Finding the array in a .npy file from its header, without unpickling or loading anything."""

import math
import os
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np

from vqtok.errors import VqtokError, cause_of, reading

_MAPPED_BYTES = 1 << 20


class ArrayPlace(NamedTuple):
    """An array within a file."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    order: Literal["C", "F"] = "C"

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def load(self, path: str | Path) -> np.ndarray:
        """A large array is mapped, not read."""
        with reading(path):
            if self.end - self.offset > _MAPPED_BYTES:
                return np.memmap(path, self.dtype, "r", self.offset, self.shape, self.order)
            with open(path, "rb") as file:
                return self.read(file)

    def read(self, file: IO[bytes]) -> np.ndarray:
        if self.end == self.offset:
            return np.empty(0, self.dtype)
        file.seek(self.offset)
        data = file.read(self.end - self.offset)
        if len(data) < self.end - self.offset:
            raise OSError("it has become shorter")
        return np.frombuffer(data, self.dtype).reshape(self.shape, order=self.order)


def locate_array(path: str | Path) -> ArrayPlace:
    with reading(path), open(path, "rb") as file:
        return read_header(file, os.fstat(file.fileno()).st_size, path)


def read_header(file: IO[bytes], size: int, name: object) -> ArrayPlace:
    """Of the array at the file's position. `size` is the whole file's."""
    magic = file.read(np.lib.format.MAGIC_LEN)
    if not magic:
        raise VqtokError(f"{name}: the file is empty. Copy or write it again.")
    if magic.startswith(b"\x80"):
        raise _pickled(name)
    if not magic.startswith(np.lib.format.MAGIC_PREFIX):
        raise VqtokError(f"{name}: not a .npy file. Save the array with numpy.save.")
    formats = np.lib.format
    parse = formats.read_array_header_1_0 if magic[6:7] == b"\1" else formats.read_array_header_2_0
    try:
        shape, is_fortran, dtype = parse(file)
        place = ArrayPlace(file.tell(), shape, dtype, "F" if is_fortran else "C")
        if not dtype.hasobject and (min(shape, default=0) < 0 or place.end > size):
            raise ValueError("it is shorter than its header says")
    except Exception as error:  # the header is parsed as Python, which fails in many ways
        raise VqtokError(
            f"{name}: the array is truncated or damaged ({cause_of(error)}). "
            "Copy or write it again."
        ) from error
    if dtype.hasobject:
        raise _pickled(name)
    return place


def _pickled(name: object) -> VqtokError:
    return VqtokError(
        f"{name}: holds pickled Python objects, which are unsafe to load. "
        "Save a plain integer array with numpy.save."
    )
