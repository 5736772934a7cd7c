"""Stated limits, checked from headers before anything large is allocated."""

from vqtok.errors import TryAgain

MAX_PIXELS = 256_000_000
MAX_WHOLE_PIXELS = 2048 * 2048  # for a model that cannot be tiled
MAX_CODEBOOK_SIZE = 1 << 20
MAX_PARAMETERS = 256_000_000
MAX_TEXT_BYTES = 1 << 20
MAX_PROFILE_BYTES = 64 << 20
MAX_MEMBER_BYTES = 1 << 30
MAX_CROPS = 64


class TooManyPixels(TryAgain):
    """A picture is larger than the caller allows."""


def check_pixels(name: object, width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise TooManyPixels(
            f"{name}: {width}x{height} is {width * height:,} pixels, over the limit of "
            f"{max_pixels:,}. Raise it with `max_pixels` if you have the memory."
        )


def check_whole(name: object, width: int, height: int) -> None:
    if width * height > MAX_WHOLE_PIXELS:
        raise TryAgain(
            f"{name}: {width}x{height} is over the limit of {MAX_WHOLE_PIXELS:,} pixels for this "
            "model, which runs pictures whole. Encode with a smaller `size`, such as 512."
        )
