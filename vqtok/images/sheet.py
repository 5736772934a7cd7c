"""Many pictures on one."""

import math
from collections.abc import Iterable

import numpy as np

_GAP = 4


def sheet_size(count: int, width: int, height: int, columns: int | None = None) -> tuple[int, int]:
    """(width, height) of a sheet of cells, which is about square unless `columns` is given."""
    columns = min(count, columns or math.ceil(math.sqrt(count)))
    return columns * (width + _GAP) + _GAP, -(-count // columns) * (height + _GAP) + _GAP


def contact_sheet(
    pictures: Iterable[np.ndarray], count: int, width: int, height: int, columns: int | None = None
) -> np.ndarray:
    """`count` pictures of at most width × height, row by row, on white."""
    sheet = np.full((*sheet_size(count, width, height, columns)[::-1], 3), 255, np.uint8)
    for index, pixels in enumerate(pictures):
        row, column = divmod(index, sheet.shape[1] // (width + _GAP))
        top, left = _GAP + row * (height + _GAP), _GAP + column * (width + _GAP)
        sheet[top : top + len(pixels), left : left + pixels.shape[1]] = pixels
    return sheet
