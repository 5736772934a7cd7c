"""The network, its optimizer and one training step."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vqtok import nn as parts
from vqtok.models.autoencoder import Autoencoder, fixed_quantizer, to_unit_range
from vqtok.models.config import ModelConfig
from vqtok.models.file import Weights
from vqtok.nn.ranks import is_distributed, sum_over_ranks, world_size
from vqtok.training.data import TrainingData
from vqtok.training.objective import ms_ssim_loss, rmse_loss
from vqtok.training.optimizer import Soap
from vqtok.training.recipe import Recipe

_ESTIMATORS = {
    "rotation": parts.Rotation,
    "unscaled-rotation": parts.UnscaledRotation,
}
_WARMUP_STEPS = 30
_KMEANS_LATENTS_PER_CODE = 4


@dataclass
class StepResult:
    figures: dict[str, float]
    indices: Tensor
    revived: int


class NonFiniteStep(ArithmeticError):
    """The loss or its gradient is NaN or infinite, on some rank."""


class Learner:
    def __init__(self, recipe: Recipe, device: torch.device, base: Autoencoder | None) -> None:
        self.recipe, self.device = recipe, device
        fast = recipe.precision == "bf16" or (recipe.precision == "auto" and has_fast_bf16(device))
        self.dtype = torch.bfloat16 if fast else torch.float32
        torch.manual_seed(recipe.seed)
        config = recipe.architecture()
        self.network = Autoencoder(config, build_quantizer(recipe, config))
        if base:
            self.network.continue_from(base)
        self.network.encoder.requires_grad_(not recipe.decoder_only)
        self.network.to(device)
        self.trained = [p for p in self.network.parameters() if p.requires_grad]
        self.optimizer = self._build_optimizer()
        self._forward: nn.Module = self.network
        if is_distributed():
            self._forward = DistributedDataParallel(self.network)

    def _build_optimizer(self) -> torch.optim.Optimizer:
        decay = self.recipe.weight_decay
        if self.recipe.optimizer == "soap":
            return Soap(self.trained, 0.0, decay, self.dtype)
        groups = [
            {"params": [p for p in self.trained if p.ndim == 4], "weight_decay": decay},
            {"params": [p for p in self.trained if p.ndim != 4], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    @torch.no_grad()
    def start_codebook(self, data: TrainingData) -> None:
        """Place new codes on several batches' latents; give loaded ones their usual inertia."""
        quantizer = self.network.quantizer
        if not isinstance(quantizer, parts.VectorQuantizer):
            return
        tokens = data.batch_size * (data.crop // self.network.config.stride) ** 2
        if not quantizer.started:
            draws = range(-(-_KMEANS_LATENTS_PER_CODE * quantizer.size // tokens))
            with self._autocast():
                latents = [self.network.encoder(self._pixels(data.batch(0, n))) for n in draws]
            quantizer.start_from(torch.cat(latents))
        elif isinstance(quantizer.update, parts.EMAUpdate):
            quantizer.update.counts.fill_(tokens / quantizer.size / (1 - quantizer.update.decay))

    def step(self, crops: np.ndarray, step: int, progress: float) -> StepResult:
        """Train on (N, H, W, 3) uint8 crops, `progress` of the way through the run."""
        recipe = self.recipe
        # Revival draws at random. Seeding by step leaves no generator state to checkpoint.
        torch.manual_seed(int(np.random.SeedSequence([recipe.seed, step]).generate_state(1)[0]))
        schedule = min((step + 1) / _WARMUP_STEPS, 1 - progress)
        rate = (recipe.learning_rate or 0.0) * schedule
        for group in self.optimizer.param_groups:
            group["lr"] = rate

        pixels = self._pixels(crops)
        with self._autocast():
            decoded, quantized = self._forward(pixels)
        decoded = decoded.float()
        criterion = rmse_loss if recipe.loss == "rmse" else nn.functional.mse_loss
        terms = {
            "reconstruction_loss": criterion(decoded, pixels),
            "codebook_loss": quantized.codebook_loss,
            "commitment_loss": quantized.commitment_loss,
        }
        if recipe.ms_ssim_weight:
            terms["ms_ssim_loss"] = recipe.ms_ssim_weight * ms_ssim_loss(decoded, pixels)
        loss = torch.stack(list(terms.values())).sum()
        self.optimizer.zero_grad()
        loss.backward()
        gradient_norm = nn.utils.clip_grad_norm_(self.trained, 1.0)

        with torch.no_grad():
            codes, latents = quantized.codes, quantized.latents
            terms |= {
                "loss": loss,
                "gradient_norm": gradient_norm,
                "mse": nn.functional.mse_loss(decoded, pixels) / 4,
                "quantization_error": (codes - latents).square().sum(-1).mean(),
                "code_norm": codes.norm(dim=-1).mean(),
                "latent_norm": latents.norm(dim=-1).mean(),
            }
            values = sum_over_ranks(torch.stack(list(terms.values()))) / world_size()
        if not values.isfinite().all():
            raise NonFiniteStep
        self.optimizer.step()
        figures = dict(zip(terms, values.tolist(), strict=True), learning_rate=rate)
        return StepResult(figures, quantized.indices, quantized.revived)

    def state(self) -> dict[str, np.ndarray]:
        tensors = {f"network.{name}": value for name, value in self.network.state_dict().items()}
        for index, parameter in enumerate(self.trained):
            for key, value in self.optimizer.state.get(parameter, {}).items():
                tensors[f"optimizer.{index}.{key}"] = value
        return {name: value.cpu().numpy() for name, value in tensors.items()}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        network = {}
        for name, values in state.items():
            owner, _, rest = name.partition(".")
            tensor = torch.tensor(values)
            if owner == "network":
                network[rest] = tensor
                continue
            index, _, key = rest.partition(".")
            parameter = self.trained[int(index)]
            if tensor.shape == parameter.shape:  # fused AdamW needs the parameter's memory layout
                tensor = torch.empty_like(parameter).copy_(tensor)
            self.optimizer.state[parameter][key] = tensor.to(self.device)
        self.network.load_state_dict(network)

    def final_weights(self) -> Weights:
        """Trained kernels are rounded to fp16 values, which halves the file at no visible cost."""
        weights = self.network.weights()
        for name, parameter in self.network.named_parameters():
            if parameter.requires_grad and parameter.ndim == 4:
                weights[name] = weights[name].astype(np.float16).astype(np.float32)
        return weights

    def _pixels(self, crops: np.ndarray) -> Tensor:
        return to_unit_range(torch.from_numpy(crops).to(self.device))

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)


def build_quantizer(recipe: Recipe, config: ModelConfig) -> parts.Quantizer:
    if config.quantizer == "fsq" or recipe.decoder_only:
        return fixed_quantizer(config)
    size = config.codebook_size
    return parts.VectorQuantizer(
        size,
        config.latent_dim,
        update=(
            parts.LossUpdate(recipe.beta)
            if recipe.beta
            else parts.EMAUpdate(size, recipe.ema_decay or 0.0)
        ),
        gamma=recipe.gamma or 0.0,
        estimator=_ESTIMATORS.get(recipe.gradient or "", parts.StraightThrough)(),
        start=parts.UniformStart() if recipe.start == "uniform" else parts.KMeansStart(),
        lookup=parts.Cosine() if config.lookup == "cosine" else None,
        revival=parts.Revival(size) if recipe.revival else None,
    )


def has_fast_bf16(device: torch.device) -> bool:
    """Elsewhere bf16 is emulated, and slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (
        torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    )
