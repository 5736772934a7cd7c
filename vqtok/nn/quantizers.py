"""Quantizers: plain modules from (..., d) latents to codes and their indices."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from vqtok.nn.codebook import CodebookUpdate, KMeansStart, Revival
from vqtok.nn.estimators import GradientEstimator, StraightThrough
from vqtok.nn.ranks import from_first_rank, sum_over_ranks
from vqtok.nn.search import CodeSearch


class Quantized(NamedTuple):
    codes: Tensor  # (..., d): q in value, with the estimator's gradient
    indices: Tensor  # (...), int64
    latents: Tensor  # (..., d): z as it was compared with the codes, detached
    codebook_loss: Tensor  # β‖q − sg[z]‖², mean over elements
    commitment_loss: Tensor  # γ‖z − sg[q]‖², mean over elements
    revived: int = 0

    @property
    def loss(self) -> Tensor:
        return self.codebook_loss + self.commitment_loss


class Quantizer(nn.Module):
    """What a model needs from any quantizer. All of it runs in fp32, also under autocast."""

    size: int

    def indices_of(self, latents: Tensor) -> Tensor:
        """(..., d) -> (...), with no effect on training state."""
        raise NotImplementedError

    def codes_of(self, indices: Tensor) -> Tensor:
        """(...) -> (..., d)."""
        raise NotImplementedError


class Cosine(nn.Module):
    """Lookup by angle: latents and codes are both put on the unit sphere."""

    def forward(self, vectors: Tensor) -> Tensor:
        return functional.normalize(vectors, dim=-1)


class VectorQuantizer(Quantizer):
    """Nearest-code quantization, composed of parts.

    In training mode a forward pass also starts, updates and revives codes. The defaults are a
    k-means start, Euclidean lookup, the straight-through gradient and no revival.
    """

    started: Tensor

    def __init__(
        self,
        size: int,
        dim: int,
        *,
        update: CodebookUpdate,
        gamma: float = 0.25,
        estimator: GradientEstimator | None = None,
        start: nn.Module | None = None,
        lookup: nn.Module | None = None,
        revival: Revival | None = None,
    ) -> None:
        super().__init__()
        self.size = size
        self.gamma = gamma
        self.update = update
        self.estimator = estimator or StraightThrough()
        self.start = start or KMeansStart()
        self.lookup = lookup or nn.Identity()
        self.revival = revival
        self.codebook = nn.Parameter(torch.randn(size, dim), requires_grad=update.beta > 0)
        self.register_buffer("started", torch.tensor(False))
        self._search: CodeSearch | None = None

    @torch.no_grad()
    def start_from(self, latents: Tensor) -> None:
        """Place the codes. Without this call, the first training batch places them."""
        flat = self.lookup(latents.float()).reshape(-1, self.codebook.shape[1])
        self.codebook.copy_(from_first_rank(self.start(flat, self.size)))
        self.started.fill_(True)

    def forward(self, latents: Tensor) -> Quantized:
        with torch.autocast(latents.device.type, enabled=False):
            if self.training and not self.started:
                self.start_from(latents)
            indices = self.indices_of(latents)
            latents = self.lookup(latents.float())
            codes = self.codes_of(indices)
            return Quantized(
                codes=self.estimator(latents, codes),
                indices=indices,
                latents=latents.detach(),
                codebook_loss=self.update.beta * functional.mse_loss(codes, latents.detach()),
                commitment_loss=self.gamma * functional.mse_loss(latents, codes.detach()),
                revived=self._maintain(latents, codes, indices) if self.training else 0,
            )

    @torch.no_grad()
    def indices_of(self, latents: Tensor) -> Tensor:
        codebook, search = self.lookup(self.codebook), self._search
        if not (
            search and search.codebook.device == codebook.device and search.codebook.equal(codebook)
        ):
            search = self._search = CodeSearch(codebook)
        return search(self.lookup(latents.float()))

    def codes_of(self, indices: Tensor) -> Tensor:
        # Unlike plain indexing, embedding has a deterministic backward pass on the CPU.
        return self.lookup(functional.embedding(indices, self.codebook))

    @torch.no_grad()
    def _maintain(self, latents: Tensor, codes: Tensor, indices: Tensor) -> int:
        indices = indices.reshape(-1)
        errors = (latents - codes).square().sum(-1).reshape(-1)
        latents = latents.reshape(len(indices), -1)
        counts = sum_over_ranks(torch.bincount(indices, minlength=self.size))
        self.update.observe(self.codebook, latents, indices, counts)
        if self.revival is None:
            return 0
        revived = self.revival(self.codebook, latents, errors, counts)
        self.update.forget(revived)
        return len(revived)


class FiniteScalarQuantizer(Quantizer):
    """FSQ, arXiv 2309.15505: each channel is bounded, then rounded to one of its levels."""

    levels: Tensor
    place_values: Tensor

    def __init__(self, levels: Sequence[int]) -> None:
        super().__init__()
        if min(levels) < 3:
            raise ValueError("every FSQ channel needs at least 3 levels")
        self.size = math.prod(levels)
        self.register_buffer("levels", torch.tensor(levels), persistent=False)
        place_values = torch.tensor([1, *levels[:-1]]).cumprod(0)
        self.register_buffer("place_values", place_values, persistent=False)

    def forward(self, latents: Tensor) -> Quantized:
        with torch.autocast(latents.device.type, enabled=False):
            indices = self.indices_of(latents)
            bounded = self._bound(latents) / (self.levels // 2)
            codes = self.codes_of(indices) + (bounded - bounded.detach())
            zero = bounded.new_zeros(())
            return Quantized(codes, indices, bounded.detach(), zero, zero)

    @torch.no_grad()
    def indices_of(self, latents: Tensor) -> Tensor:
        digits = self._bound(latents).nan_to_num().round().long() + self.levels // 2
        # The margin in `_bound` can round past the last level when there are very many.
        return (digits.clamp(min=0).minimum(self.levels - 1) * self.place_values).sum(-1)

    def codes_of(self, indices: Tensor) -> Tensor:
        digits = indices[..., None] // self.place_values % self.levels
        return (digits - self.levels // 2) / (self.levels // 2)

    def _bound(self, latents: Tensor) -> Tensor:
        half_range = (self.levels - 1) * 1.001 / 2
        # An even number of levels sits off centre, so that 0 is still one of them.
        offset = (self.levels % 2 == 0) * 0.5
        return (latents.float() + (offset / half_range).atanh()).tanh() * half_range - offset
