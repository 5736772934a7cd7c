"""What a run minimises. A recipe selects one objective, and the step is the same for all."""

from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from vqtok.distributed import ProcessGroup
from vqtok.nn.blocks import initialise
from vqtok.nn.networks import Decoder
from vqtok.runtime.precision import without_autocast
from vqtok.stats.lpips import Lpips
from vqtok.training import critic, losses
from vqtok.training.recipe import Recipe

_BALANCING_CROPS = 8
_BALANCING_RATE = 0.3
_LARGEST_ADVERSARIAL_WEIGHT = 2.0


class Verdict(NamedTuple):
    losses: dict[str, Tensor]  # weighted; the network minimises their sum
    figures: dict[str, Tensor]  # only logged
    critic_loss: Tensor | None = None


class Distortion(nn.Module):
    """The error of the pixels, at realism 0."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe

    def forward(self, decoder: Decoder, codes: Tensor, pixels: Tensor) -> Verdict:
        return self.distortion(decoder(codes).float(), pixels)

    def distortion(self, decoded: Tensor, pixels: Tensor, weights: Tensor | float = 1.0) -> Verdict:
        recipe = self.recipe
        criterion = losses.rmse_loss if recipe.loss == "rmse" else losses.mse_loss
        with without_autocast(pixels.device):
            terms = {"reconstruction_loss": criterion(decoded, pixels, weights)}
            if recipe.ms_ssim_weight:
                terms["ms_ssim_loss"] = recipe.ms_ssim_weight * losses.ms_ssim_loss(decoded, pixels)
            if recipe.colour_weight:
                terms["colour_loss"] = recipe.colour_weight * losses.colour_loss(decoded, pixels)
            return Verdict(terms, {"mse": losses.mse_loss(decoded.detach(), pixels) / 4})

    def sharp_crops(self, count: int) -> int:
        """How many of a batch's crops, from its start, are decoded at realism 1."""
        share = self.recipe.sharp_share or 0.0
        return count if share == 1 else max(1, min(count - 1, round(count * share)))


class KeptDial(Distortion):
    """Distortion, for a model that has a dial and no LPIPS to train it with.

    What realism adds to a picture is held to what it added in the model that the run began with.
    """

    def __init__(self, recipe: Recipe, decoder: Decoder) -> None:
        super().__init__(recipe)
        self.teacher = deepcopy(decoder).requires_grad_(False)

    def forward(self, decoder: Decoder, codes: Tensor, pixels: Tensor) -> Verdict:
        decoded, count = decoder(codes).float(), self.sharp_crops(len(pixels))
        verdict, codes = self.distortion(decoded, pixels), codes[:count].detach()
        with torch.no_grad():
            added = self.teacher(codes, 1.0).float() - self.teacher(codes).float()
            wanted = decoded[:count] + added
        error = losses.rmse_loss(decoder(codes, 1.0).float(), wanted)
        return verdict._replace(losses=verdict.losses | {"dial_loss": error})


class Realism(Distortion):
    """Most crops are decoded at realism 1, and judged by LPIPS and the discriminators too."""

    adversarial_weights: Tensor
    shares: Tensor

    def __init__(self, recipe: Recipe, lpips: Lpips, generator: torch.Generator) -> None:
        super().__init__(recipe)
        self.lpips = lpips
        self.critic = critic.Critic([len(lpips.get_buffer(f"channels_{k}")) for k in (2, 3)])
        initialise(self.critic, generator)
        self.critic.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        shares = torch.tensor(recipe.adversarial_shares, dtype=torch.float32, device="cpu")
        self.register_buffer("shares", shares, persistent=False)
        self.register_buffer("adversarial_weights", torch.zeros_like(shares))

    def forward(self, decoder: Decoder, codes: Tensor, pixels: Tensor) -> Verdict:
        recipe, count = self.recipe, self.sharp_crops(len(pixels))
        sharp = decoder(codes[:count], 1.0).float()
        decoded = (
            torch.cat([sharp, decoder(codes[count:]).float()]) if count < len(codes) else sharp
        )
        is_faithful = torch.arange(len(pixels), device=pixels.device) >= count
        verdict = self.distortion(
            decoded, pixels, 1 + ((recipe.faithful_weight or 1) - 1) * is_faithful
        )
        with without_autocast(pixels.device):
            weights = self.critic.weights(iterate=True)
        distance, fooling, fake, real = self._perceive(sharp, pixels[:count], weights)
        both = [torch.cat([a.detach(), b]) for a, b in zip(fake, real, strict=True)]
        critic_loss = torch.stack(
            [
                functional.softplus(logits[:count]).mean()
                + functional.softplus(-logits[count:]).mean()
                for logits in critic.scores(weights, both)
            ]
        ).sum()
        scale = (recipe.perceptual_weight or 0.0) * count / len(pixels)
        terms = {
            "perceptual_loss": scale * distance,
            "adversarial_loss": scale * (fooling * self.adversarial_weights).sum(),
        }
        figures = {"lpips": distance.detach(), "critic_loss": critic_loss.detach()}
        return Verdict(verdict.losses | terms, verdict.figures | figures, critic_loss)

    def balance(
        self, decoder: Decoder, codes: Tensor, pixels: Tensor, strength: float, group: ProcessGroup
    ) -> None:
        """Weigh each discriminator so that its gradient on the pixels is a set share of LPIPS's."""
        with torch.no_grad():
            sharp = decoder(codes[:_BALANCING_CROPS], 1.0).float()
            with without_autocast(pixels.device):
                weights = self.critic.weights(iterate=False)
        distance, fooling, _, _ = self._perceive(
            sharp.requires_grad_(), pixels[:_BALANCING_CROPS], weights
        )
        pulls = torch.stack(
            [
                torch.autograd.grad(loss, sharp, retain_graph=True)[0]
                .flatten(1)
                .norm(dim=1)
                .median()
                for loss in (distance, *fooling)
            ]
        )
        wanted = (self.shares * pulls[0] / pulls[1:]).nan_to_num(0, 0, 0)
        wanted = group.average([wanted.clamp(max=_LARGEST_ADVERSARIAL_WEIGHT) * strength])[0]
        self.adversarial_weights.lerp_(wanted, _BALANCING_RATE)

    def _perceive(
        self, decoded: Tensor, pixels: Tensor, weights: critic.Weights
    ) -> tuple[Tensor, Tensor, list[Tensor], list[Tensor]]:
        """LPIPS, the decoder's loss under each discriminator, and what they see of both sides."""
        fake = self.lpips.features(decoded)
        with torch.no_grad():
            real = self.lpips.features(pixels)
        distance = torch.stack([stage.mean() for stage in self.lpips.maps(fake, real)]).sum()
        seen = critic.evidence(decoded, fake)
        frozen = [
            [(kernel.detach(), bias.detach()) for kernel, bias in branch] for branch in weights
        ]
        fooling = [functional.softplus(-logits).mean() for logits in critic.scores(frozen, seen)]
        return distance, torch.stack(fooling), seen, critic.evidence(pixels, real)
