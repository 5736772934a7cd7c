"""Token grids, and the .npy and .safetensors files that hold them."""

import io
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field, StrictInt

from vqtok.errors import UsageError, VqtokError, reading
from vqtok.files.atomic import check_output, write_bytes
from vqtok.files.npy import open_array
from vqtok.files.records import (
    INTEGER_DTYPES,
    Part,
    Record,
    damaged,
    map_tensors,
    open_safetensors,
    safetensors_bytes,
)
from vqtok.images.read import ReadOptions
from vqtok.limits import MAX_PIXELS, check_pixels
from vqtok.models.config import CodebookSize, Stride

TOKEN_SUFFIXES = (".npy", ".safetensors")
_SMALLEST_STRIDE = 4

Positive = Annotated[StrictInt, Field(ge=1)]


class Preprocessing(Part):
    resize: Positive | None = None
    crop: Literal["centre"] | None = None
    background: str = "#ffffff"
    frame: Positive = 1

    @classmethod
    def of(cls, options: ReadOptions) -> "Preprocessing":
        crop: Literal["centre"] | None = "centre" if options.size else None
        return cls(
            resize=options.size, crop=crop, background=options.background, frame=options.frame
        )


class Source(Part):
    name: str | None = None
    width: Positive
    height: Positive
    frames: Positive = 1
    sha256: str


class ModelName(Part):
    name: str
    fingerprint: str

    def __str__(self) -> str:
        return f"{self.name} ({self.fingerprint[:12]})"


class TokenInfo(Record):
    """`width` and `height` are those of the picture encoded, which `decode` returns."""

    KIND: ClassVar[str] = "tokens"

    width: Positive
    height: Positive
    stride: Stride
    codebook_size: CodebookSize
    model: ModelName
    source: Source
    preprocessing: Preprocessing
    texts: dict[str, str] = Field(default_factory=dict)

    @property
    def grid_shape(self) -> tuple[int, int]:
        return -(-self.height // self.stride), -(-self.width // self.stride)


@dataclass(frozen=True, eq=False)
class Tokens:
    """An (h, w) integer grid. `info` is None for a bare grid, which names no model."""

    grid: np.ndarray
    info: TokenInfo | None = None

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.grid, dtype=dtype, copy=copy)

    def save(
        self, path: str | os.PathLike[str], *, bare: bool = False, force: bool = False
    ) -> None:
        """Write the format that the extension names. `bare` leaves the metadata out."""
        path = Path(path)
        check_token_suffix(path)
        check_output(path, force=force)
        grid = self.grid
        if self.info:
            self.check(path)
            grid = grid.astype(token_dtype(self.info.codebook_size))
        info = None if bare else self.info
        if path.suffix.lower() == ".safetensors":
            write_bytes(path, safetensors_bytes({"tokens": grid}, info))
            return
        file = io.BytesIO()
        np.save(file, np.ascontiguousarray(grid), allow_pickle=False)
        if info:
            np.save(file, np.frombuffer(info.to_json().encode(), np.uint8))
        write_bytes(path, file.getvalue())

    def check(self, name: object, max_pixels: int | None = None) -> None:
        """Refuse a grid that disagrees with its own metadata."""
        if self.info is None:
            return
        if self.grid.shape != self.info.grid_shape:
            raise VqtokError(
                f"{name}: the metadata describes a grid of shape {self.info.grid_shape}, but it "
                f"has {self.grid.shape}. Encode it again, or decode the bare grid with -m."
            )
        if max_pixels:
            check_pixels(name, self.info.width, self.info.height, max_pixels)
        check_values(name, self.grid, self.info.codebook_size)


def token_dtype(codebook_size: int) -> np.dtype:
    return np.dtype("<u2" if codebook_size <= 1 << 16 else "<u4")


def check_token_suffix(path: Path) -> None:
    if path.suffix.lower() not in TOKEN_SUFFIXES:
        raise UsageError(
            f"{path}: tokens are written as .npy or .safetensors. "
            "Use one of those, or end a folder's name with /."
        )


def check_integers(name: object, array: np.ndarray) -> None:
    if array.dtype.kind not in "iu":
        raise _not_integers(name, array.dtype)
    if array.size == 0:
        raise VqtokError(f"{name}: holds no tokens (shape {array.shape}). A grid is at least 1x1.")


def _not_integers(name: object, dtype: object) -> VqtokError:
    return VqtokError(
        f"{name}: tokens are whole numbers, but these are {dtype}. Save them as an integer type."
    )


def check_values(name: object, grids: np.ndarray, codebook_size: int) -> None:
    """Refuse (h, w) or (N, h, w) tokens that are not indices into the codebook."""
    check_integers(name, grids)
    if int(grids.min()) >= 0 and int(grids.max()) < codebook_size:
        return
    batch = grids.reshape(-1, *grids.shape[-2:])
    where = np.unravel_index(((batch < 0) | (batch >= codebook_size)).argmax(), batch.shape)
    raise VqtokError(
        f"{name}: sample {where[0]}, row {where[1]}, column {where[2]} holds {batch[where]}, "
        f"outside 0..{codebook_size - 1}. Remove special tokens or offsets, or check the model."
    )


def load_tokens(path: str | os.PathLike[str], *, max_pixels: int = MAX_PIXELS) -> Tokens:
    """Read one grid from a .npy or .safetensors file."""
    array, info = read_token_array(Path(path), max_pixels=max_pixels)
    if array.ndim != 2:
        raise VqtokError(f"{path}: holds {len(array)} grids, not one. Use decode_files for it.")
    return Tokens(np.array(array), info)


def read_token_array(
    path: Path, shape: tuple[int, int] | None = None, max_pixels: int = MAX_PIXELS
) -> tuple[np.ndarray, TokenInfo | None]:
    """A memory-mapped (h, w) grid or (N, h, w) batch. `shape` folds flat sequences."""
    if path.suffix.lower() not in TOKEN_SUFFIXES:
        raise VqtokError(
            f"{path}: not a token file. Give a .npy or .safetensors file; images go to encode."
        )
    array, info = _read_npy(path) if path.suffix.lower() == ".npy" else _read_safetensors(path)
    check_integers(path, array)
    if info:
        Tokens(array, info).check(path, max_pixels)
        if shape and shape != array.shape:
            raise VqtokError(f"{path}: records its own shape, {array.shape}. Leave --shape out.")
        return array, info
    if shape and array.shape[-2:] != shape:
        if array.ndim not in (1, 2) or array.shape[-1] != math.prod(shape):
            raise VqtokError(
                f"{path}: shape {array.shape} does not fold into {shape[0]}x{shape[1]} grids of "
                f"{math.prod(shape):,} tokens. Correct --shape, or remove start and end tokens."
            )
        array = array.reshape(*array.shape[:-1], *shape)
    if array.ndim == 4 and array.dtype == np.uint8:
        raise VqtokError(f"{path}: holds uint8 images of shape {array.shape}. Give it to encode.")
    if array.ndim not in (2, 3):
        raise VqtokError(
            f"{path}: shape {array.shape} is neither a grid (h, w) nor a batch (N, h, w). "
            "For a flat sequence, pass --shape HxW."
        )
    rows, columns = array.shape[-2:]
    check_pixels(path, columns * _SMALLEST_STRIDE, rows * _SMALLEST_STRIDE, max_pixels)
    return array, None


def _read_npy(path: Path) -> tuple[np.ndarray, TokenInfo | None]:
    array = open_array(path)
    with reading(path), path.open("rb") as file:
        file.seek(array.offset + array.nbytes)
        if not file.peek(1):
            return array, None
        try:
            np.lib.format.read_magic(file)
            np.lib.format.read_array_header_1_0(file)
        except Exception:  # the header is parsed as Python, which fails in many ways
            raise damaged(path, "what follows the grid is not vqtok metadata") from None
        return array, TokenInfo.from_json(file.read(32 << 20), path)


def _read_safetensors(path: Path) -> tuple[np.ndarray, TokenInfo | None]:
    with open_safetensors(path) as (file, metadata):
        info = None if metadata is None else TokenInfo.from_json(metadata, path)
        names = file.keys()
        dtypes = {name: file.get_slice(name).get_dtype() for name in names}
        integers = [name for name in names if dtypes[name] in INTEGER_DTYPES]
        if len(names) == 1 and not integers:
            raise _not_integers(path, dtypes[names[0]])
        if "tokens" not in integers and len(integers) != 1:
            raise VqtokError(
                f"{path}: holds {len(integers)} integer tensors. "
                "Keep exactly one, or name the grid 'tokens'."
            )
        return map_tensors(path, ["tokens" if "tokens" in integers else integers[0]])[0], info
