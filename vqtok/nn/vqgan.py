"""The layers of a VQGAN, for inference. Features are channels last, in fp32 or bf16.

Weights stay in fp32, and are cast as they are used. On a CPU a large feature map is normalised and
convolved a band of rows at a time, which stays in cache and needs no fresh memory.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vqtok.nn.blocks import DepthToSpace

_EPSILON = 1e-6
_BAND_VALUES = 1 << 20

Margins = tuple[int, int]  # zeros before and after, on both axes


class Conv(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, kernel: int, *, bias: bool = True) -> None:
        super().__init__(inputs, outputs, kernel, padding=kernel // 2, bias=bias)

    def reset_parameters(self) -> None:
        """Its weights are always loaded."""

    def cast(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        return self.weight.to(dtype), None if self.bias is None else self.bias.to(dtype)

    def forward(self, features: Tensor, codes: Tensor | None = None) -> Tensor:
        margin = self.kernel_size[0] // 2
        return _convolve(features, *self.cast(features.dtype), (margin, margin))


class Norm(nn.GroupNorm):
    def __init__(self, channels: int, groups: int, *, affine: bool = True) -> None:
        super().__init__(groups, channels, _EPSILON, affine)

    def forward(self, features: Tensor, codes: Tensor | None = None) -> Tensor:
        weight, bias = (p if p is None else p.to(features.dtype) for p in (self.weight, self.bias))
        return functional.group_norm(features, self.num_groups, weight, bias, self.eps)

    def activated(self, picture: Tensor) -> Callable[[Tensor], Tensor]:
        """For one picture: from a band of its features to SiLU(norm(band))."""
        moments = torch.batch_norm_update_stats(picture, None, None, 0.0)
        means, variances = (moment.float().view(self.num_groups, -1) for moment in moments)
        mean = means.mean(1, keepdim=True)
        variance = (variances + (means - mean).square()).mean(1, keepdim=True)
        scale = (variance + self.eps).rsqrt() * self.weight.view_as(means)
        shift = self.bias.view_as(means) - mean * scale
        zeros, ones = torch.zeros_like(self.weight), torch.ones_like(self.weight)

        def activate(band: Tensor) -> Tensor:
            # As a batch norm, whose kernel does this sum in fp32 whatever the features are in.
            normed = torch.batch_norm(
                band, scale.flatten(), shift.flatten(), zeros, ones, False, 0, 0, False
            )
            return functional.silu(normed, inplace=True)

        return activate


class SpatialNorm(nn.Module):
    """MoVQ's: the codes give each position a scale and a shift."""

    def __init__(self, channels: int, dim: int) -> None:
        super().__init__()
        self.norm_layer = Norm(channels, 32)
        self.conv_y, self.conv_b = Conv(dim, channels, 1), Conv(dim, channels, 1)

    def forward(self, features: Tensor, codes: Tensor) -> Tensor:
        normed, (rows, columns) = self.norm_layer(features), codes.shape[2:]
        tokens = normed.unflatten(3, (columns, -1)).unflatten(2, (rows, -1))
        scale, shift = (
            conv(codes.to(features.dtype))[:, :, :, None, :, None]
            for conv in (self.conv_y, self.conv_b)
        )
        tokens.mul_(scale).add_(shift)
        return normed


AnyNorm = Norm | SpatialNorm


class Block(nn.Module):
    """Where MaskGIT's changes the width, it drops its input and gives h + 1×1(h)."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        norm: Callable[[int], AnyNorm],
        *,
        bias: bool,
        drops_input: bool,
    ) -> None:
        super().__init__()
        self.norm1, self.conv1 = norm(inputs), Conv(inputs, outputs, 3, bias=bias)
        self.norm2, self.conv2 = norm(outputs), Conv(outputs, outputs, 3, bias=bias)
        self.drops_input = drops_input and inputs != outputs
        source = outputs if drops_input else inputs
        self.shortcut = Conv(source, outputs, 1, bias=bias) if inputs != outputs else None

    def forward(self, features: Tensor, codes: Tensor) -> Tensor:
        """It may add to `features` in place."""
        hidden = _norm_and_convolve(features, self.norm1, self.conv1, codes)
        if self.shortcut and self.drops_input:
            hidden = _norm_and_convolve(hidden, self.norm2, self.conv2, codes)
            return self.shortcut(hidden).add_(hidden)
        skipped = self.shortcut(features) if self.shortcut else features
        return _norm_and_convolve(hidden, self.norm2, self.conv2, codes, skipped)


class Attention(nn.Module):
    """One head over all positions."""

    def __init__(self, channels: int, norm: AnyNorm) -> None:
        super().__init__()
        self.norm = norm
        self.q, self.k, self.v, self.out = (Conv(channels, channels, 1) for _ in range(4))

    def forward(self, features: Tensor, codes: Tensor) -> Tensor:
        normed = self.norm(features, codes)
        q, k, v = (
            c(normed).permute(0, 2, 3, 1).flatten(1, 2)[:, None] for c in (self.q, self.k, self.v)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v)[:, 0]
        return features.add_(self.out(mixed.unflatten(1, features.shape[2:]).permute(0, 3, 1, 2)))


class Head(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, norm: AnyNorm) -> None:
        super().__init__()
        self.norm, self.conv = norm, Conv(inputs, outputs, kernel)

    def forward(self, features: Tensor, codes: Tensor) -> Tensor:
        return _norm_and_convolve(features, self.norm, self.conv, codes)


class Down(Conv):
    def __init__(self, inputs: int, outputs: int, margins: Margins) -> None:
        super().__init__(inputs, outputs, 3)
        self.margins = margins

    def forward(self, features: Tensor, codes: Tensor | None = None) -> Tensor:
        return _convolve(features, *self.cast(features.dtype), self.margins, stride=2)


class Pool(nn.Module):
    def forward(self, features: Tensor, codes: Tensor) -> Tensor:
        return functional.avg_pool2d(features, 2)


class Up(Conv):
    """Nearest-neighbour doubling, then 3×3.

    Each output pixel sees only 2×2 inputs, so four such convolutions do it in 4/9 of the work.
    """

    def forward(self, features: Tensor, codes: Tensor | None = None) -> Tensor:
        count, _, rows, columns = features.shape
        result = _empty(features, count, self.out_channels, 2 * rows, 2 * columns)
        _, bias = self.cast(features.dtype)
        for row, taps in enumerate(_merged_taps(self.weight, 2)):
            for column, kernel in enumerate(_merged_taps(taps, 3)):
                kernel = kernel.to(features.dtype).contiguous(memory_format=torch.channels_last)
                shifted = _convolve(features, kernel, bias, (1, 1))
                result[:, :, row::2, column::2] = shifted[
                    :, :, row : row + rows, column : column + columns
                ]
        return result


class Shuffle(Conv):
    """Open-MAGVIT2's doubling: 3×3 to four times the channels, ordered (row, column, channel)."""

    def forward(self, features: Tensor, codes: Tensor | None = None) -> Tensor:
        return DepthToSpace(2)(super().forward(features))


class AdaptiveNorm(nn.Module):
    """Open-MAGVIT2's: the codes' spread and mean give each channel a scale and a shift."""

    def __init__(self, channels: int, dim: int, groups: int) -> None:
        super().__init__()
        self.norm = Norm(channels, groups, affine=False)
        self.gamma, self.beta = nn.Linear(dim, channels), nn.Linear(dim, channels)

    def forward(self, features: Tensor, codes: Tensor) -> Tensor:
        flat = codes.flatten(2)
        spread = (flat.var(2, correction=int(flat.shape[2] > 1)) + _EPSILON).sqrt()
        scale, shift = self.gamma(spread), self.beta(flat.mean(2))
        return self.norm(features).mul_(scale[..., None, None]).add_(shift[..., None, None])


def _merged_taps(kernel: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """For even and for odd outputs."""
    first, middle, last = kernel.unbind(axis)
    return torch.stack([first, middle + last], axis), torch.stack([first + middle, last], axis)


def _is_banded(features: Tensor, channels: int) -> bool:
    _, own, rows, columns = features.shape
    return features.is_cpu and max(own, channels) * rows * columns > _BAND_VALUES


def _norm_and_convolve(
    features: Tensor, norm: AnyNorm, conv: Conv, codes: Tensor, add_to: Tensor | None = None
) -> Tensor:
    weights, margins = conv.cast(features.dtype), (conv.kernel_size[0] // 2,) * 2
    if isinstance(norm, Norm) and _is_banded(features, conv.out_channels):
        return _convolve(features, *weights, margins, norm=norm, add_to=add_to)
    activated = functional.silu(norm(features, codes), inplace=True)
    return _convolve(activated, *weights, margins, add_to=add_to)


def _convolve(
    features: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    margins: Margins,
    *,
    stride: int = 1,
    norm: Norm | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """`norm`, and SiLU after it, come first. It is given only for a map that is done in bands."""
    (before, after), (channels, _, side, _) = margins, kernel.shape

    def convolve(part: Tensor, top: int, bottom: int) -> Tensor:
        # The convolution's own padding costs no copy, but is the same on both sides.
        down, across = min(top, bottom), min(before, after)
        if any(extra := (before - across, after - across, top - down, bottom - down)):
            part = functional.pad(part, extra)
        return functional.conv2d(part, kernel, bias, stride, (down, across))

    if not _is_banded(features, channels):
        result = convolve(features, before, after)
        return result if add_to is None else add_to.add_(result)
    count, inputs, height, width = features.shape
    rows, columns = ((length + before + after - side) // stride + 1 for length in (height, width))
    result = _empty(features, count, channels, rows, columns) if add_to is None else add_to
    band = max(1, _BAND_VALUES // (max(inputs, channels) * columns))
    for picture, target in zip(features.split(1), result.split(1), strict=True):
        activate = norm.activated(picture) if norm else None
        for start in range(0, rows, band):
            stop = min(rows, start + band)
            first, last = start * stride - before, (stop - 1) * stride - before + side
            part = picture[:, :, max(0, first) : last]
            part = convolve(
                activate(part) if activate else part, max(0, -first), max(0, last - height)
            )
            (Tensor.copy_ if add_to is None else Tensor.add_)(target[:, :, start:stop], part)
    return result


def _empty(like: Tensor, count: int, channels: int, rows: int, columns: int) -> Tensor:
    shape = (count, rows, columns, channels)
    if not like.is_cpu:
        return like.new_empty(shape).permute(0, 3, 1, 2)
    # NumPy asks for huge pages, which spares a large map thousands of page faults.
    memory = np.empty(shape, f"i{like.element_size()}")
    return torch.from_numpy(memory).view(like.dtype).permute(0, 3, 1, 2)
