"""Quantizers: plain modules from (..., d) latents to codes and their indices."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from vqtok.distributed import ProcessGroup, default_group
from vqtok.nn.codebook import CodebookUpdate, KMeansStart, LossUpdate, Revival
from vqtok.nn.estimators import GradientEstimator, StraightThrough
from vqtok.nn.lookup import nearest_codes
from vqtok.nn.search import CodeSearch
from vqtok.runtime.precision import without_autocast
from vqtok.runtime.tracing import is_exporting


class Quantized(NamedTuple):
    codes: Tensor  # (..., d): q in value, with the estimator's gradient
    indices: Tensor  # (...), int64
    latents: Tensor  # (..., d): z as it was compared with the codes, detached
    codebook_loss: Tensor | float = 0.0  # β‖q − sg[z]‖², as a mean; for LFQ, its entropy term
    commitment_loss: Tensor | float = 0.0  # γ‖z − sg[q]‖², as a mean
    revived: Tensor | int = 0  # how many codes this batch replaced

    @property
    def loss(self) -> Tensor:
        return self.codes.new_zeros(()) + self.codebook_loss + self.commitment_loss


class Quantizer(nn.Module):
    """What a model needs from any quantizer. A subclass also has `forward`, to a `Quantized`.

    The built-in ones run in fp32, also under autocast.
    """

    size: int
    # The ranks that train it together. None is the host program's process group, if it has one.
    process_group: ProcessGroup | None = None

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
        seeded = torch.Generator().manual_seed(0)
        codes = torch.randn(size, dim, generator=seeded, dtype=torch.float32, device="cpu")
        self.codebook = nn.Parameter(codes, requires_grad=update.beta > 0)
        self.register_buffer("started", torch.tensor(False, device="cpu"))
        self._has_trained = False  # so that `started` is read from the device only once
        self._search: CodeSearch | None = None

    @torch.no_grad()
    def start_from(self, latents: Tensor) -> None:
        """Place the codes. Without this call, the first training batch places them."""
        flat = self.lookup(latents.float()).reshape(-1, self.codebook.shape[1])
        self.codebook.copy_(
            (self.process_group or default_group()).broadcast(self.start(flat, self.size))
        )
        self.started.fill_(True)

    def codes(self) -> Tensor:
        """(K, d), as latents are compared with them."""
        return self.lookup(self.codebook)

    def forward(self, latents: Tensor) -> Quantized:
        with without_autocast(latents.device):
            if self.training and not self._has_trained:
                if not self.started:
                    self.start_from(latents)
                self._has_trained = True
            indices = self.indices_of(latents)
            latents = self.lookup(latents.float())
            codes = self.codes_of(indices)
            return Quantized(
                codes=self.estimator(latents, codes),
                indices=indices,
                latents=latents.detach(),
                codebook_loss=self.update.beta * functional.mse_loss(codes, latents.detach()),
                commitment_loss=self.gamma * functional.mse_loss(latents, codes.detach()),
                revived=self._maintain(latents, codes, indices),
            )

    @torch.no_grad()
    def indices_of(self, latents: Tensor) -> Tensor:
        with without_autocast(latents.device):
            codes, latents = self.codes(), self.lookup(latents.float())
            if not latents.is_cpu or is_exporting():
                return nearest_codes(latents, codes)
            search = self._search
            if not (search and search.codebook.equal(codes)):
                search = self._search = CodeSearch(codes)
            return search(latents)

    def codes_of(self, indices: Tensor) -> Tensor:
        # Unlike plain indexing, embedding has a deterministic backward pass on the CPU.
        return self.lookup(functional.embedding(indices, self.codebook))

    @torch.no_grad()
    def _maintain(self, latents: Tensor, codes: Tensor, indices: Tensor) -> Tensor:
        if not self.training or (type(self.update) is CodebookUpdate and self.revival is None):
            return indices.new_zeros(())
        group = self.process_group or default_group()
        errors = (latents - codes).square().sum(-1).reshape(-1)
        latents = latents.reshape(len(errors), -1)
        counted = functional.pad(latents, (0, 1), value=1.0)
        totals = counted.new_zeros(self.size, counted.shape[1])
        totals = group.all_reduce(totals.index_add_(0, indices.reshape(-1), counted))
        self.update.observe(self.codebook, totals[:, :-1], totals[:, -1])
        if self.revival is None:
            return indices.new_zeros(())
        revived = self.revival(self.codebook, latents, errors, totals[:, -1], group)
        self.update.forget(revived)
        return revived.sum()


class DotProductQuantizer(VectorQuantizer):
    """The code with the largest z·e, as in IBQ. It is not for training.

    One more coordinate makes all codes equally long, and then that code is the nearest.
    """

    def __init__(self, size: int, dim: int) -> None:
        super().__init__(size, dim, update=CodebookUpdate(), gamma=0)

    def codes(self) -> Tensor:
        squares = self.codebook.square().sum(1, keepdim=True)
        return torch.cat([self.codebook, (squares.max() - squares).sqrt()], 1)

    def indices_of(self, latents: Tensor) -> Tensor:
        return super().indices_of(functional.pad(latents, (0, 1)))


class SimVQ(VectorQuantizer):
    """SimVQ, arXiv 2411.02038: the codes are fixed random vectors times one learned matrix.

    Every step then moves every code, so none is left behind.
    """

    def __init__(
        self,
        size: int,
        dim: int,
        *,
        beta: float = 1.0,
        gamma: float = 0.25,
        estimator: GradientEstimator | None = None,
    ) -> None:
        super().__init__(size, dim, update=LossUpdate(beta), gamma=gamma, estimator=estimator)
        self.codebook.requires_grad_(False).mul_(dim**-0.5)
        self.basis = nn.Parameter(torch.eye(dim, dtype=torch.float32, device="cpu"))
        self.started.fill_(True)

    def codes(self) -> Tensor:
        with without_autocast(self.basis.device):
            return self.codebook @ self.basis

    def codes_of(self, indices: Tensor) -> Tensor:
        return functional.embedding(indices, self.codes())
