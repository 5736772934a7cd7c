"""Opening a file's bytes with Pillow, on our terms, and saying truly why that failed."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial

from PIL import Image, ImageFile, TiffImagePlugin

from vqtok.errors import TryAgain, VqtokError, cause_of, require_extra
from vqtok.images import containers
from vqtok.images.colour import UndefinedColour
from vqtok.limits import MAX_PIXELS, TooManyPixels
from vqtok.overrides import Change, SettingsOverride

# Listed, because Pillow's other readers include EPS, which runs the file through Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP", "PPM", "JPEG2000", "QOI")
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".tif", ".tiff"}
    | {".gif", ".bmp", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".qoi"}
    | {".heic", ".heif", ".hif"}
)
_UNSUPPORTED = (
    "not an image in a supported format. Use JPEG, PNG, WebP, AVIF, HEIC, TIFF, GIF or BMP."
)


def open_image(data: bytes, name: object) -> ImageFile.ImageFile:
    """Its `info` also has the `code_points` that Pillow does not report."""
    formats: tuple[str, ...] = _FORMATS
    if data[4:8] == b"ftyp" and b"avi" not in data[8:32]:
        require_extra("heic", f"{name}: HEIC", "pillow_heif")
        _register_heif()
        formats = ("HEIF",)
    is_png = data.startswith(containers.PNG_SIGNATURE)
    parts = containers.unwrap_png(data) if is_png else containers.Unwrapped(data, {})
    try:
        image = Image.open(io.BytesIO(parts.data), formats=formats)
    except (OSError, ValueError, SyntaxError, RuntimeError):
        try:
            parts = containers.without_metadata(data) or parts
            image = Image.open(io.BytesIO(parts.data), formats=formats)
        except Image.UnidentifiedImageError:
            raise VqtokError(f"{name}: {_why_unidentified(data)}") from None
    image.info.update(parts.info)
    if image.format == "AVIF":
        image.info["code_points"] = containers.avif_code_points(data)
    if is_png and image.mode == "L" and "transparency" in image.info:
        # Pillow stretches 2- and 4-bit samples to 8 bits, but not their tRNS value.
        white = 2 ** data[24] - 1
        image.info["transparency"] = (image.info["transparency"] & white) * 255 // white
    return image


override_settings = SettingsOverride()


def _arrange_pillow(max_pixels: int, change: Change) -> None:
    change(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    if Image.MAX_IMAGE_PIXELS is not None:
        change(Image, "MAX_IMAGE_PIXELS", max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS, max_pixels))


@contextmanager
def decoding(name: object, max_pixels: int) -> Iterator[None]:
    """Name the file in any failure, whatever the host program has told Pillow to allow."""
    try:
        with override_settings(partial(_arrange_pillow, max_pixels)):
            yield
    except VqtokError:
        raise
    except UndefinedColour as error:
        raise VqtokError(f"{name}: {error}.") from error
    except Image.DecompressionBombError as error:
        raise TooManyPixels(
            f"{name}: is over the limit of {max_pixels:,} pixels. "
            "Raise it with `max_pixels` if you have the memory."
        ) from error
    except MemoryError as error:
        raise TryAgain(f"{name}: does not fit in memory. Use a smaller copy.") from error
    except Exception as error:  # Pillow's decoders raise a dozen types on damaged data
        raise VqtokError(
            f"{name}: the image is truncated or damaged ({cause_of(error)}). "
            "Copy or export it again."
        ) from error


@cache
def _register_heif() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()


def _why_unidentified(data: bytes) -> str:
    if not data:
        return "the file is empty. Copy or export it again."
    if data.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the picture. Run git lfs pull."
    if data.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return _why_unsupported_tiff(data)
    if data.startswith((b"\x89PNG", b"\xff\xd8", b"GIF8", b"RIFF")) or data[4:8] == b"ftyp":
        return "its header is truncated, damaged or of an unsupported kind. Export it again."
    return _UNSUPPORTED


def _why_unsupported_tiff(data: bytes) -> str:
    tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if b"+" in data[:4] else 8])
    file = io.BytesIO(data)
    with suppress(OSError):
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
