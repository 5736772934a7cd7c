"""The figures of one model over a set of images or token grids."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vqtok.models.catalog import name_of
from vqtok.models.file import ModelInfo
from vqtok.stats.usage import CodebookUsage
from vqtok.tokens.file import TokenInfo

QUALITY_FIGURES = ("mse", "psnr", "ssim", "ms_ssim")


class ImageRow(NamedTuple):
    name: str
    width: int
    height: int
    tokens: int
    codes_used: int
    mse: float | None = None
    psnr: float | None = None
    ssim: float | None = None
    ms_ssim: float | None = None


def measure_image(
    name: str, original: np.ndarray, grid: np.ndarray, decoded: np.ndarray
) -> ImageRow:
    from vqtok.stats import quality as metrics  # token statistics alone should not wait for torch

    error = metrics.mse(original, decoded)
    return grid_row(name, original.shape[1], original.shape[0], grid)._replace(
        mse=error,
        psnr=metrics.psnr(error),
        ssim=metrics.ssim(original, decoded),
        ms_ssim=metrics.ms_ssim(original, decoded),
    )


def grid_row(name: str, width: int, height: int, grid: np.ndarray) -> ImageRow:
    return ImageRow(name, width, height, grid.size, len(np.unique(grid)))


class Statistics:
    def __init__(self, model: ModelInfo | TokenInfo, path: Path | None = None) -> None:
        """`path` is the model's file, if it is at hand."""
        shape = model.config if isinstance(model, ModelInfo) else model
        self.model = name_of(model) if isinstance(model, ModelInfo) else model.model
        self.path = path
        self.stride = shape.stride
        self.usage = CodebookUsage(shape.codebook_size)
        self.rows: list[ImageRow] = []

    def add(self, row: ImageRow, grid: np.ndarray) -> None:
        self.rows.append(row)
        self.usage.add(grid)

    def figures(self) -> dict[str, Any]:
        """Errors are per image, then averaged over the images that are large enough for them."""
        pixels = sum(row.width * row.height for row in self.rows)
        return {
            "images": len(self.rows),
            **self.usage.figures(),
            "bits_per_pixel": bits_per_pixel(self.usage.tokens, len(self.usage.counts), pixels),
            **{name: mean(getattr(row, name) for row in self.rows) for name in QUALITY_FIGURES},
        }

    def by_psnr(self) -> list[int]:
        """Indices of the measured rows, worst first."""
        scores = {i: row.psnr for i, row in enumerate(self.rows) if row.psnr is not None}
        return sorted(scores, key=scores.__getitem__)


def bits_per_pixel(tokens: int, codebook_size: int, pixels: int) -> float | None:
    return tokens * math.log2(codebook_size) / pixels if pixels else None


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return math.fsum(known) / len(known) if known else None
