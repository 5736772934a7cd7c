"""Gradient estimators: how ∂L/∂q crosses the nearest-code step to become ∂L/∂z."""

import torch
from torch import Tensor, nn

_TINY_NORM = 1e-12
# Below this, the sum of two unit vectors is mostly fp32 rounding and has no direction.
_OPPOSITE = 1e-4


class GradientEstimator(nn.Module):
    """Returns exactly q, with the gradient ∂L/∂z = Gᵀ ∂L/∂q. A subclass defines G."""

    def forward(self, latents: Tensor, codes: Tensor) -> Tensor:
        """(..., d) latents z and their (..., d) codes q -> (..., d)."""
        codes = codes.detach()
        carrier = self.transform(latents, codes)
        return codes + (carrier - carrier.detach())

    def transform(self, latents: Tensor, codes: Tensor) -> Tensor:
        """G z, where G carries no gradient."""
        raise NotImplementedError


class StraightThrough(GradientEstimator):
    """G = I."""

    def transform(self, latents: Tensor, codes: Tensor) -> Tensor:
        return latents


class UnscaledRotation(GradientEstimator):
    """G = R, the rotation that turns z towards q; I where either has no direction."""

    def transform(self, latents: Tensor, codes: Tensor) -> Tensor:
        with torch.no_grad():
            directed = (_norm(latents) > _TINY_NORM) & (_norm(codes) > _TINY_NORM)
            source = _unit(latents) * directed
            target = _unit(codes) * directed
            # With q opposite z the bisector is dropped, and R is the reflection from z to q.
            bisector = _unit(source + target) * (_norm(source + target) > _OPPOSITE)
        return latents + 2 * target * _dot(source, latents) - 2 * bisector * _dot(bisector, latents)


class Rotation(UnscaledRotation):
    """G = (‖q‖/‖z‖) R: the rotation trick, arXiv 2410.06424."""

    def transform(self, latents: Tensor, codes: Tensor) -> Tensor:
        length = _norm(latents.detach())
        scale = torch.where(length > _TINY_NORM, _norm(codes) / length, 1.0)
        return scale * super().transform(latents, codes)


def _norm(vectors: Tensor) -> Tensor:
    return vectors.norm(dim=-1, keepdim=True)


def _unit(vectors: Tensor) -> Tensor:
    return nn.functional.normalize(vectors, dim=-1, eps=_TINY_NORM)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)
