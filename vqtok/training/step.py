"""The network, its optimizers and one training step, which never waits for the device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vqtok.distributed import SINGLE_PROCESS, ProcessGroup
from vqtok.models.autoencoder import Autoencoder
from vqtok.models.file import Weights
from vqtok.nn import EMAUpdate, Revival, VectorQuantizer
from vqtok.runtime.precision import without_autocast
from vqtok.stats.lpips import Lpips
from vqtok.stats.usage import CodebookUsage
from vqtok.training import building
from vqtok.training.acceleration import Replayed, compiled
from vqtok.training.custom import CustomParts
from vqtok.training.data import TrainingData
from vqtok.training.objective import Realism
from vqtok.training.optimizer import Soap
from vqtok.training.recipe import Recipe

_KMEANS_LATENTS_PER_CODE = 4
# A gradient is cut back to this many times the usual length.
_LONGEST_GRADIENT = 3
# A code revived later than this would stay untrained.
_LAST_REVIVAL = 0.97
_MOST_FIGURES = 24


class NonFiniteStep(ArithmeticError):
    """The loss or its gradient was NaN or infinite, on some rank."""


class Learner:
    def __init__(
        self,
        recipe: Recipe,
        device: torch.device,
        base: Autoencoder | None = None,
        lpips: Lpips | None = None,
        group: ProcessGroup = SINGLE_PROCESS,
        on_warning: Callable[[str], None] = lambda message: None,
        custom: CustomParts | None = None,
    ) -> None:
        self._custom = custom = custom or CustomParts()
        self._on_warning, self._checks_gradient = on_warning, bool(custom.names())
        self.recipe, self.device, self.group = recipe, device, group
        self.dtype = building.compute_dtype(recipe, device)
        generator = torch.Generator().manual_seed(recipe.seed)
        self.network = building.network(recipe, base, custom, generator, group)
        self.objective = building.objective(recipe, self.network, lpips, generator).to(device)
        self.network.to(device)
        if custom.names():  # which each rank has initialised for itself
            for values in self.network.quantizer.state_dict().values():
                group.broadcast(values)
        self.trained: list[Tensor] = [p for p in self.network.parameters() if p.requires_grad]
        self.critics = [p for p in self.objective.parameters() if p.requires_grad]
        self._rate, self._critic_rate = (self.trained[0].new_zeros(()) for _ in range(2))
        self.optimizer = building.optimizer(recipe, self.network, self._rate, self.dtype)
        self.critic_optimizer = building.critic_optimizer(self.critics, self._critic_rate)
        self._averages = [p.detach().clone() for p in self.trained] if recipe.average else []
        self._average_rate, self._usual_norm = self._rate.clone(), self._rate + 1

        self._names: list[str] = []
        self._sums = self._rate.new_zeros(_MOST_FIGURES)
        self._counts = torch.zeros(self.network.quantizer.size, dtype=torch.int64, device=device)
        self._steps = 0
        wants_compiling = building.wants_compiling(recipe, device)
        self._encode = compiled(self.network.encoder, wants_compiling, on_warning)
        self._judge = compiled(self.objective, wants_compiling, on_warning)
        # Collectives inside a graph can hang every rank, where a plain step is merely slower.
        # A graph would also skip whatever the user's own parts do in Python.
        wants_graph = device.type == "cuda" and group.size == 1 and not custom.names()
        self._replay = Replayed(self._train_on, wants_graph, on_warning)

    @torch.no_grad()
    def start_codebook(self, data: TrainingData) -> None:
        """Place new codes on several batches' latents; give loaded ones their usual inertia."""
        quantizer = self.network.quantizer
        if not isinstance(quantizer, VectorQuantizer):
            return
        tokens = data.batch_size * (data.crop // self.network.config.stride) ** 2
        if not quantizer.started:
            draws = range(-(-_KMEANS_LATENTS_PER_CODE * quantizer.size // tokens))
            with self._autocast():
                latents = [self.network.encoder(data.batch(0, draw)) for draw in draws]
            with self._custom.seeded(self.device, self.recipe.seed):
                quantizer.start_from(torch.cat(latents))
        elif isinstance(quantizer.update, EMAUpdate):
            quantizer.update.counts.fill_(tokens / quantizer.size / (1 - quantizer.update.decay))

    def step(self, pixels: Tensor, step: int, progress: float) -> None:
        """Train on (N, 3, H, W) crops in −1..1, `progress` of the way through the run."""
        recipe, warmup = self.recipe, self.recipe.warmup_steps
        self._rate.fill_((recipe.learning_rate or 0.0) * min((step + 1) / warmup, 1 - progress))
        if self._averages:  # at first it is a mean of the later steps, not of the starting weights
            self._average_rate.fill_(max(1 - recipe.average, 9 / (step + 9)))
        revival = getattr(self.network.quantizer, "revival", None)
        if progress > _LAST_REVIVAL and isinstance(revival, Revival):
            revival.idle_tokens.zero_()
        if isinstance(self.objective, Realism):
            share = min(1, 0.1 + 2 * (1 - progress))
            self._critic_rate.fill_((recipe.critic_learning_rate or 0.0) * share)
            # The discriminators learn alone at first, and are then faded in.
            if step > warmup / 2 and step % max(1, warmup // 3) == 0:
                self._balance(self.objective, pixels, min(1, step / warmup - 0.5))
        with self._custom.seeded(self.device, recipe.seed, self.group.rank, step):
            self._replay(pixels)
        self._steps += 1
        if isinstance(self.optimizer, Soap):
            self.optimizer.update_preconditioner(step + 1)

    def _train_on(self, pixels: Tensor) -> None:
        with self._autocast():
            latents = self._encode(pixels)
            with without_autocast(self.device):
                quantized = self.network.quantizer(latents)
            verdict = self._judge(self.network.decoder, quantized.codes, pixels)
        if self._checks_gradient:
            self._check_gradient(latents, quantized.codes)
        zero = self._rate.new_zeros(())  # a quantizer may give plain numbers
        terms = verdict.losses | {
            "codebook_loss": zero + quantized.codebook_loss,
            "commitment_loss": zero + quantized.commitment_loss,
        }
        loss = torch.stack(list(terms.values())).sum()
        for parameter in (*self.trained, *self.critics):
            parameter.grad = None
        # Each side's loss sees the other's weights as constants, so one pass serves both.
        (loss if verdict.critic_loss is None else loss + verdict.critic_loss).backward()
        with torch.no_grad():
            gradient_norm = self._update()
            codes, latents = quantized.codes, quantized.latents
            figures = terms | verdict.figures
            figures |= {
                "loss": loss,
                "gradient_norm": gradient_norm,
                "quantization_error": (codes - latents).square().sum(-1).mean(),
                "code_norm": codes.norm(dim=-1).mean(),
                "latent_norm": latents.norm(dim=-1).mean(),
                "learning_rate": self._rate,
                "revived": zero + quantized.revived,
            }
            self._names = list(figures)
            self._sums[: len(figures)] += torch.stack(list(figures.values()))
            indices = quantized.indices.flatten()
            self._counts.index_add_(0, indices, torch.ones_like(indices))

    def _check_gradient(self, latents: Tensor, codes: Tensor) -> None:
        self._checks_gradient, gradient = False, None
        if codes.requires_grad:
            size = codes.square().sum() + codes.sum()
            (gradient,) = torch.autograd.grad(size, latents, retain_graph=True, allow_unused=True)
        if self.group.is_main and (gradient is None or not gradient.any()):
            self._on_warning(
                "No gradient passes from the codes to the latents, so the encoder cannot learn to "
                "reconstruct. The usual remedy is latents + (codes - latents).detach()."
            )

    def _update(self) -> Tensor:
        """Move the weights along their gradients, and return the network's gradient norm."""
        if self.group.size > 1:
            own = [p.grad for p in (*self.trained, *self.critics) if p.grad is not None]
            torch._foreach_copy_(own, self.group.average(own))
        norm = nn.utils.get_total_norm([p.grad for p in self.trained if p.grad is not None])
        limit = _LONGEST_GRADIENT * self._usual_norm
        nn.utils.clip_grads_with_norm_(self.trained, 1.0, norm / limit)
        self._usual_norm.lerp_(norm.minimum(limit), 0.05).clamp_(min=1e-8)
        self.optimizer.step()
        if self.critic_optimizer:
            self.critic_optimizer.step()
        if self._averages:
            gaps = torch._foreach_sub(self.trained, self._averages)
            torch._foreach_mul_(gaps, self._average_rate)
            torch._foreach_add_(self._averages, gaps)
        return norm

    def _balance(self, objective: Realism, pixels: Tensor, strength: float) -> None:
        quantizer = self.network.quantizer
        with self._autocast():
            with torch.no_grad():
                codes = quantizer.codes_of(quantizer.indices_of(self.network.encoder(pixels)))
            objective.balance(self.network.decoder, codes, pixels, strength, self.group)

    def read_figures(self) -> tuple[dict[str, float], CodebookUsage]:
        """Means and code counts since the last reading, over all ranks. This does wait."""
        sums = (self.group.all_reduce(self._sums) / self.group.size).tolist()
        usage = CodebookUsage(len(self._counts))
        usage.counts += self.group.all_reduce(self._counts).cpu().numpy()
        if not np.isfinite(sums).all():
            raise NonFiniteStep
        means = {name: total / self._steps for name, total in zip(self._names, sums, strict=False)}
        means["revived"] = round(means["revived"] * self._steps)
        self._sums.zero_()
        self._counts.zero_()
        self._steps = 0
        return means, usage

    def state(self) -> dict[str, np.ndarray]:
        return {name: values.cpu().numpy().copy() for name, values in self._tensors().items()}

    @torch.no_grad()
    def restore(self, state: dict[str, np.ndarray]) -> None:
        """Raises ValueError if it is not this learner's."""
        tensors = self._tensors()
        missing = [
            n for n in tensors.keys() - state.keys() if n.startswith(("network", "objective"))
        ]
        if missing or any(
            n not in tensors or tensors[n].shape != v.shape for n, v in state.items()
        ):
            raise ValueError("its tensors do not fit its recipe")
        for name, values in state.items():
            tensors[name].copy_(torch.tensor(values, device="cpu"))

    @torch.no_grad()
    def model_weights(self) -> Weights:
        """Trained kernels are rounded to fp16 values, which halves the file at no visible cost."""
        self._swap_averages()
        weights = self.network.eval().weights()
        self.network.train()
        self._swap_averages()
        for name, parameter in self.network.named_parameters():
            if parameter.requires_grad and parameter.ndim == 4 and name in weights:
                weights[name] = weights[name].astype(np.float16).astype(np.float32)
        return weights

    def _swap_averages(self) -> None:
        for parameter, average in zip(self.trained, self._averages, strict=False):
            own = parameter.clone()
            parameter.copy_(average)
            average.copy_(own)

    def _tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint holds, as the live tensors."""
        tensors = {f"network.{name}": value for name, value in self.network.state_dict().items()}
        for name, value in self.objective.state_dict().items():
            if not name.startswith("lpips."):
                tensors[f"objective.{name}"] = value
        for owner, optimizer, parameters in (
            ("optimizer", self.optimizer, self.trained),
            ("critic_optimizer", self.critic_optimizer, self.critics),
        ):
            states: Any = (
                optimizer.state() if isinstance(optimizer, Soap) else optimizer and optimizer.state
            )
            for index, parameter in enumerate(parameters):
                tensors |= {f"{owner}.{index}.{key}": v for key, v in states[parameter].items()}
        tensors |= {f"average.{index}": values for index, values in enumerate(self._averages)}
        return tensors | {"usual_norm": self._usual_norm}

    def _autocast(self) -> AbstractContextManager[Any]:
        if self.device.type == "meta":
            return nullcontext()
        # A graph cannot use autocast's cache of cast weights.
        enabled = self.dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False)
