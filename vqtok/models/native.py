"""vqtok's own architecture as a backend."""

import torch
from torch import Tensor

from vqtok.errors import VqtokError
from vqtok.models import tiled
from vqtok.models.autoencoder import Autoencoder
from vqtok.models.config import ModelConfig
from vqtok.models.file import ModelInfo, Precision, StoredModel, Weights, edited_name, weights_of
from vqtok.models.tiled import Pass


class Native:
    def __init__(self, name: str, config: ModelConfig, weights: Weights) -> None:
        """Raises ValueError unless the weights fit the config."""
        # The config is not trusted with an allocation until the weights bear it out.
        if config.least_parameters() > sum(values.size for values in weights.values()):
            raise ValueError("its weights do not fit its config")
        self._name, self.network = name, Autoencoder(config)
        self.network.load_weights(weights)
        self.network.requires_grad_(False).eval()
        self.halo: int | None = self.network.encoder.halo
        encoder, decoder = (
            sum(parameter.numel() for parameter in part.parameters())
            for part in (self.network.encoder, self.network.decoder.layers)
        )
        self.decoding_cost = decoder / encoder
        self._half: dict[torch.device, bool] = {}  # whether to decode in fp16, once that is tried

    def encode(self, pixels: Tensor, limits: Pass, precision: Precision) -> Tensor:
        return tiled.encode(self._fp32_network(), pixels, limits)

    def decode(
        self,
        grids: Tensor,
        size: tuple[int, int],
        realism: float,
        limits: Pass,
        precision: Precision,
    ) -> Tensor:
        network = self._fp32_network()
        if limits.device not in self._half:
            self._half[limits.device] = tiled.decodes_well_in_half(network, limits.device)
        half = self._half[limits.device] and precision == "auto"
        return tiled.decode(network, grids, size, realism, limits, half=half)

    def limits(self, usual: Pass) -> Pass:
        return usual

    def codebook(self) -> Tensor:
        device = self.network.encoder.project.weight.device
        return self.network.quantizer.codes_of(
            torch.arange(self.network.quantizer.size, device=device)
        )

    def tensors(self) -> dict[str, Tensor]:
        return self._fp32_network().stored_tensors()

    def describe(self, earlier: ModelInfo) -> ModelInfo:
        self._half.clear()
        weights = weights_of(self.tensors())
        return StoredModel.of(
            edited_name(earlier), earlier.config, weights, realism=earlier.realism
        ).info

    def _fp32_network(self) -> Autoencoder:
        if (dtype := self.network.encoder.project.weight.dtype) != torch.float32:
            raise VqtokError(
                f"{self._name}: its network was cast to {dtype}, which changes tokens. Load "
                "it again, and put the Tokenizer in your module rather than its `network`."
            )
        return self.network
