"""Training with the user's own quantizer or gradient estimator."""

from typing import Any, NamedTuple

import torch

from vqtok.errors import UsageError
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
        decided: dict[str, Any] = {}
        if self.estimator is not None:
            decided = {"gradient": "custom"}
        elif self.quantizer is not None:
            decided = {"quantizer": "custom", **_settings_after_training(self.quantizer)}
        for key, value in recipe.given().items():
            if decided.get(key, value) != value:
                raise UsageError(
                    f"{key} = {value} differs from your {''.join(self.names())}'s {decided[key]}. "
                    "Leave it out of the recipe."
                )
            if key in ("quantizer", "gradient") and value == "custom" and key not in decided:
                raise UsageError(f"{key} = custom needs its module. Pass that to vqtok.train.")
        return recipe.override(**decided)


@torch.no_grad()
def _settings_after_training(quantizer: Quantizer) -> dict[str, Any]:
    """Its weights are shaken for the test, since a layer that starts as the identity would
    otherwise show its effect only after training.
    """
    generator = torch.Generator().manual_seed(0)
    originals = {values: values.clone() for values in quantizer.parameters()}
    try:
        for values in originals:
            noise = torch.randn(values.shape, generator=generator, device="cpu")
            values.add_(noise.to(values), alpha=0.1)
        return storable_settings(quantizer)[0]
    finally:
        for values, original in originals.items():
            values.copy_(original)
