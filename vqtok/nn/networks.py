"""The encoder and decoder: convolutions only, so the receptive field is bounded.

Borders are padded by replication. A flat image then gives one token everywhere, and its edges
come back like its middle.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vqtok.nn.winograd import winograd_conv, winograd_is_faster


class PaddedConv(nn.Conv2d):
    """A convolution whose input is padded by replication."""

    bias: Tensor

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, kernel, stride)
        self.margin = (kernel - stride + 1) // 2

    def forward(self, features: Tensor) -> Tensor:
        if self.training and self.kernel_size == (3, 3) and winograd_is_faster(features):
            return winograd_conv(features, self.weight, self.bias)
        # Autocast would pad in fp32, at the cost of two more copies of every feature map.
        with torch.autocast(features.device.type, enabled=False):
            padded = nn.functional.pad(features, (self.margin,) * 4, mode="replicate")
        return super().forward(padded)


class DepthToSpace(nn.Module):
    """Pixel shuffle with channels ordered (row, column, channel): a plain copy in NHWC memory."""

    def __init__(self, factor: int) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, features: Tensor) -> Tensor:
        count, _, rows, columns = features.shape
        cells = features.permute(0, 2, 3, 1).reshape(count, rows, columns, self.factor, -1)
        spread = cells.transpose(2, 3).reshape(count, rows * self.factor, columns * self.factor, -1)
        return spread.permute(0, 3, 1, 2)


class Block(nn.Module):
    """x + 1×1(ReLU(3×3(x))), which starts as the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.spatial = PaddedConv(width, width, 3)
        self.mix = nn.Conv2d(width, width, 1)
        for parameter in self.mix.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        return self.mix(self.spatial(features).relu_()).add_(features)


class Upsample(nn.Module):
    """A 4×4 transposed convolution of stride 2, in a form whose backward pass is twice as fast."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = PaddedConv(inputs, 4 * outputs, 2)
        self.spread = DepthToSpace(2)

    def forward(self, features: Tensor) -> Tensor:
        doubled = self.spread(self.conv(features))[:, :, 1:-1, 1:-1]
        return doubled.contiguous(memory_format=torch.channels_last)


class Encoder(nn.Module):
    """(N, 3, H, W) pixels in −1..1 -> (N, H / stride, W / stride, d) fp32 latents.

    `halo` is how many tokens around a token can change it.
    """

    def __init__(self, stride: int, widths: Sequence[int], blocks: Sequence[int], dim: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        channels, spacing, reach = 3, 1, 0
        for stage, (width, count) in enumerate(zip(widths, blocks, strict=True)):
            step = 2 if stage else stride >> (len(widths) - 1)
            layers += [PaddedConv(channels, width, 2 * step, step)]
            layers += [Block(width) for _ in range(count)]
            reach += spacing * step // 2 + count * spacing * step
            channels, spacing = width, spacing * step
        self.layers = nn.Sequential(*layers)
        self.project = nn.Conv2d(channels, dim, 1)
        self.halo = math.ceil(reach / stride)

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.layers(pixels)
        # bf16 latents are too coarse to tell neighbouring codes apart.
        with torch.autocast(pixels.device.type, enabled=False):
            return self.project(features.float()).permute(0, 2, 3, 1)


class Decoder(nn.Module):
    """(N, h, w, d) codes -> (N, 3, h × stride, w × stride) pixels in about −1..1.

    `halo` is how many tokens around a token can change its pixels.
    """

    def __init__(self, stride: int, widths: Sequence[int], blocks: Sequence[int], dim: int) -> None:
        super().__init__()
        layers: list[nn.Module] = [PaddedConv(dim, widths[-1], 3)]
        spacing = reach = stride
        for stage in reversed(range(len(widths))):
            layers += [Block(widths[stage]) for _ in range(blocks[stage])]
            reach += (blocks[stage] + 1) * spacing
            if stage:
                layers += [Upsample(widths[stage], widths[stage - 1])]
                spacing //= 2
        layers += [PaddedConv(widths[0], 3 * spacing**2, 3), DepthToSpace(spacing)]
        self.layers = nn.Sequential(*layers)
        self.halo = math.ceil(reach / stride)

    def copy_from(self, source: "Decoder") -> None:
        """Take the weights of a decoder with no more blocks. Extra blocks stay the identity."""
        remaining = list(source.layers)
        for layer in self.layers:
            if type(layer) is type(remaining[0]):
                layer.load_state_dict(remaining.pop(0).state_dict())

    def forward(self, codes: Tensor) -> Tensor:
        return self.layers(codes.permute(0, 3, 1, 2))
