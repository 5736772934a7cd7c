"""The layers that the networks are made of."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from vqtok.nn.padding import pad
from vqtok.runtime.precision import has_fast_bf16, has_onednn
from vqtok.runtime.tracing import is_exporting

_NORM_FLOOR = 0.01


def convolve(features: Tensor, kernel: Tensor, bias: Tensor, stride: int = 1) -> Tensor:
    """A dense convolution without padding.

    For inference on CUDA, and on a CPU without oneDNN, it is a matrix product over patches. In true
    fp32 cuDNN takes nearly twice as long, and it always adds a 1×1's bias in a second pass.
    """
    if not torch.is_grad_enabled():
        is_pointwise = kernel.shape[2] == 1
        if features.is_cuda and (is_pointwise or features.dtype == torch.float32):
            return convolve_by_product(features, kernel, bias, stride)
        if _lacks_onednn(features):
            return convolve_by_product(features, kernel, bias, stride)
        if features.is_cpu and is_pointwise and _is_onednn_passed_over(features):
            return torch.mkldnn_convolution(features, kernel, bias, (0, 0), (1, 1), (1, 1), 1)
    return functional.conv2d(features, kernel, bias, stride)


def _lacks_onednn(features: Tensor) -> bool:
    return features.is_cpu and not (is_exporting() or torch.is_grad_enabled() or has_onednn())


def _is_onednn_passed_over(features: Tensor) -> bool:
    """On one thread torch gives an fp32 1×1 to MKL, which is half as fast on AMD's processors."""
    is_plain = not (is_exporting() or torch.is_autocast_enabled("cpu"))
    return is_plain and torch.get_num_threads() == 1 and features.dtype == torch.float32


def convolve_by_shifts(features: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """A depthwise 3×3. Without oneDNN, torch's own takes one channel at a time."""
    padded, taps = features.permute(0, 2, 3, 1), kernel.flatten(1).T.contiguous()
    rows, columns = padded.shape[1] - 2, padded.shape[2] - 2
    first, *rest = (padded[:, y : y + rows, x : x + columns] for y in range(3) for x in range(3))
    total = torch.addcmul(bias, first, taps[0])
    for shifted, tap in zip(rest, taps[1:], strict=True):
        total.addcmul_(shifted, tap)
    return total.permute(0, 3, 1, 2)


def convolve_by_product(features: Tensor, kernel: Tensor, bias: Tensor, stride: int) -> Tensor:
    side = kernel.shape[2]
    patches = features.permute(0, 2, 3, 1).unfold(1, side, stride).unfold(2, side, stride)
    rows = patches.permute(0, 1, 2, 4, 5, 3).flatten(3)
    return functional.linear(rows, kernel.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)


class Conv(nn.Conv2d):
    """Its weights are drawn by `initialise`, so that building one leaves torch's seed alone."""

    bias: Tensor

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1
    ) -> None:
        super().__init__(
            inputs, outputs, kernel, stride, groups=groups, device="cpu", dtype=torch.float32
        )

    def reset_parameters(self) -> None:
        pass

    def forward(self, features: Tensor) -> Tensor:
        if self.groups > 1 and _lacks_onednn(features):
            return convolve_by_shifts(features, self.weight, self.bias)
        if self.groups > 1:
            return super().forward(features)
        return convolve(features, self.weight, self.bias, self.stride[0])

    @torch.no_grad()
    def initialise(self, generator: torch.Generator) -> None:
        bound = 1 / math.sqrt(self.weight[0].numel())
        for parameter in (self.weight, self.bias):
            parameter.uniform_(-bound, bound, generator=generator)


class PaddedConv(Conv):
    @property
    def margin(self) -> int:
        return (self.kernel_size[0] - self.stride[0] + 1) // 2

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(pad(features, (self.margin,) * 4))


class DepthToSpace(nn.Module):
    """Pixel shuffle with channels ordered (row, column, channel): a plain copy in NHWC memory."""

    def __init__(self, factor: int) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, features: Tensor) -> Tensor:
        count, channels, rows, columns = features.shape
        factor, kept = self.factor, channels // self.factor**2
        cells = features.permute(0, 2, 3, 1).reshape(count, rows, columns, factor, factor * kept)
        spread = cells.transpose(2, 3).reshape(count, rows * factor, columns * factor, kept)
        return spread.permute(0, 3, 1, 2)


def space_to_depth(features: Tensor, factor: int) -> Tensor:
    """The inverse of DepthToSpace."""
    count, channels, rows, columns = features.shape
    rows, columns = rows // factor, columns // factor
    cells = features.permute(0, 2, 3, 1).reshape(count, rows, factor, columns, factor * channels)
    return cells.transpose(2, 3).reshape(count, rows, columns, -1).permute(0, 3, 1, 2)


class Upsample(nn.Module):
    """A 4×4 transposed convolution of stride 2, in a form whose backward pass is twice as fast."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = PaddedConv(inputs, 4 * outputs, 2)
        self.spread = DepthToSpace(2)

    def forward(self, features: Tensor) -> Tensor:
        doubled = self.spread(self.conv(features))[:, :, 1:-1, 1:-1]
        return doubled.contiguous(memory_format=torch.channels_last)


class Folded(NamedTuple):
    """The weights of a block that realism changes."""

    hidden_bias: Tensor
    mix_weight: Tensor
    mix_bias: Tensor


class Block(nn.Module):
    """x + mix(hidden(x)), which starts as the identity and reaches one position around.

    With a dial, realism r adds r × `shift` to the hidden units before their activation, and
    scales the branch by 1 + r × `gain`. Both fold into weights, so they cost nothing.
    """

    mix: Conv

    def __init__(self, width: int, hidden_units: int, has_dial: bool) -> None:
        super().__init__()
        self.hidden_units, self.has_dial = hidden_units, has_dial
        if has_dial:
            self.shift = nn.Parameter(torch.zeros(hidden_units, dtype=torch.float32, device="cpu"))
            self.gain = nn.Parameter(self.shift.new_zeros(width))

    @torch.no_grad()
    def initialise(self, generator: torch.Generator) -> None:
        self.mix.weight.zero_()
        self.mix.bias.zero_()

    def forward(self, features: Tensor, realism: float = 0.0) -> Tensor:
        return self.branch(pad(features), self.folded(realism)).add_(features)

    def folded(self, realism: float) -> Folded:
        if not (self.has_dial and realism):
            return Folded(self.hidden_bias, self.mix.weight, self.mix.bias)
        scale = 1 + realism * self.gain
        return Folded(
            self.hidden_bias + realism * self.shift,
            self.mix.weight * scale[:, None, None, None],
            self.mix.bias * scale,
        )

    def fix_dial(self, realism: float) -> None:
        for own, folded in zip(self.folded(0), self.folded(realism), strict=True):
            own.copy_(folded)
        if self.has_dial:
            self.has_dial = False
            del self.shift, self.gain

    def branch(self, padded: Tensor, folded: Folded) -> Tensor:
        """What is added to the input, which comes with a margin of one position."""
        hidden = self.hidden(padded, folded.hidden_bias)
        return convolve(hidden, folded.mix_weight, folded.mix_bias)

    @property
    def hidden_bias(self) -> Tensor:
        raise NotImplementedError

    def hidden(self, padded: Tensor, bias: Tensor) -> Tensor:
        raise NotImplementedError


class PlainBlock(Block):
    """Its hidden units are ReLU(3×3(x))."""

    def __init__(self, width: int, has_dial: bool = False) -> None:
        super().__init__(width, width, has_dial)
        self.spatial = Conv(width, width, 3)
        self.mix = Conv(width, width)

    @property
    def hidden_bias(self) -> Tensor:
        return self.spatial.bias

    def hidden(self, padded: Tensor, bias: Tensor) -> Tensor:
        return convolve(padded, self.spatial.weight, bias).relu_()


class GatedBlock(Block):
    """Its hidden units are SiLU(a) · b, where [a, b] = widen(norm(depthwise 3×3(x))).

    The norm is over one position's channels, so the receptive field stays bounded.
    """

    def __init__(self, width: int, has_dial: bool = False) -> None:
        super().__init__(width, 4 * width, has_dial)
        self.spatial = Conv(width, width, 3, groups=width)
        self.widen = Conv(width, 4 * width)
        self.mix = Conv(2 * width, width)

    @torch.no_grad()
    def initialise(self, generator: torch.Generator) -> None:
        super().initialise(generator)
        self.spatial.weight[:, :, 1, 1] += 0.5  # so that a position first sees mostly itself

    @property
    def hidden_bias(self) -> Tensor:
        return self.widen.bias

    def hidden(self, padded: Tensor, bias: Tensor) -> Tensor:
        spread = self.spatial(padded)
        # It sums in fp32 in any case. Asking for that result costs a copy, which training is worth.
        dtype = torch.float32 if spread.requires_grad else None
        length = torch.linalg.vector_norm(spread, dim=1, keepdim=True, dtype=dtype).float()
        scale = (length.square() / spread.shape[1] + _NORM_FLOOR).rsqrt().to(spread.dtype)
        gate, value = zip(self.widen.weight.chunk(2), bias.chunk(2), strict=True)
        if torch.is_grad_enabled():
            normed = spread * scale
            return functional.silu(convolve(normed, *gate)) * convolve(normed, *value)
        normed = spread.mul_(scale)
        return _silu_of_pointwise(normed, *gate).mul_(convolve(normed, *value))


def _silu_of_pointwise(features: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """In bf16, SiLU alone would take a tenth as long as a block's products. oneDNN fuses it."""
    if kernel.dtype == torch.bfloat16 and has_fast_bf16(features.device) and not is_exporting():
        plain = [0, 0], [1, 1], [1, 1], 1  # padding, stride, dilation and groups
        fused: Tensor = torch.ops.mkldnn._convolution_pointwise(
            features, kernel, bias, *plain, "swish", [], ""
        )
        return fused
    return functional.silu(convolve(features, kernel, bias), inplace=True)


BLOCKS = {"plain": PlainBlock, "gated": GatedBlock}


def initialise(network: nn.Module, generator: torch.Generator) -> None:
    """Inner modules first, so that a block has the last word on its convolutions."""
    network.apply(lambda m: m.initialise(generator) if isinstance(m, Conv | Block) else None)
