"""Encoder, quantizer and decoder as one module."""

import numpy as np
import torch
from torch import Tensor, nn

from vqtok.models.config import ModelConfig
from vqtok.models.file import weights_of
from vqtok.nn.blocks import initialise
from vqtok.nn.codebook import CodebookUpdate
from vqtok.nn.networks import Decoder, Encoder, Stage
from vqtok.nn.quantizers import Cosine, Quantized, Quantizer, VectorQuantizer
from vqtok.nn.scalar import FiniteScalarQuantizer


class Autoencoder(nn.Module):
    """Without a `quantizer` made for training, it gets one whose codebook stays as loaded.

    Without a `generator` to draw them from, its weights are left to be loaded.
    """

    def __init__(
        self,
        config: ModelConfig,
        quantizer: Quantizer | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        stride, dim = config.stride, config.latent_dim
        self.encoder = Encoder(stride, [Stage(*s) for s in config.stages("encoder")], dim)
        stages = [Stage(*s) for s in config.stages("decoder")]
        self.decoder = Decoder(stride, stages, dim, config.has_dial, config.has_twin)
        self.quantizer = quantizer or fixed_quantizer(config)
        if generator:
            initialise(self, generator)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, pixels: Tensor, realism: float = 0.0) -> tuple[Tensor, Quantized]:
        """(N, 3, H, W) in −1..1, with H and W multiples of the stride -> its reconstruction."""
        quantized = self.quantizer(self.encoder(pixels))
        return self.decoder(quantized.codes, realism), quantized

    def stored_tensors(self) -> dict[str, Tensor]:
        """What a model file holds: the parameters, without any training state."""
        tensors, quantizer = self._network_parameters(), self.quantizer
        lookup = Cosine if self.config.lookup == "cosine" else nn.Identity
        if type(quantizer) is VectorQuantizer and type(quantizer.lookup) is lookup:
            tensors["quantizer.codebook"] = quantizer.codebook
        elif not isinstance(quantizer, FiniteScalarQuantizer):
            # However its codes are computed, once trained they are a codebook like any other.
            indices = torch.arange(quantizer.size, device=self.encoder.project.weight.device)
            tensors["quantizer.codebook"] = quantizer.codes_of(indices)
        return tensors

    def weights(self) -> dict[str, np.ndarray]:
        return weights_of(self.stored_tensors())

    @torch.no_grad()
    def load_weights(self, weights: dict[str, np.ndarray]) -> None:
        """Raises ValueError unless `weights` has exactly this network's names and shapes."""
        parameters = self._network_parameters()
        if isinstance(self.quantizer, VectorQuantizer):
            parameters["quantizer.codebook"] = self.quantizer.codebook
        expected = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
        if expected != {name: values.shape for name, values in weights.items()}:
            raise ValueError("its weights do not fit its config")
        for name, parameter in parameters.items():
            parameter.copy_(torch.tensor(weights[name], device="cpu"))
        if isinstance(self.quantizer, VectorQuantizer):
            self.quantizer.started.fill_(True)

    @torch.no_grad()
    def continue_from(self, base: "Autoencoder") -> None:
        """Compute what `base` does. Its decoder may have fewer blocks, and no dial."""
        self.decoder.copy_from(base.decoder)
        self.encoder.load_state_dict(base.encoder.state_dict())
        if isinstance(self.quantizer, VectorQuantizer):
            self.quantizer.codebook.copy_(base.stored_tensors()["quantizer.codebook"])
            self.quantizer.started.fill_(True)

    def _network_parameters(self) -> dict[str, Tensor]:
        return {n: p for n, p in self.named_parameters() if not n.startswith("quantizer.")}


def fixed_quantizer(config: ModelConfig) -> Quantizer:
    if config.levels:
        return FiniteScalarQuantizer(config.levels)
    lookup = Cosine() if config.lookup == "cosine" else None
    return VectorQuantizer(
        config.codebook_size, config.latent_dim, update=CodebookUpdate(), gamma=0, lookup=lookup
    )


def to_unit_range(pixels: Tensor, low: int = -1) -> Tensor:
    """(N, H, W, 3) uint8 -> (N, 3, H, W) in low..1, channels last in memory."""
    return pixels.contiguous().permute(0, 3, 1, 2).float().div_(255 / (1 - low)).add_(low)


def to_levels(pixels: Tensor, low: int = -1) -> Tensor:
    """(N, 3, H, W) in about low..1 -> (N, H, W, 3) uint8."""
    levels = (pixels.float() - low).mul_(255 / (1 - low)).round_().clamp_(0, 255)
    return levels.to(torch.uint8).permute(0, 2, 3, 1)
