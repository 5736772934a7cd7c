"""vqtok's own architecture as a backend."""

from collections.abc import Callable, Hashable
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from vqtok.errors import VqtokError
from vqtok.models import tiled
from vqtok.models.autoencoder import Autoencoder
from vqtok.models.backend import WeightChecksums
from vqtok.models.config import ModelConfig
from vqtok.models.file import ModelInfo, Precision, Weights, edited_info
from vqtok.models.probe import decodes_alike
from vqtok.nn.networks import Decoder
from vqtok.runtime.batching import BatchLimits
from vqtok.runtime.precision import DTYPES, has_fast_bf16

T = TypeVar("T")
_MOST_KEPT = 8


class Native:
    def __init__(
        self, config: ModelConfig, weights: Weights, name: str, *, is_bundled: bool
    ) -> None:
        """Raises ValueError unless the weights fit the config."""
        # The config is not trusted with an allocation until the weights bear it out.
        if config.least_parameters() > sum(values.size for values in weights.values()):
            raise ValueError("its weights do not fit its config")
        self._name, self.network = name, Autoencoder(config)
        self.network.load_weights(weights)
        self.network.requires_grad_(False).eval()
        self.halo: int | None = self.network.encoder.halo
        self._encoders, self._decoders = _FrozenCopies(), _FrozenCopies()
        # The bundled decoders have been measured in bf16, on whole sets of photos.
        self._trusted = (
            WeightChecksums(dict(self.network.decoder.named_parameters())) if is_bundled else None
        )

    def encode(self, pixels: Tensor, limits: BatchLimits, precision: Precision) -> Tensor:
        network = self._fp32_network()
        encoder = network.encoder
        if precision == "bf16":
            encoder = self._encoders.get(
                encoder, precision, lambda: network.encoder.frozen(torch.bfloat16)
            )
        return tiled.encode(network, encoder, pixels, limits)

    def decode(
        self,
        grids: Tensor,
        size: tuple[int, int],
        realism: float,
        limits: BatchLimits,
        precision: Precision,
    ) -> Tensor:
        return tiled.decode(self.network, self._decoder(realism, precision), grids, size, limits)

    def decoding_precision(self, realism: float, precision: Precision) -> str:
        dtype = next(self._decoder(realism, precision).parameters()).dtype
        return next(name for name, known in DTYPES.items() if known == dtype)

    def limits(self, usual: BatchLimits) -> BatchLimits:
        return usual

    def codebook(self) -> Tensor:
        indices = torch.arange(self.network.quantizer.size, device=self._device)
        return self.network.quantizer.codes_of(indices)

    def tensors(self) -> dict[str, Tensor]:
        return self._fp32_network().stored_tensors()

    def describe(self, earlier: ModelInfo) -> ModelInfo:
        return edited_info(earlier, self.tensors())

    @property
    def _device(self) -> torch.device:
        return self.network.encoder.project.weight.device

    def _decoder(self, realism: float, precision: Precision) -> Decoder:
        decoder, dtype = self._fp32_network().decoder, self._dtype_to_try(precision)

        def freeze() -> Decoder:
            frozen = decoder.frozen(realism, dtype)
            if precision != "auto" or self._needs_no_probe(dtype):
                return frozen
            exact = decoder.frozen(realism)
            return frozen if decodes_alike(self.network, exact, frozen) else exact

        return self._decoders.get(decoder, (realism, precision, dtype), freeze)

    def _dtype_to_try(self, precision: Precision) -> torch.dtype:
        if precision != "auto":
            return DTYPES[precision]
        if self._device.type == "cuda":
            return torch.float16
        return torch.bfloat16 if has_fast_bf16(self._device) else torch.float32

    def _needs_no_probe(self, dtype: torch.dtype) -> bool:
        if dtype == torch.bfloat16 and self._trusted:
            return self._trusted.fits(dict(self.network.decoder.named_parameters()))
        return dtype == torch.float32

    def _fp32_network(self) -> Autoencoder:
        if (dtype := self.network.encoder.project.weight.dtype) != torch.float32:
            raise VqtokError(
                f"{self._name}: its network was cast to {dtype}, which changes tokens. Load "
                "it again, and put the Tokenizer in your module rather than its network."
            )
        return self.network


class _FrozenCopies:
    """Of one module. They are made again when its weights change or move."""

    def __init__(self) -> None:
        self._source: WeightChecksums | None = None
        self._kept: dict[Hashable, object] = {}

    def get(self, source: nn.Module, key: Hashable, make: Callable[[], T]) -> T:
        weights: dict[str, Tensor] = dict(source.named_parameters())
        if not (self._source and self._source.fits(weights)) or len(self._kept) > _MOST_KEPT:
            self._kept, self._source = {}, WeightChecksums(weights)
        kept, key = self._kept, (key, next(iter(weights.values())).device)
        if key not in kept:
            with torch.inference_mode(False):
                kept[key] = make()
        return cast(T, kept[key])
