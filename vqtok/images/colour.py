"""From any of Pillow's modes and colour encodings to opaque 8-bit sRGB."""

import io
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

_PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_LEAST_16_BIT_WHITE = 4096
_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
_LINEAR_TRANSFER = 8
# Linear RGB to linear sRGB, by H.273 primaries code: BT.2020 and Display P3.
_WIDE_PRIMARIES = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}
# BT.709, BT.601, sRGB and BT.2020: viewers show all of these on sRGB's curve.
_SRGB_LIKE_TRANSFERS = (1, 6, 13, 14, 15)
_STRIP_PIXELS = 1 << 20
DAMAGED_PROFILE = (
    "its ICC colour profile is damaged. Save it again, or strip the profile if it is sRGB"
)


class UndefinedColour(Exception):
    """The file's values cannot be turned into colours without a guess."""


class CodePoints(NamedTuple):
    """H.273 colour tags, which HEIC, AVIF and PNG may carry in place of an ICC profile."""

    primaries: int
    transfer: int

    @property
    def are_known(self) -> bool:
        curves = (*_SRGB_LIKE_TRANSFERS, _LINEAR_TRANSFER, *_HDR_TRANSFERS)
        return self.primaries in (1, *_WIDE_PRIMARIES) and self.transfer in curves


def to_srgb(
    image: Image.Image,
    background: tuple[int, int, int],
    profile: bytes | None,
    code_points: CodePoints | None,
    low_bytes: Image.Image | None,
) -> Image.Image:
    """`low_bytes` is the half of 16-bit RGB samples that Pillow drops. May return `image`."""
    if code_points and code_points.transfer in _HDR_TRANSFERS and not profile:
        raise UndefinedColour(
            f"it is HDR ({_HDR_TRANSFERS[code_points.transfer]}), which has no single 8-bit "
            "rendering. Export it as an ordinary (SDR) image"
        )
    colour, alpha = _split_alpha(image, low_bytes)
    if profile:
        colour = _apply_profile(colour, profile, low_bytes)
    elif code_points:
        colour = _apply_code_points(colour, code_points, low_bytes)
    if colour.mode != "RGB":
        colour = colour.convert("RGB")
    if alpha is None:
        return colour
    canvas = Image.new("RGB", image.size, background)
    canvas.paste(colour, mask=alpha)
    return canvas


def _split_alpha(
    image: Image.Image, low_bytes: Image.Image | None
) -> tuple[Image.Image, Image.Image | None]:
    """An 8-bit L, RGB or CMYK image, and its opacity if it has any."""
    key = image.info.get("transparency")
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        return _scale_grey(image, values), None if key is None else _mask(values != key)
    if low_bytes is not None and key is not None:
        high, low = np.divmod(key, 256)
        differs = (np.asarray(image) != high) | (np.asarray(low_bytes) != low)
        return image, _mask(differs.any(-1))
    base = {"1": "L", "L": "L", "LA": "L", "La": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if not image.has_transparency_data:
        return (image if image.mode == base else image.convert(base)), None
    if image.mode != base + "A":
        image = image.convert(base + "A")
    return image.convert(base), image.getchannel("A")


def _mask(opaque: np.ndarray) -> Image.Image:
    return Image.fromarray(opaque.astype(np.uint8) * 255)


def _scale_grey(image: Image.Image, values: np.ndarray) -> Image.Image:
    tags = getattr(image, "tag_v2", {})
    if image.mode == "F":
        if not (values.min() >= 0 and values.max() <= 1):
            raise UndefinedColour(
                f"its floating-point values run from {values.min():g} to {values.max():g}, and "
                "only 0..1 has a defined brightness. Scale it to 0..1, or to 8 or 16 bits"
            )
        grey = (values * 255).round().astype(np.uint8)
    elif image.mode == "I" and image.format != "PPM":  # Pillow widens 16-bit PGM to I
        raise UndefinedColour(
            "its 32-bit or signed integers have no defined range. Scale it to 8 or 16 bits"
        )
    else:
        white = 2 ** tags.get(BITSPERSAMPLE, (16,))[0] - 1
        if white == 65535 and 0 < (highest := int(values.max())) < _LEAST_16_BIT_WHITE:
            raise UndefinedColour(
                f"its 16-bit values end at {highest:,}, as a 10- or 12-bit camera's do, so it "
                "would be nearly black. Scale it to the full range, or to 8 bits"
            )
        grey = (np.arange(65536) * 255 / white).round().clip(0, 255).astype(np.uint8)[values]
    white_is_zero = tags.get(PHOTOMETRIC_INTERPRETATION) == 0
    return Image.fromarray(255 - grey if white_is_zero else grey)


def _apply_profile(
    image: Image.Image, profile: bytes, low_bytes: Image.Image | None
) -> Image.Image:
    try:
        transform, linear_matrix = _profile_transform(profile)
    except (OSError, ImageCms.PyCMSError) as error:
        raise UndefinedColour(DAMAGED_PROFILE) from error
    if transform is None:
        return image
    if (image.mode, transform.input_mode) == ("L", "RGB"):
        image = image.convert("RGB")
    if image.mode != transform.input_mode:
        return image  # a profile left over from another colour space; viewers ignore it
    if low_bytes is not None and linear_matrix is not None:
        # Pillow's transforms take 8 bits, which is too coarse for shadows in linear light.
        return _through_matrix(image, low_bytes, linear_matrix, linear=True)
    return transform.apply(image)


@lru_cache(maxsize=16)
def _profile_transform(data: bytes) -> tuple[ImageCms.ImageCmsTransform | None, np.ndarray | None]:
    """The transform to sRGB, or None if there is nothing to do; its matrix, if it is linear."""
    source = ImageCms.ImageCmsProfile(io.BytesIO(data))
    mode = _PROFILE_MODES.get(source.profile.xcolor_space)
    if mode is None:
        return None, None
    srgb = ImageCms.createProfile("sRGB")
    # Pillow's grey-to-RGB shortcut interpolates coarsely and misplaces dark tones.
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
    transform = ImageCms.buildTransform(source, srgb, mode, "RGB", flags=flags)
    if mode != "RGB":
        return transform, None

    def moved(colours: np.ndarray) -> np.ndarray:
        probe = Image.fromarray(colours.astype(np.uint8)[None])
        return np.asarray(transform.apply(probe))[0].astype(int)

    # sRGB profiles differ in their rounding; tagged and untagged copies should give equal tokens.
    lattice = np.indices((18, 18, 18)).reshape(3, -1).T * 15
    if np.abs(moved(lattice) - lattice).max() <= 1:
        return None, None
    greys = np.arange(256)[:, None].repeat(3, 1)
    if source.profile.is_matrix_shaper and np.abs(moved(greys) - _encode(greys / 255)).max() <= 1:
        return transform, np.linalg.solve(_colorants(srgb), _colorants(source.profile))
    return transform, None


def _colorants(profile: "ImageCms.core.CmsProfile") -> np.ndarray:
    colorants = (profile.red_colorant, profile.green_colorant, profile.blue_colorant)
    return np.array([colorant[0] for colorant in colorants if colorant]).T


def _apply_code_points(
    image: Image.Image, code_points: CodePoints, low_bytes: Image.Image | None
) -> Image.Image:
    linear = code_points.transfer == _LINEAR_TRANSFER
    if code_points.primaries not in _WIDE_PRIMARIES and not linear:
        return image
    matrix = np.array(_WIDE_PRIMARIES.get(code_points.primaries, np.eye(3)))
    return _through_matrix(image.convert("RGB"), low_bytes, matrix, linear=linear)


def _through_matrix(
    image: Image.Image, low_bytes: Image.Image | None, matrix: np.ndarray, *, linear: bool
) -> Image.Image:
    result = Image.new("RGB", image.size)
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        box = (0, top, image.width, min(top + rows, image.height))
        high = np.asarray(image.crop(box), np.float32)
        low = high if low_bytes is None else np.asarray(low_bytes.crop(box))[..., :3]
        values = (high * 256 + low) / 65535
        light = values if linear else _decode(values)
        result.paste(Image.fromarray(_encode(light @ matrix.T).astype(np.uint8)), box)
    return result


def _decode(values: np.ndarray) -> np.ndarray:
    """sRGB values in 0..1 to linear light."""
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def _encode(light: np.ndarray) -> np.ndarray:
    """Linear light to sRGB levels in 0..255."""
    light = light.clip(0, 1)
    values = np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)
    return (values * 255).round()
