"""Sizes, aspect buckets, crops and flips."""

import math
import random
from functools import cache

import numpy as np
from PIL import Image

from vqtok.images.options import ReadOptions

_FILTERS = {
    "lanczos": Image.Resampling.LANCZOS,
    "bicubic": Image.Resampling.BICUBIC,
    "bilinear": Image.Resampling.BILINEAR,
    "adm": Image.Resampling.BICUBIC,
}
_WIDEST_BUCKET = 4
# Without some zoom, every crop of a picture with the target's own shape would be the same.
_ZOOMS = (1.05, 1.25)
_STRIP_PIXELS = 1 << 22

Box = tuple[float, float, float, float]


def target_size(options: ReadOptions, width: int, height: int) -> tuple[int, int]:
    """(width, height) of the views of an upright picture."""
    if options.shape is None:
        return width, height
    rows, columns = options.shape
    if options.buckets:
        return min(buckets(rows), key=lambda b: abs(math.log(b[0] * height / (b[1] * width))))
    return columns, rows


@cache
def buckets(side: int) -> list[tuple[int, int]]:
    """Sizes of at most side² pixels. Their sides are multiples of every stride."""
    step = 16 * max(1, side // 256)
    shorts = [side, *range((side - 1) // step * step, 0, -step)]
    wide = [(max(side, side**2 // short // step * step), short) for short in shorts]
    wide = [(w, h) for w, h in wide if w <= _WIDEST_BUCKET * h and 8 * w * h >= 7 * side**2]
    return wide + [(h, w) for w, h in wide[1:]]


def views_of(
    image: Image.Image, size: tuple[int, int], extent: Box, options: ReadOptions, seed: str
) -> np.ndarray:
    """(views, H, W, 3): the centre crop first, and each crop followed by its mirror image.

    `extent` is the part of `image` that the picture fills. `seed` decides the other crops.
    """
    views = np.empty((options.views, size[1], size[0], 3), np.uint8)
    crops = views[:: 1 + options.flip]
    if options.filter == "adm":
        image = _halved(image, size)
        extent = (0, 0, *image.size)
    for number, target in enumerate(crops):
        if options.size is None:
            view = image
        elif number == 0 and options.filter == "adm":
            view = _adm_crop(image, size)
        else:
            box = _crop_box(extent, size, random.Random(f"{seed} {number}") if number else None)
            view = image.resize(size, _FILTERS[options.filter], box)
        _copy_pixels(view, target)
    if options.flip:
        views[1::2] = crops[:, :, ::-1]
    return views


def _crop_box(extent: Box, size: tuple[int, int], draws: random.Random | None) -> Box:
    zoom, across, down = 1.0, 0.5, 0.5
    if draws:
        zoom, across, down = draws.uniform(*_ZOOMS), draws.random(), draws.random()
    left, top, right, bottom = extent
    width, height = right - left, bottom - top
    kept_width = min(width, height * size[0] / size[1]) / zoom
    kept_height = min(height, width * size[1] / size[0]) / zoom
    left, top = left + (width - kept_width) * across, top + (height - kept_height) * down
    return left, top, min(right, left + kept_width), min(bottom, top + kept_height)


def _halved(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    while image.width >= 2 * size[0] and image.height >= 2 * size[1]:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    return image


def _adm_crop(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Dhariwal and Nichol resize to whole pixels first, and then crop."""
    scale = max(size[0] / image.width, size[1] / image.height)
    width, height = round(image.width * scale), round(image.height * scale)
    left, top = (width - size[0]) // 2, (height - size[1]) // 2
    if width * height > 64 * size[0] * size[1]:  # a sliver would be enlarged without bound
        box = (left / scale, top / scale, (left + size[0]) / scale, (top + size[1]) / scale)
        inside = (*box[:2], min(box[2], image.width), min(box[3], image.height))
        return image.resize(size, _FILTERS["adm"], inside)
    resized = image.resize((width, height), _FILTERS["adm"])
    return resized.crop((left, top, left + size[0], top + size[1]))


def _copy_pixels(image: Image.Image, target: np.ndarray) -> None:
    # By strips, since Pillow's export holds two extra copies of what it is given.
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        box = (0, top, image.width, min(top + rows, image.height))
        target[top : top + rows] = np.asarray(image if rows >= image.height else image.crop(box))
