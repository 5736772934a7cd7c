"""Which arrays are pictures. Token grids, labels and embeddings often lie beside them."""

from typing import Protocol

import numpy as np

from vqtok.errors import VqtokError


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


def has_channels(array: Shaped) -> bool:
    """Whether it is shaped as one picture with its channels last."""
    return len(array.shape) == 3 and array.shape[2] in (1, 3, 4)


def is_surely_pictures(array: Shaped) -> bool:
    """Then no command takes it for tokens."""
    is_shaped = has_channels(array) or len(array.shape) > 3
    return is_shaped and (array.dtype == np.uint8 or array.dtype.kind == "f")


def is_meant_as_pictures(array: Shaped) -> bool:
    """Among images, any uint8 array is, unless it is a mere list as labels are."""
    is_list = len(array.shape) < 2 or (len(array.shape) == 2 and 1 in array.shape)
    is_bytes = array.dtype == np.uint8 and not is_list
    return is_bytes or is_surely_pictures(array) or len(array.shape) > 3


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
