"""LPIPS with VGG-16 (Zhang et al., arXiv 1801.03924), for measuring and for training."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from vqtok.errors import VqtokError, cause_of, damaged, require_extra
from vqtok.models import hub
from vqtok.models.autoencoder import to_unit_range
from vqtok.runtime.precision import full_precision
from vqtok.runtime.tiling import tiles

_BACKBONE = "hf://timm/vgg16.tv_in1k/model.safetensors"
# VGG's convolutions, by their numbers in its `features`.
STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
# In cells of the coarsest stage. The halo covers VGG's receptive field.
_CELL, _TILE, _HALO = 16, 48, 6


class Lpips(nn.Module):
    """`weights` has VGG's `features.N.weight` and `.bias`, and each stage's `channels.K`."""

    centre: Tensor
    spread: Tensor

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, values in weights.items():
            layout = torch.channels_last if values.ndim == 4 else torch.contiguous_format
            self.register_buffer(name.replace(".", "_"), values.contiguous(memory_format=layout))
        like = weights["channels.0"]
        self.register_buffer("centre", like.new_tensor([-0.030, -0.088, -0.188])[:, None, None])
        self.register_buffer("spread", like.new_tensor([0.458, 0.448, 0.450])[:, None, None])

    def features(self, pixels: Tensor) -> list[Tensor]:
        """(N, 3, H, W) in −1..1 -> each stage's last activations."""
        found: list[Tensor] = []
        values = (pixels - self.centre) / self.spread
        for stage in STAGES:
            values = functional.max_pool2d(values, 2) if found else values
            for layer in stage:
                weight, bias = (getattr(self, f"features_{layer}_{k}") for k in ("weight", "bias"))
                values = functional.conv2d(values, weight, bias, padding=1).relu_()
            found.append(values)
        return found

    def maps(self, first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
        """Each stage's (N, h, w) distances. LPIPS is the sum of their means."""
        return [
            ((_unit(a) - _unit(b)).square() * getattr(self, f"channels_{stage}")).sum(-1)
            for stage, (a, b) in enumerate(zip(first, second, strict=True))
        ]

    @torch.no_grad()
    def compare(self, originals: np.ndarray, decoded: np.ndarray) -> Sequence[float | None]:
        """Of two (N, H, W, 3) uint8 batches, in tiles. None under 16 pixels a side."""
        count, height, width, _ = originals.shape
        if min(height, width) < _CELL:
            return [None] * count
        device, together = self.centre.device, max(1, (_TILE * _CELL) ** 2 // (height * width))
        totals = np.zeros(count)
        with full_precision(device):
            for batch in (slice(start, start + together) for start in range(0, count, together)):
                for tile in tiles(-(-height // _CELL), -(-width // _CELL), _TILE, _HALO):
                    area = (batch, *(span.scaled(_CELL).read for span in tile))
                    pair = (torch.from_numpy(x[area]).to(device) for x in (originals, decoded))
                    maps = self.maps(*(self.features(to_unit_range(x)) for x in pair))
                    for stage, distances in enumerate(maps):
                        kept = distances[:, *(span.scaled(_CELL >> stage).keep for span in tile)]
                        positions = (height >> stage) * (width >> stage)
                        totals[batch] += kept.sum((1, 2)).cpu().numpy() / positions
        return totals.tolist()


def load_lpips(purpose: str) -> Lpips:
    """The backbone comes from the Hugging Face Hub on first use, and then from its cache."""
    require_extra("perceptual", purpose, "huggingface_hub")
    if (path := hub.cached(_BACKBONE) or hub.fetch(_BACKBONE)) is None:
        raise VqtokError(f"{_BACKBONE}: is no longer there, and LPIPS needs it. Upgrade vqtok.")
    names = [f"features.{n}.{k}" for stage in STAGES for n in stage for k in ("weight", "bias")]
    try:
        with safe_open(path, "pt") as file:
            weights = {name: file.get_tensor(name).clone() for name in names}
    except SafetensorError as error:
        raise damaged(path, cause_of(error)) from error
    return Lpips(weights | load_file(Path(__file__).with_name("lpips.safetensors")))


def _unit(features: Tensor) -> Tensor:
    values = features.float().permute(0, 2, 3, 1)
    return values * (values.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
