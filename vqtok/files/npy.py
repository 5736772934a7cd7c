"""Opening .npy files without unpickling or loading them, and telling which hold images."""

from pathlib import Path

import numpy as np

from vqtok.errors import VqtokError, cause_of, reading


def open_array(path: Path) -> np.memmap:
    """Memory-map the first array of a .npy file, so that its shape is known before it is read."""
    with reading(path), path.open("rb") as file:
        header = file.read(256)
    if not header:
        raise VqtokError(f"{path}: the file is empty. Copy or write it again.")
    if header.startswith(b"\x80") or b"'|O'" in header:
        raise VqtokError(
            f"{path}: holds pickled Python objects, which are unsafe to load. "
            "Save a plain integer array with numpy.save."
        )
    if not header.startswith(np.lib.format.MAGIC_PREFIX):
        raise VqtokError(f"{path}: not a .npy file. Save the array with numpy.save.")
    try:
        with np.errstate(over="ignore"):
            return np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # the header is parsed as Python, which fails in many ways
        raise VqtokError(
            f"{path}: the array is truncated or damaged ({cause_of(error)}). "
            "Copy or write it again."
        ) from error


def check_image_array(name: object, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Accept one grey, RGB or RGBA image, and refuse whatever would need a guess."""
    if dtype != np.uint8:
        raise VqtokError(
            f"{name}: image arrays must be uint8, since {dtype} has no agreed range. "
            "Scale it to 0..255 and convert it; tokens go to decode."
        )
    if not (len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))):
        raise VqtokError(
            f"{name}: an image of shape {shape} is ambiguous. Put 1, 3 or 4 channels last: "
            "(H, W, C), or (N, H, W, C) for many images in a .npy file."
        )
    if 0 in shape:
        raise VqtokError(f"{name}: has no pixels. The smallest image is 1x1.")
