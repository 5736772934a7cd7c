"""The parts that look after a learned codebook: its start, its update, and revival."""

import torch
from torch import Tensor, nn

from vqtok.nn.ranks import from_first_rank, sum_over_ranks, world_size
from vqtok.nn.search import nearest_codes

PATIENCE = 40.0


class UniformStart(nn.Module):
    """The textbook start: every value uniform in ±1/K, whatever the data."""

    def forward(self, latents: Tensor, size: int) -> Tensor:
        return latents.new_empty(size, latents.shape[1]).uniform_(-1 / size, 1 / size)


class KMeansStart(nn.Module):
    """Lloyd's algorithm on (N, d) encoder outputs."""

    def __init__(self, iterations: int = 5) -> None:
        super().__init__()
        self.iterations = iterations

    def forward(self, latents: Tensor, size: int) -> Tensor:
        order = torch.randperm(max(size, len(latents)), device=latents.device)
        codes = latents[order[:size] % len(latents)]
        # Flat regions and small samples repeat latents, and a twin code could never win.
        codes = codes + 1e-3 * latents.std(correction=0) * torch.randn_like(codes)
        for _ in range(self.iterations):
            indices = nearest_codes(latents, codes)
            counts = torch.bincount(indices, minlength=size)[:, None]
            sums = torch.zeros_like(codes).index_add_(0, indices, latents)
            codes = torch.where(counts > 0, sums / counts, codes)
        return codes


class CodebookUpdate(nn.Module):
    """How codes follow their latents. This base class leaves them where they are."""

    beta = 0.0

    def observe(self, codebook: Tensor, latents: Tensor, indices: Tensor, counts: Tensor) -> None:
        """See one batch. `counts` is (K,), already summed over ranks."""

    def forget(self, indices: Tensor) -> None:
        """Drop the history of codes that were just replaced."""


class LossUpdate(CodebookUpdate):
    """The optimizer moves the codes, through the term β‖q − sg[z]‖²."""

    def __init__(self, beta: float = 1.0) -> None:
        super().__init__()
        self.beta = beta


class EMAUpdate(CodebookUpdate):
    """Each code is the exponentially weighted mean of the latents assigned to it."""

    counts: Tensor

    def __init__(self, size: int, decay: float = 0.99) -> None:
        super().__init__()
        self.decay = decay
        # The running sum is always counts × code, so it cannot go stale when a code is replaced.
        self.register_buffer("counts", torch.ones(size))

    def observe(self, codebook: Tensor, latents: Tensor, indices: Tensor, counts: Tensor) -> None:
        sums = sum_over_ranks(torch.zeros_like(codebook).index_add_(0, indices, latents))
        self.counts.mul_(self.decay).add_(counts).clamp_(min=1e-6)
        codebook += (sums - counts[:, None] * codebook) / self.counts[:, None]

    def forget(self, indices: Tensor) -> None:
        self.counts[indices] = 1.0


class Revival(nn.Module):
    """Moves a code idle for `patience` × K tokens onto a badly quantized latent."""

    idle_tokens: Tensor

    def __init__(self, size: int, patience: float = PATIENCE) -> None:
        super().__init__()
        self.limit = round(patience * size)
        self.register_buffer("idle_tokens", torch.zeros(size, dtype=torch.int64))

    def forward(self, codebook: Tensor, latents: Tensor, errors: Tensor, counts: Tensor) -> Tensor:
        """Replace dead rows of `codebook` in place, and return their indices."""
        tokens = int(counts.sum())
        self.idle_tokens.add_(tokens).masked_fill_(counts > 0, 0)
        # Spread a mass revival over batches, or all the new codes would come from a few images.
        most = max(1, tokens // (8 * world_size()))
        dead = (self.idle_tokens > self.limit).nonzero()[:most, 0]
        if len(dead):
            weights = errors.nan_to_num(0.0, 0.0) + 1e-20
            drawn = torch.multinomial(weights, len(dead), replacement=len(dead) > len(latents))
            codebook[dead] = from_first_rank(latents[drawn])
            self.idle_tokens[dead] = 0
        return dead
