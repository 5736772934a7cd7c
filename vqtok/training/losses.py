"""Reconstruction losses on (N, 3, H, W) pixels in −1..1."""

import torch
from torch import Tensor
from torch.nn import functional

# MS-SSIM's weights for its second to fourth scales. The first counts for little and costs most.
_SCALE_WEIGHTS = (0.29, 0.30, 0.24)
_WINDOW = 4
_COLOUR_CELL = 16
_SSIM_C2 = (0.03 * 2) ** 2


def rmse_loss(decoded: Tensor, target: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """Each crop's root mean squared error, so that skies and skin count beside busy texture."""
    error = decoded - target
    # Decoding clips, so overshooting pure white or black is no error.
    clipped = (target.abs() == 1) & (error.detach() * target > 0)
    errors = error.masked_fill(clipped, 0).square().mean((1, 2, 3))
    # Scaled to MSE's slope at 26 dB, so that γ means the same with either loss.
    return 0.2 * (weights * (errors + 1e-4).sqrt()).mean()


def mse_loss(decoded: Tensor, target: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    return (weights * (decoded - target).square().mean((1, 2, 3))).mean()


def colour_loss(decoded: Tensor, target: Tensor) -> Tensor:
    """The error of local means. Perceptual losses hardly see a shift in colour."""
    side = min(_COLOUR_CELL, *target.shape[2:])
    return rmse_loss(functional.avg_pool2d(decoded, side), functional.avg_pool2d(target, side))


def ms_ssim_loss(decoded: Tensor, target: Tensor) -> Tensor:
    """About 1 − MS-SSIM, with box windows: cheap, and defined for small crops too."""
    total = decoded.new_zeros(())
    for weight in _SCALE_WEIGHTS:
        if min(target.shape[2:]) < 2 * _WINDOW:
            break
        decoded, target = functional.avg_pool2d(decoded, 2), functional.avg_pool2d(target, 2)
        moments = [decoded, target, decoded.square() + target.square(), (decoded - target).square()]
        pooled = functional.avg_pool2d(torch.cat(moments, 1), _WINDOW, _WINDOW // 2)
        a, b, squares, errors = pooled.chunk(4, 1)
        variances = squares - a.square() - b.square()
        total = total + weight * ((errors - (a - b).square()) / (variances + _SSIM_C2)).mean()
    return total
