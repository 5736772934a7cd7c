"""Writing decoded pictures, each stamped with what it was decoded from."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from vqtok.errors import UsageError, VqtokError
from vqtok.storage.atomic import atomic_write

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
_STAMP = re.compile(rb"vqtok ([0-9a-f]{16}) ([0-9a-f]{16})(?: realism (\d\.\d{6}))?( bf16| fp16)?")
_STAMP_REACH = 2048


class Stamp(NamedTuple):
    """Marks a picture as vqtok's. Hashes are of the model's weights and the tokens, or zero."""

    weights: str = "0" * 16
    tokens: str = "0" * 16
    realism: float = 0.0
    precision: str = "fp32"

    def __str__(self) -> str:
        dial = f" realism {self.realism:.6f}" if self.realism else ""
        reduced = "" if self.precision == "fp32" else f" {self.precision}"
        return f"vqtok {self.weights} {self.tokens}{dial}{reduced}"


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


def write_picture(path: Path, pixels: np.ndarray, stamp: Stamp, *, replace: bool = True) -> None:
    name, _, settings = _FORMATS[path.suffix.lower()[1:]]
    with atomic_write(path, replace=replace) as file:
        if name == "PPM":  # Pillow writes no comments
            height, width, _ = pixels.shape
            file.write(f"P6\n# {stamp}\n{width} {height}\n255\n".encode())
            file.write(np.ascontiguousarray(pixels).data)
            return
        exif = Image.Exif()
        exif[ExifTags.Base.Software] = str(stamp)
        Image.fromarray(pixels).save(file, name, exif=exif, **settings)
        if name == "BMP":  # it has no place for text, and readers stop after the pixels
            file.write(str(stamp).encode())


def stamp_in(data: bytes) -> Stamp | None:
    """Every format keeps it near one end of the file, so nothing has to be parsed."""
    found = _STAMP.search(data[:_STAMP_REACH] + data[-_STAMP_REACH:])
    if not found:
        return None
    weights, tokens, realism, precision = (part.decode().strip() for part in found.groups(b""))
    return Stamp(weights, tokens, float(realism or 0), precision or "fp32")


def read_stamp(path: str | Path) -> Stamp | None:
    try:
        with open(path, "rb") as file:
            start = file.read(_STAMP_REACH)
            file.seek(max(0, file.seek(0, os.SEEK_END) - _STAMP_REACH))
            return stamp_in(start + file.read())
    except OSError:  # whatever cannot be read is simply not ours
        return None


def is_named_as_ours(path: str) -> bool:
    """For pictures that have lost their stamp, or that 0.1.0 wrote without one."""
    folder, file = os.path.split(path)
    if file == "samples.png":
        return os.path.exists(os.path.join(folder, "checkpoint.safetensors"))
    return os.path.splitext(file)[0].endswith(".decoded") or folder.endswith(".decoded")
