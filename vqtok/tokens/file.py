"""Token grids, and the .npy and .safetensors files that hold them."""

import io
import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vqtok.errors import UsageError, VqtokError, damaged, reading
from vqtok.images.arrays import is_surely_pictures
from vqtok.limits import MAX_PIXELS, check_pixels
from vqtok.storage.atomic import check_output, fitted, write_bytes
from vqtok.storage.npy import read_header
from vqtok.storage.records import (
    INTEGER_DTYPES,
    locate_tensors,
    open_safetensors,
    safetensors_bytes,
)
from vqtok.tokens.info import TokenInfo

TOKEN_SUFFIXES = (".npy", ".safetensors")
_SMALLEST_STRIDE = 4
# A row this long, or any longer square, is more likely a whole picture than one line of it.
_SHORTEST_SEQUENCE = 256
_MOST_METADATA_BYTES = 32 << 20


@dataclass(frozen=True, eq=False)
class Tokens:
    """An (h, w) int64 grid. `info` is None for a bare grid, which names no model."""

    grid: np.ndarray
    info: TokenInfo | None = None

    def __post_init__(self) -> None:
        # In the stored uint16, adding a vocabulary's offset would wrap around.
        grid = np.asarray(self.grid)
        is_whole = grid.dtype.kind in "iu"
        object.__setattr__(self, "grid", grid.astype(np.int64, copy=False) if is_whole else grid)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.grid, dtype=dtype, copy=copy)

    def save(
        self, path: str | os.PathLike[str], *, bare: bool = False, force: bool = False
    ) -> None:
        """Write the format that the extension names. `bare` leaves the metadata out."""
        path, grid = Path(path), self.grid
        check_token_suffix(path)
        check_output(path, force=force)
        check_integers(path, grid)
        if self.info:
            check_grid(path, grid, self.info)
            grid = grid.astype(token_dtype(self.info.codebook_size))
        elif grid.min() >= 0 and grid.max() < 1 << 32:
            grid = grid.astype(token_dtype(int(grid.max()) + 1))
        write_tokens(path, grid, None if bare else self.info, replace=force)


def write_tokens(path: Path, grid: np.ndarray, info: TokenInfo | None, *, replace: bool) -> None:
    if path.suffix.lower() == ".safetensors":
        write_bytes(path, safetensors_bytes({"tokens": grid}, info), replace=replace)
        return
    file = io.BytesIO()
    np.save(file, np.ascontiguousarray(grid), allow_pickle=False)
    if info:
        np.save(file, np.frombuffer(info.to_json().encode(), np.uint8))
    write_bytes(path, file.getvalue(), replace=replace)


def check_grid(
    name: object, grid: np.ndarray, info: TokenInfo, max_pixels: int | None = None
) -> None:
    """Refuse a grid that disagrees with its own metadata."""
    if grid.shape != info.grid_shape:
        raise VqtokError(
            f"{name}: the metadata describes a grid of shape {info.grid_shape}, but it "
            f"has {grid.shape}. Encode it again, or decode the bare grid with `model`."
        )
    if max_pixels:
        check_pixels(name, info.width, info.height, max_pixels)
    check_values(name, grid, info.codebook_size)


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


def check_values(name: object, grids: np.ndarray, codebook_size: int, offset: int = 0) -> None:
    """Refuse (..., h, w) tokens that are not indices into the codebook, plus `offset`."""
    check_integers(name, grids)
    end = offset + codebook_size
    if int(grids.min()) >= offset and int(grids.max()) < end:
        return
    batch = grids.reshape(-1, *grids.shape[-2:])
    where = np.unravel_index(((batch < offset) | (batch >= end)).argmax(), batch.shape)
    raise VqtokError(
        f"{name}: sample {where[0]}, row {where[1]}, column {where[2]} holds {batch[where]}, "
        f"outside {offset}..{end - 1}. Remove special tokens, or check `offset` and the model."
    )


def load_tokens(path: str | os.PathLike[str], *, max_pixels: int = MAX_PIXELS) -> Tokens:
    """Read one grid from a .npy or .safetensors file."""
    array, info = read_token_file(Path(path), max_pixels)
    if array.ndim != 2:
        raise VqtokError(f"{path}: has shape {array.shape}, not (h, w). Use decode_files for it.")
    _check_size(path, array, max_pixels)
    return Tokens(np.array(array), info)


def read_token_file(path: Path, max_pixels: int | None) -> tuple[np.ndarray, TokenInfo | None]:
    """Integers of any shape, or one grid that agrees with its metadata."""
    if path.suffix.lower() not in TOKEN_SUFFIXES:
        raise VqtokError(
            f"{path}: not a token file. Give a .npy or .safetensors file; images go to encode."
        )
    array, info = _read_npy(path) if path.suffix.lower() == ".npy" else _read_safetensors(path)
    check_integers(path, array)
    if info:
        check_grid(path, array, info, max_pixels)
    return array, info


def as_grids(
    name: object, array: np.ndarray, shape: tuple[int, int] | None, max_pixels: int
) -> np.ndarray:
    """A bare array as one (h, w) grid or an (N, h, w) batch. `shape` folds flat sequences."""
    length = array.shape[-1] if array.ndim else 0
    if shape and array.shape[-2:] != shape:
        if length != math.prod(shape):
            raise VqtokError(
                f"{name}: shape {array.shape} does not fold into {shape[0]}x{shape[1]} grids of "
                f"{math.prod(shape):,} tokens. Correct `shape`, or remove start and end tokens."
            )
        array = array.reshape(*array.shape[:-1], *shape)
    elif is_surely_pictures(array) and not shape:
        raise VqtokError(
            f"{name}: a uint8 array of shape {array.shape} looks like an image. Give it to encode; "
            "if these are tokens, save them as int64."
        )
    elif array.ndim < 2:
        raise VqtokError(
            f"{name}: shape {array.shape} is a flat sequence. Give the rows and columns as `shape`."
        )
    _check_size(name, array, max_pixels)
    side = math.isqrt(length)
    if not shape and length >= _SHORTEST_SEQUENCE and side**2 == length:
        raise UsageError(
            f"{name}: each row of shape {array.shape} could be a whole picture. Pass "
            f"`shape={side, side}` if it is, or `shape={array.shape[-2], length}` for wide grids."
        )
    return array if array.ndim == 2 else array.reshape(-1, *array.shape[-2:])


def sidecar_path(path: Path) -> Path:
    """Where a token folder keeps a bare grid's metadata."""
    return path.with_name(fitted(f".{path.name}", ".json"))


def read_sidecar(path: Path) -> TokenInfo | None:
    sidecar = sidecar_path(path)
    if not os.path.exists(sidecar):
        return None
    with reading(sidecar):
        return TokenInfo.from_json(sidecar.read_bytes(), sidecar)


def _check_size(name: object, grids: np.ndarray, max_pixels: int) -> None:
    rows, columns = grids.shape[-2:]
    check_pixels(name, columns * _SMALLEST_STRIDE, rows * _SMALLEST_STRIDE, max_pixels)


def _read_npy(path: Path) -> tuple[np.ndarray, TokenInfo | None]:
    with reading(path), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        place, info = read_header(file, size, path), None
        if place.end < size:
            file.seek(place.end)
            trailer = file.read(_MOST_METADATA_BYTES)
            if not trailer.startswith(np.lib.format.MAGIC_PREFIX):
                raise damaged(path, "what follows the grid is not vqtok metadata")
            info = TokenInfo.from_json(
                trailer[10 + int.from_bytes(trailer[8:10], "little") :], path
            )
    return place.load(path), info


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
    return locate_tensors(path)["tokens" if "tokens" in integers else integers[0]].load(path), info
