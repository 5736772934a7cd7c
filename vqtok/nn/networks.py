"""The encoder and decoder: convolutions only, so the receptive field is bounded."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from vqtok.nn.blocks import BLOCKS, Block, Conv, DepthToSpace, PaddedConv, Upsample
from vqtok.runtime.precision import without_autocast


class Stage(NamedTuple):
    width: int
    blocks: int
    kind: str = "plain"

    def build(self, has_dial: bool = False) -> list[nn.Module]:
        return [BLOCKS[self.kind](self.width, has_dial) for _ in range(self.blocks)]


class Encoder(nn.Module):
    """(N, 3, H, W) pixels in −1..1 -> (N, H / stride, W / stride, d) fp32 latents.

    Stages are finest first. `halo` is how many tokens around a token can change it.
    """

    def __init__(self, stride: int, stages: Sequence[Stage], dim: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        channels, spacing, reach = 3, 1, 0
        for number, stage in enumerate(stages):
            step = 2 if number else stride >> (len(stages) - 1)
            layers += [PaddedConv(channels, stage.width, 2 * step, step), *stage.build()]
            reach += spacing * step // 2 + stage.blocks * spacing * step
            channels, spacing = stage.width, spacing * step
        self.layers = nn.Sequential(*layers)
        self.project = Conv(channels, dim)
        self.halo = math.ceil(reach / stride)

    @property
    def first(self) -> PaddedConv:
        return cast(PaddedConv, self.layers[0])

    def forward(self, pixels: Tensor) -> Tensor:
        return self.latents_of(self.layers(pixels))

    def frozen(self, dtype: torch.dtype) -> "Encoder":
        """A copy for inference. Its last layer stays in fp32."""
        result = deepcopy(self).requires_grad_(False)
        result.layers.to(dtype)
        return result

    def latents_of(self, features: Tensor) -> Tensor:
        # bf16 latents are too coarse to tell neighbouring codes apart.
        with without_autocast(features.device):
            return self.project(features.float()).permute(0, 2, 3, 1)


class Decoder(nn.Module):
    """(N, h, w, d) codes -> (N, 3, h × stride, w × stride) pixels in about −1..1.

    `halo` is how many tokens around a token can change its pixels. The dial is in its blocks, or
    else in a `twin`: the weights for realism 1, which are blended with its own.
    """

    def __init__(
        self, stride: int, stages: Sequence[Stage], dim: int, has_dial: bool, has_twin: bool = False
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = [PaddedConv(dim, stages[-1].width, 3)]
        spacing = reach = stride
        for number, stage in reversed(list(enumerate(stages))):
            layers += stage.build(has_dial and not has_twin)
            reach += (stage.blocks + 1) * spacing
            if number:
                layers += [Upsample(stage.width, stages[number - 1].width)]
                spacing //= 2
        layers += [PaddedConv(stages[0].width, 3 * spacing**2, 3), DepthToSpace(spacing)]
        self.layers = nn.Sequential(*layers)
        self.halo = math.ceil(reach / stride)
        self.twin = Decoder(stride, stages, dim, False) if has_twin else None

    def at(self, realism: float) -> "Decoder":
        """The decoder to run at this realism. Only 0 and 1 pass gradients to a twin's weights."""
        if self.twin is None or realism == 0:
            return self
        return self.twin if realism == 1 else self.frozen(realism)

    @torch.no_grad()
    def frozen(self, realism: float, dtype: torch.dtype = torch.float32) -> "Decoder":
        """A copy for inference, with no dial: this realism is in its weights."""
        result = deepcopy(self, {id(self.twin): None}).requires_grad_(False)
        if self.twin:
            for own, other in zip(result.parameters(), self.twin.parameters(), strict=True):
                own.copy_(other.lerp(own, 1 - realism))
        for layer in result.layers:
            if isinstance(layer, Block):
                layer.fix_dial(realism)
        return result.to(dtype)

    def copy_from(self, source: "Decoder") -> None:
        """Take the weights of a decoder with no more blocks. Extra blocks stay the identity."""
        remaining = list(source.layers)
        for layer in self.layers:
            if type(layer) is type(remaining[0]):
                layer.load_state_dict(remaining.pop(0).state_dict(), strict=False)
        if self.twin:
            self.twin.layers.load_state_dict(self.layers.state_dict())  # extra blocks start alike
            self.twin.copy_from(source.twin or source)

    def forward(self, codes: Tensor, realism: float = 0.0) -> Tensor:
        features = codes.permute(0, 3, 1, 2)
        for layer in self.at(realism).layers:
            features = layer(features, realism) if isinstance(layer, Block) else layer(features)
        return features
