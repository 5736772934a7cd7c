"""Trials on one small photo, by which `auto` earns a device or a precision."""

import logging
from functools import cache
from pathlib import Path

import numpy as np
import torch

from vqtok.devices import resolve_device
from vqtok.errors import cause_of
from vqtok.images.read import read_image
from vqtok.models import tiled
from vqtok.models.autoencoder import Autoencoder
from vqtok.models.catalog import bundled
from vqtok.models.config import ModelConfig
from vqtok.models.file import read_model
from vqtok.nn.networks import Decoder
from vqtok.runtime.batching import BatchLimits

# In levels of 255.
_MOST_ERROR = {torch.float16: 1, torch.bfloat16: 4}


def photo(side: int = 256) -> np.ndarray:
    """(1, side, side, 3) uint8"""
    return np.array(read_image(Path(__file__).with_name("coffee.jpg"), size=side))[None]


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is a GPU only if that gives the CPU's tokens."""
    if str(name).lower() != "auto" or not torch.cuda.is_available():
        return resolve_device(name)
    return resolve_device("cuda" if _is_cuda_sound() else "cpu")


def decodes_alike(network: Autoencoder, exact: Decoder, reduced: Decoder) -> bool:
    weight = next(reduced.parameters())
    pixels, limits = torch.from_numpy(photo(128)), BatchLimits.on(weight.device)
    if weight.dtype == torch.float16:  # which can overflow, so the contrast is also driven up
        pixels = torch.cat([pixels, (pixels > 127).to(torch.uint8) * 255])
    grids = tiled.encode(network, network.encoder, pixels, limits)
    a, b = (tiled.decode(network, one, grids, (128, 128), limits).int() for one in (exact, reduced))
    return int((a - b).abs().max()) <= _MOST_ERROR[weight.dtype]


@cache
def _is_cuda_sound() -> bool:
    model = read_model(next(path for path in bundled() if path.stem == "f8-v2"))
    assert isinstance(model.info.config, ModelConfig)
    network, pixels = Autoencoder(model.info.config).eval(), torch.from_numpy(photo(32))
    network.load_weights(model.weights)

    def tokens_on(device: torch.device) -> torch.Tensor:
        return tiled.encode(network.to(device), network.encoder, pixels, BatchLimits.on(device))

    expected = tokens_on(torch.device("cpu"))
    try:
        if tokens_on(resolve_device("cuda")).equal(expected):
            return True
        cause = "it gave other tokens than the CPU for a test picture"
    except Exception as error:  # such as a GPU that this torch has no kernels for
        cause = cause_of(error)
    logging.getLogger("vqtok").warning(
        "Using the CPU, since the GPU failed (%.200s). Install a torch that suits it, or pass "
        "`device='cuda'` to use it anyway.",
        cause,
    )
    return False
