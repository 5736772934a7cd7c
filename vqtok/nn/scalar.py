"""Quantizers that round each channel, and so have no codebook to learn or search."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from vqtok.nn.quantizers import Quantized, Quantizer
from vqtok.runtime.precision import without_autocast


class FiniteScalarQuantizer(Quantizer):
    """FSQ, arXiv 2309.15505: each channel is bounded, then rounded to one of its levels."""

    levels: Tensor
    place_values: Tensor

    def __init__(self, levels: Sequence[int]) -> None:
        super().__init__()
        if min(levels) < 2:
            raise ValueError("every FSQ channel needs at least 2 levels")
        self.size = math.prod(levels)
        self.register_buffer("levels", torch.tensor(levels, device="cpu"), persistent=False)
        place_values = torch.tensor([1, *levels[:-1]], device="cpu").cumprod(0)
        self.register_buffer("place_values", place_values, persistent=False)

    def forward(self, latents: Tensor) -> Quantized:
        with without_autocast(latents.device):
            indices = self.indices_of(latents)
            bounded = self._scaled(self._bound(latents))
            codes = self.codes_of(indices) + (bounded - bounded.detach())
            zero = bounded.new_zeros(())
            return Quantized(codes, indices, bounded.detach(), zero, zero)

    @torch.no_grad()
    def indices_of(self, latents: Tensor) -> Tensor:
        digits = self._bound(latents).nan_to_num().round().long() + self.levels // 2
        # The margin in `_bound` can round past the last level when there are very many.
        digits = digits.clamp(min=0).minimum(self.levels - 1)
        digits = torch.where(self.levels == 2, (latents > 0).long(), digits)
        return (digits * self.place_values).sum(-1)

    def codes_of(self, indices: Tensor) -> Tensor:
        digits = indices[..., None] // self.place_values % self.levels
        return self._scaled((digits - self.levels // 2).float())

    def _bound(self, latents: Tensor) -> Tensor:
        half_range = (self.levels - 1).float() * 1.001 / 2
        # An even number of levels sits off centre, so that 0 is still one of them.
        offset = (self.levels % 2 == 0).float() * 0.5
        shift = (offset / half_range).atanh() * (self.levels > 2)
        return (latents.float() + shift).tanh() * half_range - offset

    def _scaled(self, steps: Tensor) -> Tensor:
        """To −1..1. Two levels are −1 and 1."""
        return torch.where(self.levels == 2, 2 * steps + 1, steps / (self.levels // 2))


class LookupFreeQuantizer(FiniteScalarQuantizer):
    """LFQ, arXiv 2310.05737: FSQ with two levels, trained with an entropy term and no bound.

    The term asks each latent to be sure of its code, and a batch to use all codes evenly.
    """

    def __init__(
        self, bits: int, *, gamma: float = 0.25, entropy_weight: float = 0.1, sharpness: float = 100
    ) -> None:
        super().__init__([2] * bits)
        self.gamma, self.entropy_weight, self.sharpness = gamma, entropy_weight, sharpness

    def forward(self, latents: Tensor) -> Quantized:
        with without_autocast(latents.device):
            latents = latents.float()
            indices = self.indices_of(latents)
            codes = self.codes_of(indices)
            return Quantized(
                codes=codes + (latents - latents.detach()),
                indices=indices,
                latents=latents.detach(),
                codebook_loss=self.entropy_weight * self._entropy_term(latents),
                commitment_loss=self.gamma * functional.mse_loss(latents, codes),
            )

    def _entropy_term(self, latents: Tensor) -> Tensor:
        """A softmax over all codes is a product over bits, so it is never built whole."""
        logits = 4 * self.sharpness * latents.reshape(-1, latents.shape[-1])
        ones = logits.sigmoid()
        own = (functional.softplus(logits) - ones * logits).sum(1).mean()
        low, high = (_joint(half) for half in ones.tensor_split(2, 1))
        shares = low.T @ high / len(ones)
        return own + (shares * shares.clamp(min=1e-10).log()).sum()


def _joint(ones: Tensor) -> Tensor:
    """(N, b) chances that each bit is set -> (N, 2ᵇ) chances of each pattern."""
    joint = ones.new_ones(len(ones), 1)
    for bit in ones.unbind(1):
        joint = torch.cat([joint * (1 - bit[:, None]), joint * bit[:, None]], 1)
    return joint
