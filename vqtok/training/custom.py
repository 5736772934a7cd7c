"""Training with the user's own quantizer or gradient estimator."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from vqtok.errors import UsageError
from vqtok.models.config import ModelConfig
from vqtok.models.storable import storable_settings
from vqtok.nn import GradientEstimator, Quantizer
from vqtok.training.recipe import Recipe


class CustomParts(NamedTuple):
    quantizer: Quantizer | None = None
    estimator: GradientEstimator | None = None

    def names(self) -> dict[str, str]:
        """Their classes, by which a run knows them again."""
        parts = self._asdict().items()
        return {role: type(part).__name__ for role, part in parts if part is not None}

    def applied_to(self, recipe: Recipe) -> Recipe:
        """The recipe with what these parts decide. A quantizer that cannot be saved is refused."""
        for role, kind in (("quantizer", Quantizer), ("estimator", GradientEstimator)):
            if not isinstance(part := getattr(self, role), kind | None):
                raise UsageError(
                    f"{role}={part!r:.40}: is not a vqtok.nn.{kind.__name__}. Pass an instance of "
                    "a subclass, or name a built-in one in the recipe."
                )
        if self.quantizer is not None and self.estimator is not None:
            raise UsageError("Your own quantizer makes its own gradient. Give the estimator to it.")
        if self.estimator is not None and (recipe.levels or recipe.quantizer in ("fsq", "lfq")):
            raise UsageError("FSQ and LFQ take no estimator. Use the quantizer vq or simvq.")
        decided: dict[str, Any] = {}
        if self.estimator is not None:
            decided = {"gradient": "custom"}
        elif self.quantizer is not None:
            decided = {"quantizer": "custom", **_settings_after_training(self.quantizer)}
        for key, value in recipe.given().items():
            if decided.get(key, value) != value:
                raise UsageError(
                    f"{key} = {value} contradicts your {''.join(self.names())}, which decides it. "
                    "Leave it out of the recipe."
                )
            if key in ("quantizer", "gradient") and value == "custom" and key not in decided:
                raise UsageError(f"{key} = custom needs its module. Pass that to vqtok.train.")
        return recipe.override(**decided)

    def check_fits(self, recipe: Recipe, base: ModelConfig) -> None:
        """Fine-tuning keeps a model's shape."""
        for key in ("codebook_size", "latent_dim", "lookup", "levels"):
            own, wanted = getattr(recipe, key), getattr(base, key)
            if self.quantizer is not None and own not in (None, wanted):
                raise UsageError(
                    f"{self.names()['quantizer']}: has {key} = {own}, and the `start_from` model "
                    f"{wanted}. Make them equal, or train a new model."
                )

    @contextmanager
    def seeded(self, device: torch.device, *numbers: int) -> Iterator[None]:
        """Their random draws follow from these numbers, so a resumed run draws the same."""
        if self.quantizer is None and self.estimator is None:
            yield
            return
        is_cuda = device.type == "cuda"
        seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
        with torch.random.fork_rng([device] if is_cuda else []):
            torch.default_generator.manual_seed(seed)
            if is_cuda:
                torch.cuda.manual_seed(seed)
            yield


@torch.no_grad()
def _settings_after_training(quantizer: Quantizer) -> dict[str, Any]:
    """Its state is shaken for the test, since a bias or a layer that starts as the identity would
    otherwise show its effect only after training.
    """
    generator = torch.Generator().manual_seed(0)
    originals = {v: v.clone() for v in quantizer.state_dict().values() if v.is_floating_point()}
    try:
        for values in originals:
            noise = torch.randn(values.shape, generator=generator, device="cpu")
            values.add_(noise.abs().to(values), alpha=0.1)
        return storable_settings(quantizer)[0]
    finally:
        for values, original in originals.items():
            values.copy_(original)
