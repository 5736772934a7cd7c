"""Whether a network still is what a model file can describe, which is weights and no code."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vqtok.devices import device_of
from vqtok.errors import UsageError, cause_of
from vqtok.models.autoencoder import Autoencoder
from vqtok.nn import CodebookUpdate, Cosine, FiniteScalarQuantizer, Quantizer, VectorQuantizer

ConfigValues = dict[str, Any]  # some of a ModelConfig's

_LEAST_AGREEMENT = 0.99  # near-ties may fall either way


def check_storable(network: Autoencoder, name: str) -> None:
    """Refuse one that would load as damaged, or that would then give other tokens."""
    stock, config = Autoencoder(network.config), network.config.model_dump()
    for part in ("encoder", "decoder"):
        if _layers(getattr(network, part)) != _layers(getattr(stock, part)):
            raise UsageError(
                f"{name}: its {part} has other layers than its config describes, so it cannot be "
                "saved as a model. Save its state_dict with torch."
            )
    if not any(one.items() <= config.items() for one in storable_settings(network.quantizer)):
        raise UsageError(
            f"{name}: its quantizer is of another size or kind than its config describes, so it "
            "cannot be saved as a model. Pass the quantizer to vqtok.train instead."
        )


@torch.no_grad()
def storable_settings(quantizer: Quantizer) -> list[ConfigValues]:
    """Those of the built-in quantizers that act as this one does outside training."""
    name, was_training = type(quantizer).__name__, quantizer.training
    try:
        found = list(_matches(quantizer.eval()))
    except Exception as error:  # it is anyone's code
        raise UsageError(
            f"{name}: fails on (N, h, w, d) latents ({type(error).__name__}: {cause_of(error)}). "
            "It needs size, codes_of, indices_of, and a forward that returns a Quantized."
        ) from error
    finally:
        quantizer.train(was_training)
    if not found:
        raise UsageError(
            f"{name}: could not be saved as a model. A model file holds a codebook and no code, "
            "so in eval mode the quantizer must give each latent its nearest code, by distance or "
            "by angle. Train any other kind in your own loop, and use it through vqtok.wrap."
        )
    return found


def _matches(quantizer: Quantizer) -> Iterator[ConfigValues]:
    device = device_of(quantizer)
    codes = quantizer.codes_of(torch.arange(quantizer.size, device=device)).float()
    (size, dim), generator = codes.shape, torch.Generator().manual_seed(0)
    noise = torch.randn(2, 8, 32, dim, generator=generator, device="cpu").to(device)
    latents = codes.mean(0) + codes.std(0) * noise
    indices, result = quantizer.indices_of(latents), quantizer(latents)
    if result.loss.ndim or result.latents.shape != latents.shape:
        raise ValueError("its losses are not single numbers, or its latents have another shape")
    for settings, stock in _built_in(quantizer, codes):
        if (
            (stock.to(device).indices_of(latents) == indices).float().mean() >= _LEAST_AGREEMENT
            and result.indices.equal(indices)
            and torch.allclose(result.codes.float(), stock.codes_of(indices), atol=1e-4)
        ):
            yield {"codebook_size": size, "latent_dim": dim, **settings}


def _built_in(quantizer: Quantizer, codes: Tensor) -> Iterator[tuple[ConfigValues, Quantizer]]:
    if isinstance(quantizer, FiniteScalarQuantizer):
        levels = tuple(quantizer.levels.tolist())
        yield {"levels": levels}, FiniteScalarQuantizer(levels)
        return
    for name, lookup in (("cosine", Cosine()), ("euclidean", None)):
        stock = VectorQuantizer(len(codes), codes.shape[1], update=CodebookUpdate(), lookup=lookup)
        stock.codebook.copy_(codes)
        yield {"lookup": name, "levels": None}, stock


def _layers(module: torch.nn.Module) -> tuple[list[type], dict[str, torch.Size]]:
    shapes = {name: values.shape for name, values in module.named_parameters()}
    return list(map(type, module.modules())), shapes
