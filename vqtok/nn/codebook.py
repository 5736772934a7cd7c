"""The parts that look after a learned codebook: its start, its update, and revival."""

import torch
from torch import Tensor, nn

from vqtok.distributed import ProcessGroup
from vqtok.nn.lookup import nearest_codes

PATIENCE = 40.0


class UniformStart(nn.Module):
    """The textbook start: every value uniform in ±1/K, whatever the data."""

    def __init__(self, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self.generator = generator

    def forward(self, latents: Tensor, size: int) -> Tensor:
        draws = torch.rand(size, latents.shape[1], generator=self.generator, device="cpu")
        return ((2 * draws - 1) / size).to(latents)


class KMeansStart(nn.Module):
    """Lloyd's algorithm on (N, d) encoder outputs."""

    def __init__(self, iterations: int = 5, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self.iterations, self.generator = iterations, generator

    def forward(self, latents: Tensor, size: int) -> Tensor:
        order = torch.randperm(max(size, len(latents)), generator=self.generator, device="cpu")
        codes = latents[order[:size].to(latents.device) % len(latents)]
        # Flat regions and small samples repeat latents, and a twin code could never win.
        noise = torch.randn(codes.shape, generator=self.generator, device="cpu").to(codes)
        codes = codes + 1e-3 * latents.std(correction=0) * noise
        for _ in range(self.iterations):
            indices = nearest_codes(latents, codes)
            counts = torch.bincount(indices, minlength=size)[:, None]
            sums = torch.zeros_like(codes).index_add_(0, indices, latents)
            codes = torch.where(counts > 0, sums / counts, codes)
        return codes


class CodebookUpdate(nn.Module):
    """How codes follow their latents. This base class leaves them where they are."""

    beta = 0.0

    def observe(self, codebook: Tensor, sums: Tensor, counts: Tensor) -> None:
        """See one batch: the (K, d) sums of each code's latents, and their (K,) counts."""

    def forget(self, replaced: Tensor) -> None:
        """Drop the history of the codes that a (K,) mask marks."""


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
        self.register_buffer("counts", torch.ones(size, dtype=torch.float32, device="cpu"))

    def observe(self, codebook: Tensor, sums: Tensor, counts: Tensor) -> None:
        self.counts.mul_(self.decay).add_(counts).clamp_(min=1e-6)
        codebook += (sums - counts[:, None] * codebook) / self.counts[:, None]

    def forget(self, replaced: Tensor) -> None:
        self.counts.masked_fill_(replaced, 1.0)


class Revival(nn.Module):
    """Moves a code idle for `patience` × K tokens onto a badly quantized latent."""

    idle_tokens: Tensor

    def __init__(self, size: int, patience: float = PATIENCE) -> None:
        super().__init__()
        self.limit = round(patience * size)
        self.register_buffer("idle_tokens", torch.zeros(size, dtype=torch.int64, device="cpu"))

    def forward(
        self, codebook: Tensor, latents: Tensor, errors: Tensor, counts: Tensor, group: ProcessGroup
    ) -> Tensor:
        """Replace dead rows of `codebook` in place, and return their mask.

        No shape here depends on how many are dead, so an accelerator never waits for the host.
        """
        self.idle_tokens.add_(len(latents) * group.size).masked_fill_(counts > 0, 0)
        dead = self.idle_tokens > self.limit
        # Spread a mass revival over batches, or all the new codes would come from a few images.
        turns = dead.cumsum(0)
        dead &= turns <= max(1, len(latents) // 8)
        # Evenly spaced draws from the errors' running total: the batch is random already.
        totals = (errors.nan_to_num(0.0, 0.0) + 1e-20).cumsum(0)
        draws = (turns - 0.5) / dead.sum().clamp(min=1) * totals[-1]
        drawn = torch.searchsorted(totals, draws).clamp_(max=len(latents) - 1)
        codebook.copy_(torch.where(dead[:, None], group.broadcast(latents[drawn]), codebook))
        self.idle_tokens.masked_fill_(dead, 0)
        return dead
