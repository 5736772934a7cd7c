"""From a recipe to the parts of a run."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from vqtok import nn as parts
from vqtok.distributed import ProcessGroup
from vqtok.models.autoencoder import Autoencoder, fixed_quantizer
from vqtok.runtime.precision import has_fast_bf16
from vqtok.stats.lpips import Lpips
from vqtok.training.custom import CustomParts
from vqtok.training.objective import Distortion, KeptDial, Realism
from vqtok.training.optimizer import Soap
from vqtok.training.recipe import Recipe

_ESTIMATORS = {"rotation": parts.Rotation, "unscaled-rotation": parts.UnscaledRotation}
# The dial starts at zero, and has few values to move with.
_DIAL_RATE = 4.0
# Compiling takes a minute or two, which a shorter run would not earn back.
_COMPILED_MINUTES, _COMPILED_STEPS = 3, 10_000


def network(
    recipe: Recipe,
    base: Autoencoder | None,
    custom: CustomParts,
    generator: torch.Generator,
    group: ProcessGroup,
) -> Autoencoder:
    chosen = custom.quantizer or quantizer(recipe, custom.estimator, generator)
    built = Autoencoder(recipe.architecture(), chosen, generator).train()
    built.quantizer.process_group = group
    if base:
        built.continue_from(base)
    built.encoder.requires_grad_(not recipe.decoder_only)
    if built.decoder.twin and recipe.decoder_only and recipe.objective == "realism":
        built.decoder.layers.requires_grad_(False)
    return built


def quantizer(
    recipe: Recipe, estimator: parts.GradientEstimator | None, generator: torch.Generator
) -> parts.Quantizer:
    config = recipe.architecture()
    size, dim, gamma = config.codebook_size, config.latent_dim, recipe.gamma or 0.0
    estimator = estimator or _ESTIMATORS.get(recipe.gradient or "", parts.StraightThrough)()
    if recipe.quantizer == "fsq" or recipe.decoder_only:
        return fixed_quantizer(config)
    if recipe.quantizer == "lfq":
        return parts.LookupFreeQuantizer(
            dim, gamma=gamma, entropy_weight=recipe.entropy_weight or 0
        )
    if recipe.quantizer == "simvq":
        return parts.SimVQ(size, dim, beta=recipe.beta or 0.0, gamma=gamma, estimator=estimator)
    start = parts.UniformStart if recipe.start == "uniform" else parts.KMeansStart
    return parts.VectorQuantizer(
        size,
        dim,
        update=(
            parts.LossUpdate(recipe.beta)
            if recipe.beta
            else parts.EMAUpdate(size, recipe.ema_decay or 0.0)
        ),
        gamma=gamma,
        estimator=estimator,
        start=start(generator=generator),
        lookup=parts.Cosine() if config.lookup == "cosine" else None,
        revival=parts.Revival(size) if recipe.revival else None,
    )


def objective(
    recipe: Recipe, trained: Autoencoder, lpips: Lpips | None, generator: torch.Generator
) -> Distortion:
    if recipe.objective == "realism":
        assert lpips
        return Realism(recipe, lpips, generator)
    return KeptDial(recipe, trained.decoder) if recipe.sharp_share else Distortion(recipe)


def optimizer(
    recipe: Recipe, trained: Autoencoder, rate: Tensor, dtype: torch.dtype
) -> Soap | torch.optim.AdamW:
    named = {name: p for name, p in trained.named_parameters() if p.requires_grad}
    if recipe.optimizer == "soap":
        scales = [_DIAL_RATE if name.endswith(("shift", "gain")) else 1.0 for name in named]
        return Soap(named.values(), rate, recipe.weight_decay, dtype, recipe.momentum, scales)
    groups = [
        {"params": [p for p in named.values() if p.ndim == 4], "weight_decay": recipe.weight_decay},
        {"params": [p for p in named.values() if p.ndim != 4], "weight_decay": 0.0},
    ]
    return _adam(groups, rate, (recipe.momentum, 0.95))


def critic_optimizer(critics: list[torch.nn.Parameter], rate: Tensor) -> torch.optim.AdamW | None:
    return _adam([{"params": critics, "weight_decay": 0.0}], rate, (0.5, 0.99)) if critics else None


def compute_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    """`auto` is bf16 only where that is not emulated, which is slower than fp32."""
    is_fast = has_fast_bf16(device)
    if device.type == "cuda":
        is_fast = torch.cuda.is_bf16_supported(including_emulation=False)
    wanted = recipe.precision == "bf16" or (recipe.precision == "auto" and is_fast)
    return torch.bfloat16 if wanted else torch.float32


def wants_compiling(recipe: Recipe, device: torch.device) -> bool:
    if recipe.compile is not None:
        return recipe.compile
    is_short = (recipe.minutes or _COMPILED_MINUTES) < _COMPILED_MINUTES or (
        (recipe.steps or _COMPILED_STEPS) < _COMPILED_STEPS
    )
    return device.type == "cuda" and not is_short and find_spec("triton") is not None


def _adam(
    groups: list[dict[str, Any]], rate: Tensor, betas: tuple[float, float]
) -> torch.optim.AdamW:
    """With its state made now, so that a checkpoint can be read into it."""
    adam = torch.optim.AdamW(groups, 0.0, betas, fused=True, capturable=rate.is_cuda)
    for group in adam.param_groups:
        group["lr"] = rate
        for parameter in group["params"]:
            moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            adam.state[parameter] = {"step": parameter.new_zeros(()), **moments}
    return adam
