"""The one image reader: it yields the upright 8-bit sRGB picture that a viewer shows."""

import hashlib
import math
import os
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile

from vqtok.errors import VqtokError, reading
from vqtok.images import containers, resize
from vqtok.images.arrays import check_image_array
from vqtok.images.colour import CodePoints, to_srgb
from vqtok.images.opening import decoding, open_image
from vqtok.images.options import Filter, ReadOptions, Size
from vqtok.limits import MAX_PIXELS

ImageLike = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | np.ndarray

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# JPEG's own scaling is crude, so the chosen filter is left at least this factor to do.
_DRAFT_MARGIN = 2


class Picture(NamedTuple):
    views: np.ndarray  # (views, H, W, 3) uint8
    source_size: tuple[int, int]  # (width, height) when upright, before any resize
    frames: int

    @property
    def pixels(self) -> np.ndarray:
        return self.views[0]


def read_image(
    image: ImageLike,
    *,
    size: Size | None = None,
    filter: Filter = "lanczos",
    background: str = "white",
    frame: int = 1,
    max_pixels: int = MAX_PIXELS,
) -> Image.Image:
    """The picture that `encode` sees, from a path, bytes, a file, a PIL image or a uint8 array."""
    options = ReadOptions(size, filter, background, frame, max_pixels)
    content, name = content_of(image)
    return Image.fromarray(read_picture(content, options, name).pixels)


def content_of(image: ImageLike) -> tuple[bytes | Image.Image | np.ndarray, object]:
    """A path or file gives its bytes. The name is for messages."""
    if isinstance(image, str | os.PathLike):
        with reading(image):
            return Path(image).read_bytes(), image
    if isinstance(image, np.ndarray):
        return image, "the array"
    if isinstance(image, Image.Image):
        return image, getattr(image, "filename", "") or "the image"
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image), "the bytes"
    if not hasattr(image, "read"):
        raise VqtokError(
            f"A {type(image).__name__} is not an image. Pass a path, bytes, a file, a PIL image "
            "or a uint8 NumPy array; tensors go to encode_batch."
        )
    name = getattr(image, "name", "the file")
    if not isinstance(image.read(0), bytes):
        raise VqtokError(f"{name}: is open as text. Open it with mode 'rb'.")
    with reading(name):
        return image.read(), name


def digest_of(content: bytes | np.ndarray) -> str:
    """SHA-256 of a file's bytes, or of an array's shape and values."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    digest = hashlib.sha256(str(content.shape).encode())
    digest.update(np.ascontiguousarray(content).data)
    return digest.hexdigest()


def read_picture(
    content: bytes | Image.Image | np.ndarray,
    options: ReadOptions,
    name: object,
    seed: str = "",
    most_pixels: int | None = None,
) -> Picture:
    """`seed` decides the crops after the first. `most_pixels` lowers the limit for this call."""
    if most_pixels is not None and most_pixels < options.max_pixels:
        options = options.limited(most_pixels)
    if isinstance(content, np.ndarray):
        check_image_array(name, content.shape, content.dtype)
        height, width = content.shape[:2]
        options.check_source(name, width, height)
        if content.shape[2:] == (3,) and options.size is None and not options.flip:
            return Picture(np.require(content, requirements=("C", "W"))[None], (width, height), 1)
        content = Image.fromarray(content[..., 0] if content.shape[2:] == (1,) else content)
    with decoding(name, options.max_pixels):
        if isinstance(content, bytes):
            return _read_bytes(content, options, name, seed)
        position = content.tell()
        try:
            frames = _choose_frame(content, options, name)
            tags = _dropped_tags(content)
            content.load()
            return _render(content, content.info | tags, options, frames, seed)
        finally:
            content.seek(position)


def short_side(content: bytes | np.ndarray, name: object) -> int:
    """From the header alone."""
    if isinstance(content, np.ndarray):
        return min(content.shape[:2])
    with decoding(name, MAX_PIXELS):
        return min(open_image(content, name).size)


def _read_bytes(data: bytes, options: ReadOptions, name: object, seed: str) -> Picture:
    try:
        return _read_file(data, options, name, seed)
    except OSError:
        endings = (
            containers.jpeg_endings(data) if data.startswith(containers.JPEG_SIGNATURE) else []
        )
        data = data.removesuffix(b"\xff")
        pictures = (open_image(data + ending, name).tobytes() for ending in endings)
        if not endings or any(first != second for first, second in pairwise(pictures)):
            raise
        return _read_file(data + endings[0], options, name, seed)


def _read_file(data: bytes, options: ReadOptions, name: object, seed: str) -> Picture:
    image = open_image(data, name)
    tags = dict(image.info)
    frames = _choose_frame(image, options, name)
    image.info.pop("xmp", None)  # or the TIFF reader would turn the picture by it
    low_bytes = None
    if frames == 1 and any(key in tags for key in ("icc_profile", "transparency", "code_points")):
        low_bytes = _low_bytes(image, data, name)
    # A PNG's tags hold for every frame, but Pillow forgets those that it did not read itself.
    info = tags | image.info if image.format == "PNG" else image.info
    return _render(image, info, options, frames, seed, low_bytes, may_draft=True)


def _choose_frame(image: Image.Image, options: ReadOptions, name: object) -> int:
    """Seek to the wanted frame, check its size, and return the number of frames."""
    options.check_source(name, *image.size)
    # HEIC opens at its primary image, wherever that is stored. APNG may start with a still
    # that viewers never show.
    skipped = int(bool(image.info.get("default_image")))
    shown = max(image.tell(), skipped)
    frames = getattr(image, "n_frames", 1) - skipped
    if options.frame > frames:
        raise VqtokError(
            f"{name}: has no frame {options.frame}, only {frames}. Choose a lower `frame`."
        )
    other = skipped + options.frame - 2
    image.seek(shown if options.frame == 1 else other + (other >= shown))
    options.check_source(name, *image.size)
    if not image.width or not image.height:
        raise VqtokError(f"{name}: has no pixels. The smallest image is 1x1.")
    return frames


def _render(
    image: Image.Image,
    info: dict[Any, Any],
    options: ReadOptions,
    frames: int,
    seed: str,
    low_bytes: Image.Image | None = None,
    *,
    may_draft: bool = False,
) -> Picture:
    if image.format not in ("JPEG", "MPO"):
        image.load()  # the TIFF reader turns the picture upright here
    orientation = _orientation(info)
    width, height = image.size[::-1] if orientation > 4 else image.size
    size = resize.target_size(options, width, height)
    scale = 1.0
    if may_draft and options.size and options.filter != "adm":
        scale = _draft(image, _DRAFT_MARGIN * max(size[0] / width, size[1] / height))
    image.load()
    red, green, blue = bytes.fromhex(options.background[1:])
    image = to_srgb(
        image, (red, green, blue), info.get("icc_profile"), _code_points(info), low_bytes
    )
    if orientation > 1:
        image = image.transpose(_UPRIGHT[orientation])
    # A drafted picture ends within its last row and column, wherever turning has put those.
    left = image.width - width * scale if orientation in (2, 3, 6, 7) else 0
    top = image.height - height * scale if orientation in (3, 4, 7, 8) else 0
    extent = (left, top, left + width * scale, top + height * scale)
    return Picture(resize.views_of(image, size, extent, options, seed), (width, height), frames)


def _draft(image: Image.Image, least_scale: float) -> float:
    """Let a JPEG decoder scale down, and return by what."""
    width, height = image.size
    drafted = image.draft(None, (math.ceil(width * least_scale), math.ceil(height * least_scale)))
    return drafted[1][2] / width if drafted else 1.0


def _orientation(info: dict[Any, Any]) -> int:
    """From EXIF, as viewers take it. Pillow would fall back on XMP, which editors leave stale."""
    if info.get("exif"):
        with suppress(Exception):  # viewers show a picture with unreadable EXIF as it is stored
            exif = Image.Exif()
            exif.load(info["exif"])
            if (orientation := exif.get(ExifTags.Base.Orientation)) in _UPRIGHT:
                return int(orientation)
    return 1


def _code_points(info: dict[Any, Any]) -> CodePoints | None:
    if nclx := info.get("nclx_profile"):
        return CodePoints(nclx["color_primaries"], nclx["transfer_characteristics"])
    return info.get("code_points")


def _dropped_tags(image: Image.Image) -> dict[str, Any]:
    """The colour tags that Pillow drops from a caller's PNG or AVIF, from its file."""
    if image.format not in ("PNG", "AVIF"):
        return {}
    try:
        if filename := getattr(image, "filename", ""):
            data = Path(filename).read_bytes()
        else:
            file = getattr(image, "fp", None) or image._fp  # type: ignore[attr-defined]
            position = file.tell()
            data = (file.seek(0), file.read(), file.seek(position))[1]
    except (OSError, ValueError, AttributeError):  # its file is closed or gone
        return {}
    if image.format == "AVIF":
        return {"code_points": containers.avif_code_points(data)}
    code_points = containers.unwrap_png(data).info.get("code_points")
    outranks = {"icc_profile": None} if code_points and code_points.are_known else {}
    return {"code_points": code_points} | outranks


def _low_bytes(image: ImageFile.ImageFile, data: bytes, name: object) -> Image.Image | None:
    """What Pillow drops from 16-bit RGB, got by decoding again in the other byte order."""
    other = {"16B": "16L", "16L": "16B", "16N": "16B" if np.little_endian else "16L"}
    tiles = []
    for tile in image.tile:
        layout, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        mode, _, order = str(layout).partition(";")
        if mode not in ("RGB", "RGBA") or order not in other:
            return None
        swapped = f"{mode};{other[order]}"
        tiles.append(tile._replace(args=(swapped, *rest) if rest else swapped))
    if not tiles:
        return None
    again = open_image(data, name)
    again.info.pop("xmp", None)
    again.tile = tiles
    again.load()
    return again
