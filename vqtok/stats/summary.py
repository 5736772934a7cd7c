"""The figures of one model over a set of images or token grids."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vqtok.models.catalog import Model
from vqtok.models.file import Precision
from vqtok.stats.usage import CodebookUsage
from vqtok.tokens.info import ModelName, Preprocessing

QUALITY_FIGURES = ("mse", "psnr", "ssim", "ms_ssim", "lpips")


class ImageRow(NamedTuple):
    name: str
    width: int
    height: int
    tokens: int | None = None
    codes_used: int | None = None
    mse: float | None = None
    psnr: float | None = None
    ssim: float | None = None
    ms_ssim: float | None = None
    lpips: float | None = None


@dataclass
class Statistics:
    """Another tokenizer's reconstructions have no stride and no usage."""

    model: ModelName
    stride: int | None = None
    usage: CodebookUsage | None = None
    realism: float | None = None
    source: Model | None = None  # what loads the model, if it is at hand
    precision: Precision = "auto"  # as it was asked for
    decoded_in: str | None = None
    rows: list[ImageRow] = field(default_factory=list)
    pixels: int = 0
    preprocessing: set[Preprocessing] = field(default_factory=set)

    def add(
        self,
        name: str,
        size: tuple[int, int],
        grids: np.ndarray | None,
        errors: Iterable[float | None] = (),
    ) -> None:
        """`grids` is (views, h, w), and `errors` are in the order of QUALITY_FIGURES."""
        tokens = codes = None
        if self.usage and grids is not None:
            self.usage.add(grids)
            self.pixels += len(grids) * size[0] * size[1]
            tokens, codes = grids.size, _distinct(grids)
        self.rows.append(ImageRow(name, *size, tokens, codes, *errors))

    def figures(self) -> dict[str, Any]:
        """Errors are per image, then averaged over the images that are large enough for them."""
        figures: dict[str, Any] = {"images": len(self.rows), "realism": self.realism}
        encoded_in = {made.precision for made in self.preprocessing} if self.usage else set()
        figures["encoded_in"] = encoded_in.pop() if len(encoded_in) == 1 else None
        figures["decoded_in"] = self.decoded_in
        if self.usage:
            rate = bits_per_pixel(self.usage.tokens, len(self.usage.counts), self.pixels)
            figures |= {**self.usage.figures(), "bits_per_pixel": rate}
        return figures | {n: mean(getattr(row, n) for row in self.rows) for n in QUALITY_FIGURES}

    def resizing(self) -> dict[str, Any]:
        """The size and filter, where all the images share them."""
        made = {(p.resize, p.filter if p.resize else None, p.buckets) for p in self.preprocessing}
        size, filter, buckets = made.pop() if len(made) == 1 else (None, None, False)
        return {"size": size, "filter": filter, "buckets": buckets}

    def by_psnr(self) -> list[int]:
        """Indices of the measured rows, worst first."""
        scores = {i: row.psnr for i, row in enumerate(self.rows) if row.psnr is not None}
        return sorted(scores, key=scores.__getitem__)


def bits_per_pixel(tokens: int, codebook_size: int, pixels: int) -> float | None:
    return tokens * math.log2(codebook_size) / pixels if pixels else None


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return math.fsum(known) / len(known) if known else None


def _distinct(grids: np.ndarray) -> int:
    """Several times as fast as numpy.unique, on small grids and large."""
    ordered = np.sort(grids, axis=None)
    return 1 + int(np.count_nonzero(ordered[1:] != ordered[:-1]))
