"""The realism stage's discriminators: one on pixels, and two on features that LPIPS has anyway."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from vqtok.nn.blocks import Conv, space_to_depth

_SPECTRAL_NORM = 2.0
_DETAIL_GAIN = 12

Weights = list[list[tuple[Tensor, Tensor]]]  # each branch's kernels and biases


class _NormalisedConv(Conv):
    """Its kernel is used at a fixed spectral norm, which one power iteration a step tracks."""

    direction: Tensor

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__(inputs, outputs, kernel)
        self.register_buffer("direction", self.bias.new_full((outputs,), outputs**-0.5))

    def kernel(self, *, iterate: bool) -> Tensor:
        matrix = self.weight.permute(0, 2, 3, 1).flatten(1)
        with torch.no_grad():
            right = functional.normalize(self.direction @ matrix, dim=0)
            left = functional.normalize(matrix @ right, dim=0)
            if iterate:
                self.direction.copy_(left)
        return self.weight * (_SPECTRAL_NORM / (left @ (matrix @ right)))


class Critic(nn.Module):
    """`feature_widths` are those of VGG's third and fourth stages."""

    def __init__(self, feature_widths: Sequence[int]) -> None:
        super().__init__()
        shallow, deep = feature_widths
        self.branches = nn.ModuleList(
            [
                _branch(Conv(24, 64, 3), (128, 4), (256, 4), (256, 3)),
                _branch(Conv(shallow, shallow // 2), (shallow // 2, 3)),
                _branch(Conv(deep, deep // 2), (deep // 2, 3)),
            ]
        )

    def weights(self, *, iterate: bool) -> Weights:
        """Taken once a step, and used for both sides' losses."""
        return [
            [
                (c.kernel(iterate=iterate) if isinstance(c, _NormalisedConv) else c.weight, c.bias)
                for c in branch.modules()
                if isinstance(c, Conv)
            ]
            for branch in self.branches
        ]


def evidence(pixels: Tensor, features: Sequence[Tensor]) -> list[Tensor]:
    """What each branch sees of pictures, given their VGG features."""
    # Fine texture is faint. Without an amplified copy, the pixel branch stays at chance.
    detail = pixels - functional.avg_pool2d(pixels, 3, 1, 1, count_include_pad=False)
    both = space_to_depth(torch.cat([pixels, (_DETAIL_GAIN * detail).asinh()], 1), 2)
    return [both.to(features[0].dtype), features[2].log1p(), features[3].log1p()]


def scores(weights: Weights, seen: Sequence[Tensor]) -> list[Tensor]:
    """Each branch's (N, h, w) logits that a picture is real."""
    found = []
    for branch, values in zip(weights, seen, strict=True):
        for depth, (kernel, bias) in enumerate(branch):
            side = kernel.shape[2]
            values = functional.leaky_relu(values, 0.2) if depth else values
            values = functional.conv2d(values, kernel, bias, 1 + (side == 4), int(side > 1))
        found.append(values.float().mean(1))
    return found


def _branch(first: Conv, *layers: tuple[int, int]) -> nn.ModuleList:
    """`layers` are the width and kernel size of those between the first and the last."""
    convs = [first]
    for width, kernel in layers:
        convs.append(_NormalisedConv(convs[-1].out_channels, width, kernel))
    return nn.ModuleList([*convs, Conv(convs[-1].out_channels, 8)])
