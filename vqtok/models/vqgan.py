"""The one VQGAN that covers the public tokenizers, as a backend."""

import torch
from torch import Tensor, nn

from vqtok.errors import VqtokError
from vqtok.models.autoencoder import to_levels
from vqtok.models.backend import whole_input
from vqtok.models.config import Layer, VqganConfig
from vqtok.models.file import ModelInfo, Precision, Weights, edited_info
from vqtok.nn import vqgan as layers
from vqtok.nn.codebook import CodebookUpdate
from vqtok.nn.quantizers import Cosine, DotProductQuantizer, Quantizer, VectorQuantizer
from vqtok.nn.scalar import FiniteScalarQuantizer
from vqtok.runtime.batching import BatchLimits
from vqtok.runtime.precision import full_precision

_CPU_BATCH_PIXELS = 1 << 17
# Eight fp32 maps of 128 channels: twice what a batch holds at once.
_BYTES_A_PIXEL = 8 * 4 * 128


class Vqgan(nn.Module):
    def __init__(self, config: VqganConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = nn.ModuleList(
            _layer(spec, config, is_spatial=False) for spec in config.encoder
        )
        self.decoder = nn.ModuleList(
            _layer(s, config, is_spatial=config.has_spatial_norm) for s in config.decoder
        )
        self.quantizer = _quantizer(config)

    def indices_of(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        features = pixels.to(dtype)
        for layer in self.encoder:
            # bf16 latents are too coarse to tell neighbouring codes apart.
            features = layer(features.float() if isinstance(layer, layers.Head) else features, None)
        latents = features.permute(0, 2, 3, 1)
        return self.quantizer.indices_of(
            latents.flip(-1) if self.config.score == "high bits" else latents
        )

    def codes_of(self, indices: Tensor) -> Tensor:
        codes = self.quantizer.codes_of(indices)
        codes = codes.flip(-1) if self.config.score == "high bits" else codes
        return nn.functional.normalize(codes, dim=-1) if self.config.has_unit_codes else codes

    def pixels_of(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        codes = self.codes_of(indices).permute(0, 3, 1, 2)
        features = codes.to(dtype)
        for layer in self.decoder:
            features = layer(features, codes)
        return features


class VqganBackend:
    halo: int | None = None  # its norms and its attention span the picture

    def __init__(self, name: str, config: VqganConfig, weights: Weights) -> None:
        """It takes over the weights' memory. Raises ValueError unless they fit the config."""
        self._name, self.network = name, unloaded(config)
        shapes = {name: tuple(values.shape) for name, values in self.network.named_parameters()}
        if shapes != {name: values.shape for name, values in weights.items()}:
            raise ValueError("its weights do not fit its config")
        for name in shapes:
            values = torch.from_numpy(weights.pop(name))
            if values.ndim == 4:
                values = values.contiguous(memory_format=torch.channels_last)
            owner, _, last = name.rpartition(".")
            setattr(
                self.network.get_submodule(owner), last, nn.Parameter(values, requires_grad=False)
            )
        self.network.eval()

    @torch.no_grad()
    def encode(self, pixels: Tensor, limits: BatchLimits, precision: Precision) -> Tensor:
        config, grids = self.network.config, []
        with full_precision(limits.device):
            for batch in limits.batches(len(pixels), pixels[0].numel() // 3):
                padded = whole_input(
                    pixels[batch].to(limits.device), config.stride, config.pixel_range[0]
                )
                grids.append(self.network.indices_of(padded, self._dtype(precision)))
        return torch.cat(grids).to(pixels.device)

    @torch.no_grad()
    def decode(
        self,
        grids: Tensor,
        size: tuple[int, int],
        realism: float,
        limits: BatchLimits,
        precision: Precision,
    ) -> Tensor:
        (width, height), pictures = size, []
        with full_precision(limits.device):
            for batch in limits.batches(len(grids), width * height):
                pixels = self.network.pixels_of(
                    grids[batch].to(limits.device), self._dtype(precision)
                )
                pictures.append(
                    to_levels(pixels[:, :, :height, :width], self.network.config.pixel_range[0])
                )
        return torch.cat(pictures).contiguous().to(grids.device)

    def decoding_precision(self, realism: float, precision: Precision) -> str:
        return "bf16" if precision == "bf16" else "fp32"

    def limits(self, usual: BatchLimits) -> BatchLimits:
        if usual.device.type != "cuda":
            return usual._replace(pixels=_CPU_BATCH_PIXELS)
        memory = torch.cuda.get_device_properties(usual.device).total_memory
        return usual._replace(pixels=min(usual.pixels // 2, memory // 2 // _BYTES_A_PIXEL))

    def codebook(self) -> Tensor:
        device = next(self.network.parameters()).device
        return self.network.codes_of(torch.arange(self.network.config.codebook_size, device=device))

    def tensors(self) -> dict[str, Tensor]:
        return dict(self.network.named_parameters())

    def describe(self, earlier: ModelInfo) -> ModelInfo:
        return edited_info(earlier, self.tensors())

    def _dtype(self, precision: Precision) -> torch.dtype:
        if (dtype := next(self.network.parameters()).dtype) != torch.float32:
            raise VqtokError(
                f"{self._name}: its network was cast to {dtype}. Load it again, with "
                "precision='bf16'."
            )
        return torch.bfloat16 if precision == "bf16" else torch.float32


def unloaded(config: VqganConfig) -> Vqgan:
    """Its layers' weights have their shapes, but no memory."""
    with torch.device("meta"):
        return Vqgan(config)


def _layer(spec: Layer, config: VqganConfig, *, is_spatial: bool) -> nn.Module:
    kind, inputs, outputs, kernel, bias = spec

    def norm(channels: int) -> layers.AnyNorm:
        if is_spatial:
            return layers.SpatialNorm(channels, config.latent_dim)
        return layers.Norm(channels, config.groups)

    match kind:
        case "conv":
            return layers.Conv(inputs, outputs, kernel, bias=bias)
        case "block" | "block without input":
            return layers.Block(inputs, outputs, norm, bias=bias, drops_input=kind != "block")
        case "attention":
            return layers.Attention(inputs, norm(inputs))
        case "down" | "centred down":
            return layers.Down(inputs, outputs, (0, 1) if kind == "down" else (1, 1))
        case "pool":
            return layers.Pool()
        case "up":
            return layers.Up(inputs, outputs, 3)
        case "shuffle":
            return layers.Shuffle(inputs, 4 * outputs, 3)
        case "adaptive norm":
            return layers.AdaptiveNorm(inputs, config.latent_dim, config.groups)
        case "head":
            return layers.Head(inputs, outputs, kernel, norm(inputs))


def _quantizer(config: VqganConfig) -> Quantizer:
    size, dim = config.codebook_size, config.latent_dim
    if config.score.endswith("bits"):
        return FiniteScalarQuantizer([2] * dim)
    if config.score == "dot":
        return DotProductQuantizer(size, dim)
    lookup = Cosine() if config.score == "cosine" else None
    return VectorQuantizer(size, dim, update=CodebookUpdate(), gamma=0, lookup=lookup)
