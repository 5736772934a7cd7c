"""A uint8 .npy array: one image, or a stack of them."""

import math
from collections.abc import Iterator

import numpy as np

from vqtok.files.npy import ArrayPlace, locate_array
from vqtok.images.read import check_image_array
from vqtok.sources.sample import Content, Context, Pixels, Sample


def samples(path: str, context: Context) -> Iterator[Sample]:
    """The rows of an (N, H, W, C) array."""
    place = locate_array(path)
    shape = place.shape[1:]
    check_image_array(path, shape, place.dtype)
    # The rows of a Fortran array are scattered through the file.
    whole = place.load(path) if place.order == "F" else None
    for row in range(place.shape[0]):
        content: Content
        if whole is None:
            start = place.offset + row * math.prod(shape)
            content = Pixels(path, ArrayPlace(start, shape, place.dtype))
        else:
            content = np.ascontiguousarray(whole[row])
        name = f"{context.prefix}{row:06}"
        yield Sample(
            name,
            f"{path}[{row}]",
            content,
            label=context.position.label,
            split=context.position.split,
        )


def is_meant_as_pictures(place: ArrayPlace) -> bool:
    """Token grids, label vectors and embeddings often lie beside the images."""
    if len(place.shape) < 2:
        return False
    has_channels = len(place.shape) > 3 or (len(place.shape) == 3 and place.shape[2] in (1, 3, 4))
    is_tokens = place.dtype.kind in "iu" and len(place.shape) < 4
    return place.dtype == np.uint8 or (has_channels and not is_tokens)
