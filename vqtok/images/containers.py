"""What Pillow misses or stumbles over in PNG, JPEG, WebP and AVIF files, outside their pixels."""

import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from vqtok.images.colour import DAMAGED_PROFILE, CodePoints, UndefinedColour
from vqtok.limits import MAX_PROFILE_BYTES

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
JPEG_SIGNATURE = b"\xff\xd8\xff"
_JPEG_END = b"\xff\xd9"
_PNG_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"acTL", b"fcTL", b"fdAT", b"IEND"}
_JPEG_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])")
_JPEG_COLOUR_SEGMENTS = (b"JFIF\0", b"ICC_PROFILE\0", b"Adobe")


class Unwrapped(NamedTuple):
    data: bytes  # for Pillow to open
    info: dict[str, Any]  # what it would have found in the parts that were taken out


def unwrap_png(data: bytes) -> Unwrapped:
    """Pillow gets the pixels alone, since it refuses a file over any chunk that it dislikes."""
    kept: list[bytes | memoryview] = [PNG_SIGNATURE]
    found: dict[bytes, memoryview] = {}
    for kind, chunk in _png_chunks(data):
        if kind in _PNG_PIXEL_CHUNKS:
            kept.append(chunk)
        else:
            found.setdefault(kind, chunk[8:-4])
    info: dict[str, Any] = {}
    if b"eXIf" in found:
        info["exif"] = bytes(found[b"eXIf"])
    if len(tags := found.get(b"cICP", b"")) == 4:
        info["code_points"] = CodePoints(tags[0], tags[1])
    # PNG 3, section 4.3, ranks cICP above iCCP, for a decoder that understands its values.
    if b"iCCP" in found and not ("code_points" in info and info["code_points"].are_known):
        info["icc_profile"] = _inflated_profile(bytes(found[b"iCCP"]))
    return Unwrapped(b"".join(kept) if found else data, info)


def avif_code_points(data: bytes) -> CodePoints | None:
    start = data.find(b"meta", 0, 4096)
    end = start + int.from_bytes(data[start - 4 : start])
    found = re.search(rb"colrnclx\0(.)\0(.)", data[start:end], re.DOTALL)
    return CodePoints(found[1][0], found[2][0]) if found else None


def without_metadata(data: bytes) -> Unwrapped | None:
    """A second try for a file that Pillow would not open. None if there is nothing to try."""
    if data.startswith(JPEG_SIGNATURE):
        return _bare_jpeg(data)
    if data[8:12] == b"WEBP":
        return _bare_webp(data)
    if data[4:8] == b"ftyp":  # an item of unknown type is ignored
        return Unwrapped(re.sub(rb"(?s)(infe.{8})Exif", rb"\1skip", data, count=1), {})
    return None


def jpeg_endings(data: bytes) -> list[bytes]:
    """Endings for a JPEG without an end marker, whose pictures differ if any pixel is missing.

    The first is the marker alone. There are none if whole scans are missing, which none would show.
    """
    components = 0
    exact: set[tuple[int, int]] = set()
    for marker, start, end in _jpeg_segments(data):
        body = data[start + 4 : end]
        if end > len(data):
            break
        if marker in (0xC0, 0xC1, 0xC2) and len(body) > 5:
            components = body[5]
        elif marker == 0xDA and len(body) > 5 and body[-1] % 16 == 0:
            exact |= {(c, k) for c in body[1:-3:2] for k in range(body[-3], body[-2] + 1)}
    if not components or len(exact) < 64 * components:
        return []
    # Noise of one kind often decodes as the last block's end, as the marker alone does.
    noises = [bytes((first + 37 * n) % 255 for n in range(128)) for first in range(14, 255, 16)]
    restarts = [bytes((0xFF, 0xD0 + number)) for number in range(8)]
    return [_JPEG_END, *(noise.join([b"", *restarts, _JPEG_END]) for noise in noises)]


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    position, view = len(PNG_SIGNATURE), memoryview(data)
    while position + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        yield kind, view[position : position + length + 12]
        position += length + 12
        if kind == b"IEND":
            return


def _inflated_profile(chunk: bytes) -> bytes:
    inflater = zlib.decompressobj()
    try:
        profile = inflater.decompress(chunk.partition(b"\0")[2][1:], MAX_PROFILE_BYTES)
    except zlib.error:
        raise UndefinedColour(DAMAGED_PROFILE) from None
    if len(profile) == MAX_PROFILE_BYTES:
        raise UndefinedColour(
            f"its ICC colour profile is over the limit of {MAX_PROFILE_BYTES >> 20} MiB. "
            "Save it again with an ordinary one"
        )
    return profile


def _jpeg_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each segment's marker, start and end, up to the end marker."""
    position = 2
    while (found := _JPEG_MARKER.search(data, position)) and found[0] != _JPEG_END:
        position = found.end() + max(2, int.from_bytes(data[found.end() : found.end() + 2]))
        yield found[1][0], found.start(), position


def _bare_jpeg(data: bytes) -> Unwrapped:
    kept = [data[:2]]
    info: dict[str, Any] = {}
    for marker, start, end in _jpeg_segments(data):
        body = data[start + 4 : end]
        if marker == 0xDA:
            kept.append(data[start:])
            break
        if body.startswith(b"Exif\0\0"):
            info.setdefault("exif", body)
        if marker < 0xE0 or (body.startswith(_JPEG_COLOUR_SEGMENTS) and len(body) > 11):
            kept.append(data[start:end])
    return Unwrapped(b"".join(kept), info)


def _bare_webp(data: bytes) -> Unwrapped | None:
    """EXIF and XMP come after the pixels, where a short copy cuts them first."""
    position = 12
    while position + 8 <= len(data):
        kind, length = struct.unpack_from("<4sI", data, position)
        if position + 8 + length > len(data):
            if kind != b"XMP ":  # a cut EXIF chunk may have held the orientation
                return None
            return Unwrapped(b"RIFF" + struct.pack("<I", position - 8) + data[8:position], {})
        position += 8 + length + length % 2
    return None
