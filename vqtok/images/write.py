"""Writing decoded pictures, each stamped with what it was decoded from."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from vqtok.errors import UsageError, VqtokError
from vqtok.files.atomic import atomic_write

# Lossless where the format allows, so the file holds the pixels that `stats` measured.
_FORMATS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "png": ("PNG", 2**31 - 1, {"compress_level": 1}),
    "jpg": ("JPEG", 65_500, {"quality": 95, "subsampling": 0}),
    "webp": ("WEBP", 16_383, {"lossless": True, "method": 1}),
    "avif": ("AVIF", 32_768, {"quality": 90, "subsampling": "4:4:4"}),
    "tiff": ("TIFF", 2**31 - 1, {}),
    "bmp": ("BMP", 2**31 - 1, {}),
    "ppm": ("PPM", 2**31 - 1, {}),
}
_FORMATS |= {"jpeg": _FORMATS["jpg"], "tif": _FORMATS["tiff"]}


def check_picture_format(path: Path, width: int = 1, height: int = 1) -> None:
    extension = path.suffix.lower()[1:]
    if extension not in _FORMATS:
        raise UsageError(
            f"{path}: not a picture format that vqtok writes. Use {', '.join(_FORMATS)}, "
            "or end a folder's name with /."
        )
    name, longest, _ = _FORMATS[extension]
    if max(width, height) > longest:
        raise VqtokError(f"{path}: {name} holds at most {longest:,} pixels a side. Use .png.")


def write_picture(path: Path, pixels: np.ndarray, stamp: str) -> None:
    name, _, settings = _FORMATS[path.suffix.lower()[1:]]
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = stamp
    with atomic_write(path) as file:
        Image.fromarray(pixels).save(file, name, exif=exif, **settings)


def read_stamp(path: Path) -> str | None:
    try:
        with Image.open(path) as image:
            return image.getexif().get(ExifTags.Base.Software)
    except Exception:  # whatever cannot be read is simply not ours
        return None
