"""The one image reader: it yields the upright 8-bit sRGB picture that a viewer shows."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import (
    ExifTags,
    Image,
    ImageColor,
    ImageFile,
    ImageOps,
    TiffImagePlugin,
    UnidentifiedImageError,
)

from vqtok.errors import UsageError, VqtokError, cause_of, reading
from vqtok.files.npy import check_image_array
from vqtok.images.colour import CodePoints, UndefinedColour, to_srgb
from vqtok.limits import MAX_PIXELS, check_pixels

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray

# Listed, because Pillow's other readers include EPS, which runs the file through Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP", "PPM", "JPEG2000", "QOI")
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".tif", ".tiff"}
    | {".gif", ".bmp", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".qoi"}
    | {".heic", ".heif", ".hif"}
)
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HEADER_BYTES = 4096
_STRIP_PIXELS = 1 << 22


@dataclass(frozen=True)
class ReadOptions:
    """How a file becomes the picture that is encoded. Frames count from 1."""

    size: int | None = None
    background: str = "#ffffff"
    frame: int = 1
    max_pixels: int = MAX_PIXELS

    def __post_init__(self) -> None:
        try:
            red, green, blue = ImageColor.getrgb(self.background)  # type: ignore[misc]
            spelling = "#" + bytes((red, green, blue)).hex()
        except ValueError:
            raise UsageError(
                f"--background {self.background}: not an opaque colour. "
                "Use a name such as black, or '#rrggbb'."
            ) from None
        object.__setattr__(self, "background", spelling)
        if self.frame < 1 or (self.size is not None and self.size < 1):
            raise UsageError("--frame and --size must be at least 1.")
        if self.size:
            check_pixels("--size", self.size, self.size, self.max_pixels)


class Picture(NamedTuple):
    pixels: np.ndarray  # (H, W, 3) uint8
    source_size: tuple[int, int]  # (width, height) when upright, before any resize
    frames: int


def read_image(
    image: ImageLike,
    *,
    size: int | None = None,
    background: str = "white",
    frame: int = 1,
    max_pixels: int = MAX_PIXELS,
) -> Image.Image:
    """The upright 8-bit sRGB picture that `encode` sees, from a path, PIL image or uint8 array."""
    options = ReadOptions(size, background, frame, max_pixels)
    return Image.fromarray(read_picture(image, options).pixels)


def read_picture(image: ImageLike, options: ReadOptions, name: object = None) -> Picture:
    if isinstance(image, str | os.PathLike):
        with reading(image), Path(image).open("rb") as file:
            return read_stream(file, options, image)
    if isinstance(image, np.ndarray):
        name = name or "the array"
        check_image_array(name, image.shape, image.dtype)
        check_pixels(name, image.shape[1], image.shape[0], options.max_pixels)
        image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    if not isinstance(image, Image.Image):
        raise VqtokError(
            f"A {type(image).__name__} is not an image. Pass a path, a PIL image or a uint8 "
            "NumPy array; tensors go to encode_batch."
        )
    name = name or getattr(image, "filename", "") or "the image"
    position = image.tell()
    with _decoding(name, options.max_pixels):
        try:
            frames = _choose_frame(image, options, name)
            return _render(image, options, frames, _code_points(image, b""), None)
        finally:
            image.seek(position)


def read_stream(file: IO[bytes], options: ReadOptions, name: object) -> Picture:
    header = file.read(_HEADER_BYTES)
    file.seek(0)
    is_heif = header[4:8] == b"ftyp" and b"avi" not in header[8:32]
    if is_heif:
        _register_heif(name)
    with _decoding(name, options.max_pixels):
        try:
            image = Image.open(file, formats=("HEIF",) if is_heif else _FORMATS)
        except UnidentifiedImageError:
            raise VqtokError(f"{name}: {_why_unidentified(file, header)}") from None
        frames = _choose_frame(image, options, name)
        code_points = _code_points(image, header)
        low_bytes = None
        if code_points or image.info.keys() & {"icc_profile", "transparency"}:
            low_bytes = _low_bytes(image, file) if frames == 1 else None
        _scale_transparent_grey(image, header)
        return _render(image, options, frames, code_points, low_bytes)


def _choose_frame(image: Image.Image, options: ReadOptions, name: object) -> int:
    """Seek to the wanted frame, check its size, and return the number of frames."""
    check_pixels(name, *image.size, options.max_pixels)
    # HEIC opens at its primary image, wherever that is stored. APNG may start with a still
    # that viewers never show.
    skipped = int(bool(image.info.get("default_image")))
    shown = max(image.tell(), skipped)
    frames = getattr(image, "n_frames", 1) - skipped
    if options.frame > frames:
        raise VqtokError(
            f"{name}: has no frame {options.frame}, only {frames}. Choose a lower --frame."
        )
    other = skipped + options.frame - 2
    image.seek(shown if options.frame == 1 else other + (other >= shown))
    check_pixels(name, *image.size, options.max_pixels)
    if not image.width or not image.height:
        raise VqtokError(f"{name}: has no pixels. The smallest image is 1x1.")
    return frames


def _render(
    image: Image.Image,
    options: ReadOptions,
    frames: int,
    code_points: CodePoints | None,
    low_bytes: Image.Image | None,
) -> Picture:
    image.load()  # the TIFF reader turns the picture upright here, and drops the tag
    turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    red, green, blue = bytes.fromhex(options.background[1:])
    image = to_srgb(image, (red, green, blue), code_points, low_bytes)
    if turn is not None:
        image = image.transpose(turn)
    source_size = image.size
    if options.size:
        image = ImageOps.fit(image, (options.size, options.size), Image.Resampling.LANCZOS)
    # By strips, since Pillow's export holds two extra copies of what it is given.
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        box = (0, top, image.width, min(top + rows, image.height))
        pixels[top : top + rows] = np.asarray(image if rows >= image.height else image.crop(box))
    return Picture(pixels, source_size, frames)


def _code_points(image: Image.Image, header: bytes) -> CodePoints | None:
    if nclx := image.info.get("nclx_profile"):
        return CodePoints(nclx["color_primaries"], nclx["transfer_characteristics"])
    # Pillow does not report these tags for AVIF or PNG.
    pattern = {"AVIF": rb"colrnclx\0(.)\0(.)", "PNG": rb"\0\0\0\x04cICP(.)(.)"}.get(
        image.format or ""
    )
    found = pattern and re.search(pattern, header, re.DOTALL)
    return CodePoints(found[1][0], found[2][0]) if found else None


def _low_bytes(image: ImageFile.ImageFile, file: IO[bytes]) -> Image.Image | None:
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
    again = Image.open(file, formats=_FORMATS)
    again.tile = tiles
    again.load()
    return again


def _scale_transparent_grey(image: Image.Image, header: bytes) -> None:
    """Pillow stretches 2- and 4-bit PNG samples to 8 bits, but not their tRNS value."""
    if image.format == "PNG" and image.mode == "L" and "transparency" in image.info:
        white = 2 ** header[24] - 1
        image.info["transparency"] = (image.info["transparency"] & white) * 255 // white


def _register_heif(name: object) -> None:
    try:
        _heif_opener()
    except ImportError:
        raise VqtokError(
            f"{name}: HEIC needs vqtok's optional 'heic' extra. Run: pip install pillow-heif"
        ) from None


@cache
def _heif_opener() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()


def _why_unidentified(file: IO[bytes], header: bytes) -> str:
    if not header:
        return "the file is empty. Copy or export it again."
    if header.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return _why_unsupported_tiff(file, header)
    if header.startswith((b"\x89PNG", b"\xff\xd8", b"GIF8", b"RIFF")) or header[4:8] == b"ftyp":
        return "its header is truncated, damaged or of an unsupported kind. Export it again."
    return "not an image in a supported format. Use JPEG, PNG, WebP, AVIF, HEIC, TIFF, GIF or BMP."


def _why_unsupported_tiff(file: IO[bytes], header: bytes) -> str:
    tags = TiffImagePlugin.ImageFileDirectory_v2(header[: 16 if b"+" in header[:4] else 8])
    file.seek(tags.next)
    tags.load(file)
    if TiffImagePlugin.BITSPERSAMPLE not in tags:
        return "the TIFF is truncated or damaged. Copy or export it again."
    kind = "floating-point" if 3 in tags.get(TiffImagePlugin.SAMPLEFORMAT, ()) else "integer"
    return (
        f"a TIFF with {tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)} channels of "
        f"{tags[TiffImagePlugin.BITSPERSAMPLE][0]}-bit {kind} samples is not supported. "
        "Save it as 8- or 16-bit grey or RGB."
    )


_limits_lock = threading.Lock()
_limits: list[int] = []
_host_limit: int | None = None


@contextmanager
def _decoding(name: object, max_pixels: int) -> Iterator[None]:
    """Name the file in any failure, and lend Pillow's process-wide pixel guard our limit."""
    global _host_limit
    with _limits_lock:
        if not _limits:
            _host_limit = Image.MAX_IMAGE_PIXELS
        _limits.append(max_pixels)
        Image.MAX_IMAGE_PIXELS = max(MAX_PIXELS, *_limits)
    try:
        yield
    except VqtokError:
        raise
    except UndefinedColour as error:
        raise VqtokError(f"{name}: {error}.") from error
    except Image.DecompressionBombError as error:
        raise VqtokError(
            f"{name}: is over the limit of {max_pixels:,} pixels. "
            "Raise it with --max-pixels if you have the memory."
        ) from error
    except MemoryError as error:
        raise VqtokError(f"{name}: does not fit in memory. Use a smaller copy.") from error
    except Exception as error:  # Pillow's decoders raise a dozen types on damaged data
        raise VqtokError(
            f"{name}: the image is truncated or damaged ({cause_of(error)}). "
            "Copy or export it again."
        ) from error
    finally:
        with _limits_lock:
            _limits.remove(max_pixels)
            if not _limits:
                Image.MAX_IMAGE_PIXELS = _host_limit
