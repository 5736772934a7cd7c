"""Many pictures on one."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from vqtok.errors import UsageError

_GAP = 4


def sheet_size(count: int, width: int, height: int, columns: int | None = None) -> tuple[int, int]:
    """(width, height) of a sheet of cells, which is about square unless `columns` is given."""
    columns = min(count, columns or math.ceil(math.sqrt(count)))
    return columns * (width + _GAP) + _GAP, -(-count // columns) * (height + _GAP) + _GAP


def draw_sheet(
    pictures: Iterable[np.ndarray], count: int, width: int, height: int, columns: int | None = None
) -> np.ndarray:
    """`count` pictures of at most width × height, row by row, on white."""
    sheet = np.full((*sheet_size(count, width, height, columns)[::-1], 3), 255, np.uint8)
    for index, pixels in enumerate(pictures):
        row, column = divmod(index, sheet.shape[1] // (width + _GAP))
        top, left = _GAP + row * (height + _GAP), _GAP + column * (width + _GAP)
        sheet[top : top + len(pixels), left : left + pixels.shape[1]] = pixels
    return sheet


def contact_sheet(pixels: Any, columns: int | None = None) -> Image.Image:
    """What `decode_batch` gives, (N, 3, H, W) uint8, as one picture that is filled row by row."""
    batch = np.asarray(pixels.cpu() if hasattr(pixels, "cpu") else pixels)
    if batch.dtype != np.uint8 or batch.ndim != 4 or batch.shape[1] != 3 or not batch.size:
        raise UsageError(
            f"contact_sheet takes (N, 3, H, W) uint8, not {batch.dtype} of shape {batch.shape}."
        )
    if columns is not None and columns < 1:
        raise UsageError("A sheet has at least one column.")
    count, _, height, width = batch.shape
    return Image.fromarray(draw_sheet(batch.transpose(0, 2, 3, 1), count, width, height, columns))
