"""Reconstruction error between uint8 pictures, in batches and in bounded memory.

SSIM and MS-SSIM are those of the pytorch-msssim library. They share their finest scale here.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vqtok.runtime.precision import full_precision
from vqtok.runtime.tiling import tiles

PSNR_CAP = 100.0
_WINDOW, _SIGMA = 11, 1.5
_C1, _C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
_MS_SSIM_SMALLEST_SIDE = 161
_MS_SSIM_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
_BLOCK = 16
_CPU_TILE, _ACCELERATOR_TILE = 246, 1014  # whole blocks, with the overlap
_MSE_TILE = 512


class Errors(NamedTuple):
    """None where the picture is too small for the measure."""

    mse: float
    psnr: float
    ssim: float | None
    ms_ssim: float | None


def mse(original: np.ndarray, decoded: np.ndarray) -> float:
    """Of two (H, W, 3) pictures, on a 0..1 scale."""
    total = 0
    for down, across in tiles(original.shape[0], original.shape[1], _MSE_TILE, 0):
        area = down.write, across.write
        difference = np.subtract(original[area], decoded[area], dtype=np.int32).ravel()
        total += int(np.square(difference, out=difference).sum(dtype=np.int64))
    return total / (original.size * 255**2)


def psnr(mean_squared_error: float) -> float:
    return -10 * math.log10(max(mean_squared_error, 10 ** (-PSNR_CAP / 10)))


def compare(originals: np.ndarray, decoded: np.ndarray, device: torch.device) -> list[Errors]:
    """Of two (N, H, W, 3) batches."""
    side = min(originals.shape[1:3])
    ssims: list[float | None] = [None] * len(originals)
    ms_ssims = ssims
    if side >= _WINDOW:
        scales = len(_MS_SSIM_WEIGHTS) if side >= _MS_SSIM_SMALLEST_SIDE else 1
        with torch.no_grad(), full_precision(device):
            ssim, structure = _pyramid(originals, decoded, scales, device)
        ssims = ssim[0].mean(1).tolist()
        if scales > 1:
            terms = np.stack([*structure[:-1], ssim[-1]], -1).clip(0)
            ms_ssims = (terms**_MS_SSIM_WEIGHTS).prod(-1).mean(1).tolist()
    errors = map(mse, originals, decoded)
    return [Errors(e, psnr(e), *rest) for e, *rest in zip(errors, ssims, ms_ssims, strict=True)]


def _pyramid(
    originals: np.ndarray, decoded: np.ndarray, scales: int, device: torch.device
) -> np.ndarray:
    """(2, scales, N, 3): the means of SSIM, and of its contrast and structure term."""
    a, b = torch.from_numpy(originals), torch.from_numpy(decoded)
    means = []
    for scale in range(scales):
        if scale:
            a, b = _sums_of_four(a), _sums_of_four(b)
        means.append(_window_means(a, b, 4**-scale, device))
    return torch.stack(means, 1).numpy()


def _window_means(a: Tensor, b: Tensor, unit: float, device: torch.device) -> Tensor:
    """SSIM is a mean over window positions, so tiles that overlap by a window give it exactly."""
    overlap = _WINDOW - 1
    count, rows, columns = len(a), a.shape[1] - overlap, a.shape[2] - overlap
    side = _CPU_TILE if device.type == "cpu" else _ACCELERATOR_TILE
    together = max(1, 2 * side**2 // (a.shape[1] * a.shape[2]))
    totals = torch.zeros(2, count, 3, dtype=torch.float64, device="cpu")
    for start in range(0, count, together):
        batch = slice(start, start + together)
        for tile in tiles(rows, columns, side, 0):
            area = (batch, *(slice(span.write.start, span.write.stop + overlap) for span in tile))
            totals[:, batch] += _window_sums(a[area].to(device), b[area].to(device), unit).cpu()
    return totals / (rows * columns)


def _window_sums(a: Tensor, b: Tensor, unit: float) -> Tensor:
    """(N, H, W, 3) twice -> (2, N, 3). With s = a + b and d = a − b, four blurs are enough."""
    x, y = (
        t.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        for t in (a, b)
    )
    rows, columns = x.shape[2:]
    maps = x.new_empty(4, *x.shape[:2], rows + -rows % _BLOCK, columns + -columns % _BLOCK)
    maps[:2, :, :, rows:], maps[:2, :, :, :, columns:] = 0, 0
    s, d = maps[:2, :, :, :rows, :columns]
    torch.add(x, y, out=s).mul_(unit).sub_(255)  # centred, so that its square rounds less
    torch.sub(x, y, out=d).mul_(unit)
    torch.mul(maps[:2], maps[:2], out=maps[2:])
    blurred = _blurred(maps)
    means, squares = blurred[:2], blurred[2:]
    spread_s, spread_d = squares.addcmul_(means, means, value=-1)
    means[0] += 255
    level_s, level_d = means.mul_(means)
    # (2 cov + C) ÷ (var a + var b + C), and likewise for the means.
    structure = (spread_s.add_(2 * _C2) - spread_d).div_(spread_s.add_(spread_d))
    ssim = (level_s.add_(2 * _C1) - level_d).div_(level_s.add_(level_d)).mul_(structure)
    inside = slice(rows - _WINDOW + 1), slice(columns - _WINDOW + 1)
    return torch.stack([term[:, :, *inside].sum((2, 3)) for term in (ssim, structure)])


def _blurred(maps: Tensor) -> Tensor:
    """The window's mean from each position on. Where it would pass an edge, the value is junk.

    Each side is whole blocks, and each block is a product with itself and the next. That is faster
    than a thin convolution, or than one banded matrix that is mostly zeros.
    """
    own, following = _window_matrices(maps.device)
    blocks = maps.view(-1, _BLOCK)
    across = blocks @ own
    across[:-1].addmm_(blocks[1:, : _WINDOW - 1], following)
    blocks = across.view(-1, _BLOCK, maps.shape[-1])
    down = torch.bmm(own.T.expand(len(blocks), -1, -1), blocks)
    down[:-1].baddbmm_(following.T.expand(len(blocks) - 1, -1, -1), blocks[1:, : _WINDOW - 1])
    return down.view(maps.shape)


@cache
def _window_matrices(device: torch.device) -> tuple[Tensor, ...]:
    weights = np.exp(-((np.arange(_WINDOW) - _WINDOW // 2) ** 2) / (2 * _SIGMA**2))
    shape = (_BLOCK + _WINDOW - 1, _BLOCK)
    band = sum(w * np.eye(*shape, -tap) for tap, w in enumerate(weights / weights.sum()))
    return torch.tensor(band, dtype=torch.float32, device=device).split(_BLOCK)


def _sums_of_four(pixels: Tensor) -> Tensor:
    """Over 2×2 pixels, exactly. An odd side is led by zeros, as in pytorch-msssim."""
    count, rows, columns, _ = pixels.shape
    dtype = torch.int16 if pixels.dtype == torch.uint8 else torch.int32
    sums = pixels.new_zeros(count, (rows + 1) // 2, (columns + 1) // 2, 3, dtype=dtype)
    for top in (0, 1):
        for left in (0, 1):
            corner = pixels[:, top::2, left::2]
            sums[:, top * (rows % 2) :, left * (columns % 2) :] += corner
    return sums
