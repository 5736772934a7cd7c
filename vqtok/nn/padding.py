"""Padding by replication.

A flat image then gives one token everywhere, and its edges come back like its middle.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vqtok.runtime.precision import without_autocast
from vqtok.runtime.tracing import is_exporting

Margins = tuple[int, ...]  # left, right, top and bottom


def pad(features: Tensor, margins: Margins = (1, 1, 1, 1)) -> Tensor:
    if features.is_cuda and features.stride(1) == 1:
        return ChannelsLastPad.apply(features, margins)
    if (
        features.shape[1] == 3
        and features.is_cpu
        and not (features.requires_grad or is_exporting())
    ):
        return pad_pixels(features, margins)
    # Autocast would pad in fp32, at the cost of two more copies of every feature map.
    with without_autocast(features.device):
        return functional.pad(features, margins, mode="replicate")


def pad_pixels(pixels: Tensor, margins: Margins) -> Tensor:
    """By whole rows. With so few channels, torch's pixel-by-pixel kernel is slow."""
    (left, right, top, bottom), (count, _, height, width) = margins, pixels.shape
    padded = pixels.new_empty(count, top + height + bottom, left + width + right, 3)
    rows = padded[:, top : top + height]
    rows[:, :, left : left + width] = pixels.permute(0, 2, 3, 1)
    rows[:, :, :left] = pixels[:, :, :, :1].permute(0, 2, 3, 1)
    rows[:, :, left + width :] = pixels[:, :, :, -1:].permute(0, 2, 3, 1)
    padded[:, :top], padded[:, top + height :] = rows[:, :1].clone(), rows[:, -1:].clone()
    return padded.permute(0, 3, 1, 2)


class ChannelsLastPad(torch.autograd.Function):
    """torch's CUDA kernel changes the memory layout, and its backward pass uses atomic adds."""

    @staticmethod
    def forward(context: Any, features: Tensor, margins: Margins) -> Tensor:
        context.margins = left, right, top, bottom = margins
        _, _, height, width = features.shape
        rows = torch.arange(-top, height + bottom, device=features.device).clamp(0, height - 1)
        columns = torch.arange(-left, width + right, device=features.device).clamp(0, width - 1)
        return features.permute(0, 2, 3, 1)[:, rows[:, None], columns].permute(0, 3, 1, 2)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        left, right, top, bottom = context.margins
        folded = _fold(_fold(gradient.permute(0, 2, 3, 1), 1, top, bottom), 2, left, right)
        return folded.permute(0, 3, 1, 2), None


def _fold(gradient: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Add each margin's gradient to the edge that it was copied from."""
    length = gradient.shape[axis] - before - after
    total, inner = gradient.narrow(axis, before, length), [0, 0] * (3 - axis)
    for line in range(before):
        total = total + functional.pad(gradient.narrow(axis, line, 1), [*inner, 0, length - 1])
    for line in range(before + length, gradient.shape[axis]):
        total = total + functional.pad(gradient.narrow(axis, line, 1), [*inner, length - 1, 0])
    return total
