"""How a file becomes the pictures that are encoded."""

from copy import copy
from dataclasses import dataclass
from typing import Literal, get_args

from PIL import ImageColor

from vqtok.errors import UsageError
from vqtok.limits import MAX_CROPS, MAX_PIXELS, check_pixels, check_whole

Filter = Literal["lanczos", "bicubic", "bilinear", "adm"]
Size = int | tuple[int, int]


@dataclass(frozen=True)
class ReadOptions:
    """`size` is a square's side, or (height, width). Frames count from 1."""

    size: Size | None = None
    filter: Filter = "lanczos"
    background: str = "#ffffff"
    frame: int = 1
    max_pixels: int = MAX_PIXELS
    buckets: bool = False
    flip: bool = False
    crops: int = 1
    is_whole: bool = False  # whether the model runs pictures whole, and so has a lower limit

    def __post_init__(self) -> None:
        object.__setattr__(self, "background", _spelled_in_hex(self.background))
        if self.frame < 1 or min(self.shape or (1,)) < 1:
            raise UsageError("`frame` and `size` must be at least 1.")
        if self.filter not in get_args(Filter):
            raise UsageError(
                f"`filter={self.filter!r}`: unknown. Use {', '.join(get_args(Filter))}."
            )
        if not 1 <= self.crops <= MAX_CROPS:
            raise UsageError(f"`crops` must be from 1 to {MAX_CROPS}.")
        if self.shape:
            height, width = self.shape
            object.__setattr__(self, "size", height if height == width else self.shape)
            check_pixels("`size`", width, height, self.max_pixels)
            if self.is_whole:
                check_whole("`size`", width, height)
        elif self.buckets or self.crops > 1 or self.filter != "lanczos":
            raise UsageError("`filter`, `crops` and `buckets` need a size. Add `size=256`.")
        if self.buckets and not (isinstance(self.size, int) and self.size % 16 == 0):
            raise UsageError("`buckets` needs one side, a multiple of 16, as in `size=256`.")

    @property
    def shape(self) -> tuple[int, int] | None:
        """(height, width)"""
        if self.size is None:
            return None
        height, width = self.size if isinstance(self.size, tuple | list) else (self.size,) * 2
        return int(height), int(width)

    def check_source(self, name: object, width: int, height: int) -> None:
        if self.is_whole and self.size is None:
            check_whole(name, width, height)
        check_pixels(name, width, height, self.max_pixels)

    def limited(self, max_pixels: int) -> "ReadOptions":
        """With a lower limit on the source, which need not hold for `size`."""
        options = copy(self)
        object.__setattr__(options, "max_pixels", max_pixels)
        return options

    @property
    def views(self) -> int:
        return self.crops * (1 + self.flip)


def _spelled_in_hex(colour: str) -> str:
    try:
        red, green, blue = ImageColor.getrgb(colour)  # type: ignore[misc]
        return "#" + bytes((red, green, blue)).hex()
    except ValueError:
        raise UsageError(
            f"`background={colour!r}`: not an opaque colour. Use a name such as black, or "
            "'#rrggbb'."
        ) from None
