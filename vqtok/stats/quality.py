"""Reconstruction error between two (H, W, 3) uint8 pictures, in bounded memory."""

import math

import numpy as np
import pytorch_msssim
import torch

from vqtok.nn.tiling import tiles

PSNR_CAP = 100.0
_WINDOW = 11
_MS_SSIM_SMALLEST_SIDE = 161
_MS_SSIM_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
_TILE = 1024


def mse(original: np.ndarray, decoded: np.ndarray) -> float:
    """On a 0..1 scale."""
    total = 0
    for down, across in tiles(original.shape[0], original.shape[1], _TILE, 0):
        area = down.write, across.write
        difference = original[area].astype(np.int32) - decoded[area]
        total += int(np.square(difference).sum(dtype=np.int64))
    return total / (original.size * 255**2)


def psnr(mean_squared_error: float) -> float:
    return -10 * math.log10(max(mean_squared_error, 10 ** (-PSNR_CAP / 10)))


def ssim(original: np.ndarray, decoded: np.ndarray) -> float | None:
    """None if the picture is smaller than SSIM's window."""
    if min(original.shape[:2]) < _WINDOW:
        return None
    return _tiled_ssim(original, decoded, luminance=True)


def ms_ssim(original: np.ndarray, decoded: np.ndarray) -> float | None:
    """None if the picture is too small for five scales."""
    height, width, _ = original.shape
    if min(height, width) < _MS_SSIM_SMALLEST_SIDE:
        return None
    if height * width <= _TILE**2:
        return float(pytorch_msssim.ms_ssim(_tensor(original), _tensor(decoded), data_range=255))
    # The same figure as the library's, which would need 60 bytes a pixel at once.
    scores = []
    for channel in range(3):
        a, b = original[..., channel, None], decoded[..., channel, None]
        score = 1.0
        for weight in _MS_SSIM_WEIGHTS[:-1]:
            score *= max(0.0, _tiled_ssim(a, b, luminance=False)) ** weight
            a, b = _halve(a), _halve(b)
        scores.append(score * max(0.0, _tiled_ssim(a, b, luminance=True)) ** _MS_SSIM_WEIGHTS[-1])
    return sum(scores) / 3


def _tiled_ssim(a: np.ndarray, b: np.ndarray, *, luminance: bool) -> float:
    """SSIM is a mean over window positions, so tiles that overlap by a window give it exactly."""
    # A huge first constant makes the luminance term 1, which leaves contrast and structure.
    constants = (0.01 if luminance else 1e6, 0.03)
    overlap = _WINDOW - 1
    rows, columns = a.shape[0] - overlap, a.shape[1] - overlap
    total = 0.0
    for tile in tiles(rows, columns, _TILE, 0):
        area = tuple(slice(span.write.start, span.write.stop + overlap) for span in tile)
        score = pytorch_msssim.ssim(_tensor(a[area]), _tensor(b[area]), 255, K=constants)
        total += float(score) * math.prod(span.write.stop - span.write.start for span in tile)
    return total / (rows * columns)


def _halve(plane: np.ndarray) -> np.ndarray:
    """2×2 means, with an odd side led by zeros as in pytorch-msssim."""
    plane = np.pad(plane, ((plane.shape[0] % 2, 0), (plane.shape[1] % 2, 0), (0, 0)))
    half = plane[::2, ::2].astype(np.float32)
    for corner in (plane[::2, 1::2], plane[1::2, ::2], plane[1::2, 1::2]):
        half += corner
    half /= 4
    return half


def _tensor(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32))[None]
