"""What the Tokenizer needs from any kind of model. Nothing above it looks at a model's layers."""

from typing import Protocol

import torch
from torch import Tensor, nn

from vqtok.models.autoencoder import to_unit_range
from vqtok.models.file import ModelInfo, Precision
from vqtok.nn.padding import pad_pixels
from vqtok.runtime.batching import BatchLimits

_COPIED_VALUES = 1 << 14
_SAME_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Backend(Protocol):
    """Its stride, codebook size and fingerprint are in its ModelInfo."""

    halo: int | None  # in tokens. None if it cannot be tiled exactly, and so runs pictures whole

    @property
    def network(self) -> nn.Module: ...

    def encode(self, pixels: Tensor, limits: BatchLimits, precision: Precision) -> Tensor:
        """(N, H, W, 3) uint8 -> (N, h, w) int64, on the device of `pixels`."""

    def decode(
        self,
        grids: Tensor,
        size: tuple[int, int],
        realism: float,
        limits: BatchLimits,
        precision: Precision,
    ) -> Tensor:
        """(N, h, w) int64 -> (N, height, width, 3) uint8, on the device of `grids`."""

    def decoding_precision(self, realism: float, precision: Precision) -> str:
        """The one in which `decode` runs when it is asked for `precision`."""

    def limits(self, usual: BatchLimits) -> BatchLimits:
        """How much it takes at once, given what suits the bundled models."""

    def codebook(self) -> Tensor: ...

    def tensors(self) -> dict[str, Tensor]:
        """The weights that its model file would hold. The decoder's start with `decoder.`."""

    def describe(self, earlier: ModelInfo) -> ModelInfo:
        """After its weights have changed."""


class WeightChecksums:
    """Little to keep, yet they change when any value does or rows swap places.

    Weights are compared rather than watched, since edits through `.data` leave no mark.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._sums = {name: _sums(values) for name, values in tensors.items()}

    def fits(self, tensors: dict[str, Tensor], but: str | tuple[()] = ()) -> bool:
        """Apart from the tensors whose names start with `but`."""
        return tensors.keys() == self._sums.keys() and all(
            self._sums[name].to(values.device).equal(_sums(values))
            for name, values in tensors.items()
            if not name.startswith(but)
        )


def _sums(tensor: Tensor) -> Tensor:
    values = tensor.detach()
    if values.numel() <= _COPIED_VALUES:
        return values.clone()
    in_memory = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True))
    bits = in_memory.reshape(len(in_memory), -1).view(
        _SAME_SIZE.get(values.element_size(), torch.uint8)
    )
    return torch.cat([bits.sum(axis, dtype=bits.dtype) for axis in (0, 1)])


def whole_input(pixels: Tensor, stride: int, low: int = -1) -> Tensor:
    """(N, H, W, 3) uint8 -> (N, 3, H, W) in low..1, with its edges repeated up to whole tokens."""
    bottom, right = (-side % stride for side in pixels.shape[1:3])
    padded = pad_pixels(pixels.permute(0, 3, 1, 2), (0, right, 0, bottom))
    return to_unit_range(padded.permute(0, 2, 3, 1), low)
