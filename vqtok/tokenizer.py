"""The public Tokenizer: a trained network that knows which model it is."""

import hashlib
import os
from collections.abc import Callable
from copy import copy
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from PIL import Image
from pydantic import ValidationError
from torch import Tensor, nn

from vqtok.devices import device_of
from vqtok.errors import UsageError, VqtokError, damaged, first_problem
from vqtok.images.options import Filter, ReadOptions, Size
from vqtok.images.read import ImageLike, Picture, content_of, digest_of, read_picture
from vqtok.limits import MAX_PIXELS, check_pixels, check_whole
from vqtok.models.autoencoder import Autoencoder
from vqtok.models.backend import Backend, WeightChecksums
from vqtok.models.catalog import (
    DEFAULT_MODEL,
    ModelSpec,
    find_model,
    is_bundled,
    name_of,
    wrong_model,
)
from vqtok.models.config import ModelConfig, VqganConfig, WrappedConfig
from vqtok.models.factory import Factory
from vqtok.models.file import (
    ModelInfo,
    Precision,
    StoredModel,
    check_precision,
    options_for,
    read_model,
    weights_of,
)
from vqtok.models.native import Native
from vqtok.models.probe import choose_device
from vqtok.models.storable import check_storable
from vqtok.models.vqgan import VqganBackend
from vqtok.models.wrapped import Wrapped
from vqtok.runtime.batching import TILE_SIZE, BatchLimits
from vqtok.storage.atomic import check_output, write_bytes
from vqtok.tokens.file import (
    Tokens,
    check_grid,
    check_values,
    load_tokens,
    read_sidecar,
    token_dtype,
)
from vqtok.tokens.info import ModelName, Preprocessing, SourceImage, TokenInfo


def load(
    model: ModelSpec = DEFAULT_MODEL,
    device: str | torch.device = "auto",
    *,
    precision: Precision = "auto",
) -> "Tokenizer":
    """Load a model by its name, its file or any other form that `vqtok encode -m` takes.

    A Tokenizer that is passed in stays on its own device.
    """
    found = find_model(model)
    if isinstance(found, Path):
        stored = read_model(found)
        try:
            tokenizer = Tokenizer.of(stored, device, found)
        except ValueError as error:
            raise damaged(found, str(error)) from error
    elif isinstance(found, Factory):
        tokenizer = found.tokenizer.to(choose_device(device))
    else:
        tokenizer = cast(Tokenizer, found)
    if precision not in ("auto", tokenizer.precision):
        check_precision(precision)
        tokenizer = copy(tokenizer)  # which shares the weights
        tokenizer.precision = precision
    return tokenizer


def wrap(
    module: nn.Module,
    *,
    stride: int,
    codebook_size: int,
    name: str | None = None,
    filter: Filter | None = None,
) -> "Tokenizer":
    """A Tokenizer from any module with these two methods, on the device that it is on.

    `encode` takes (N, 3, H, W) floats in −1..1, and gives (N, H / stride, W / stride) indices.
    `decode` does the reverse.
    """
    name = name or type(module).__name__
    try:
        backend = Wrapped(module, name, WrappedConfig(stride=stride, codebook_size=codebook_size))
        return Tokenizer(backend, backend.info(filter))
    except ValidationError as error:
        raise UsageError(f"{name}: {first_problem(error)}. Correct the call to wrap.") from None


class Tokenizer(nn.Module):
    """Turns pictures into token grids and back. Make one with `vqtok.load` or `vqtok.wrap`.

    Inside another module it follows that one's device, but stays frozen and in fp32.
    """

    _known: WeightChecksums  # of the weights that `_info` describes

    def __init__(self, backend: Backend, info: ModelInfo, path: Path | None = None) -> None:
        super().__init__()
        self.backend, self.network, self.path = backend, backend.network, path
        self.stride, self.codebook_size = info.config.stride, info.config.codebook_size
        self.tile_size = TILE_SIZE
        self.batch_pixels: int | None = None
        self.precision: Precision = "auto"
        self._remember(info)
        self.eval()

    @classmethod
    def of(
        cls, model: StoredModel, device: str | torch.device = "auto", path: Path | None = None
    ) -> Self:
        """It may take over the memory of the model's weights."""
        name, config = model.info.name, model.info.config
        backend: Backend
        with torch.inference_mode(False):
            if isinstance(config, ModelConfig):
                backend = Native(config, model.weights, name, is_bundled=is_bundled(model.info))
            else:
                assert isinstance(config, VqganConfig)
                backend = VqganBackend(name, config, model.weights)
            backend.network.to(choose_device(device))
        return cls(backend, model.info, path)

    def __repr__(self) -> str:
        return f"<Tokenizer {self._info.name}: stride {self.stride}, {self.codebook_size} codes>"

    @property
    def info(self) -> ModelInfo:
        """Config, hashes and validation figures, true to the weights as they are now."""
        return self._true_info(with_decoder=True)

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def fingerprint(self) -> str:
        return self._token_model().fingerprint

    @property
    def device(self) -> torch.device:
        return device_of(self.network)

    @property
    def codebook(self) -> Tensor:
        """(K, d): the vector that the decoder gets for each token."""
        return self.backend.codebook().detach()

    @property
    def realism(self) -> float:
        """The default, which is 0 for a model without the dial."""
        return self._info.realism

    def encode(
        self,
        image: ImageLike,
        *,
        size: Size | None = None,
        filter: Filter | None = None,
        background: str = "white",
        frame: int = 1,
        max_pixels: int = MAX_PIXELS,
    ) -> Tokens:
        """A path, bytes, file, PIL image or uint8 array -> a grid of ceil(side / stride)."""
        options = ReadOptions(size, filter or "lanczos", background, frame, max_pixels)
        options = options_for([self._info], options, filter)
        content, place = content_of(image)
        picture = read_picture(content, options, place)
        if isinstance(content, bytes):
            digest = digest_of(content)
        else:
            digest = hashlib.sha256(picture.pixels.data).hexdigest()
        name = Path(image).name if isinstance(image, str | os.PathLike) else None
        info = self.describer(options)(picture, name, digest)
        return Tokens(self.encode_pixels(picture.views)[0], info)

    def decode(
        self,
        tokens: Tokens | np.ndarray | Tensor | str | os.PathLike[str],
        *,
        realism: float | None = None,
        max_pixels: int = MAX_PIXELS,
    ) -> Image.Image:
        """Tokens or their file -> a picture of the original size; a bare grid -> grid × stride."""
        place: object = "the grid"
        sidecar = None
        if isinstance(tokens, str | os.PathLike):
            place, sidecar = tokens, read_sidecar(Path(tokens))
            tokens = load_tokens(tokens, max_pixels=max_pixels)
        elif not isinstance(tokens, Tokens):
            tokens = Tokens(np.asarray(tokens.cpu() if isinstance(tokens, Tensor) else tokens))
        grid, info = tokens.grid, tokens.info
        if grid.ndim != 2:
            raise VqtokError(
                f"{place}: has shape {grid.shape}, not (h, w). Reshape it, or use decode_batch."
            )
        if origin := info or (sidecar if sidecar and sidecar.grid_shape == grid.shape else None):
            self.check_origin(place, origin, self._token_model())
        if info:
            check_grid(place, grid, info, max_pixels)
            size = info.width, info.height
        else:
            size = grid.shape[1] * self.stride, grid.shape[0] * self.stride
            check_pixels(place, *size, max_pixels)
            check_values(place, grid, self.codebook_size)
        return Image.fromarray(self.decode_grids(grid[None], *size, realism)[0])

    def encode_batch(
        self, pixels: Tensor, *, value_range: tuple[float, float] | None = None, offset: int = 0
    ) -> Tensor:
        """(N, 3, H, W) uint8 -> (N, h, w) int64, on the device that `pixels` is on.

        Floats need their `value_range`, such as (0, 1) or (-1, 1), and are rounded to 8 bits.
        `offset` is added to every token.
        """
        if not isinstance(pixels, Tensor) or pixels.ndim != 4 or pixels.shape[1] != 3:
            raise UsageError(
                f"encode_batch takes an (N, 3, H, W) tensor, not a {type(pixels).__name__} of "
                f"shape {tuple(np.shape(pixels))}. For NHWC, pass pixels.permute(0, 3, 1, 2)."
            )
        self.check_size("the batch", pixels.shape[3], pixels.shape[2])
        if pixels.dtype != torch.uint8:
            pixels = _round_to_levels(pixels, value_range)
        grids = self.backend.encode(pixels.permute(0, 2, 3, 1), self.limits(), self.precision)
        return grids + offset if offset else grids

    def decode_batch(
        self,
        grids: Tensor,
        shape: tuple[int, int] | None = None,
        *,
        offset: int = 0,
        realism: float | None = None,
    ) -> Tensor:
        """(N, h, w) integers, or (N, L) with a `shape` -> (N, 3, H, W) uint8 on the same device.

        `offset` is taken off every token first.
        """
        grids = grids if isinstance(grids, Tensor) else torch.from_numpy(np.array(grids))
        if shape and grids.ndim == 2 and grids.shape[1] == shape[0] * shape[1]:
            grids = grids.reshape(len(grids), *shape)
        is_whole = not (grids.is_floating_point() or grids.dtype == torch.bool)
        if grids.ndim != 3 or not is_whole or (shape and grids.shape[1:] != tuple(shape)):
            raise UsageError(
                "decode_batch takes (N, h, w) integers, or (N, h × w) with shape=(h, w), not "
                f"{grids.dtype} of shape {tuple(grids.shape)}."
            )
        grids = grids.long() - offset
        if not grids.numel() or ((grids < 0) | (grids >= self.codebook_size)).any():
            check_values("the batch", grids.cpu().numpy() + offset, self.codebook_size, offset)
        size = grids.shape[2] * self.stride, grids.shape[1] * self.stride
        return self._decode(grids, size, realism).permute(0, 3, 1, 2)

    forward = encode_batch

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write a model file of the weights as they are now."""
        check_output(Path(path), force=force)
        write_bytes(Path(path), self.to_bytes(), replace=force, durable=True)

    # What jobs use.

    def to_bytes(self) -> bytes:
        if isinstance(self._info.config, WrappedConfig):
            raise UsageError(f"{self.name}: is wrapped, so it has no model file. Save the module.")
        if isinstance(self.network, Autoencoder):
            check_storable(self.network, self._info.name)
        return StoredModel(self.info, weights_of(self.backend.tensors())).to_bytes()

    def encode_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """(N, H, W, 3) uint8 -> (N, h, w) in the stored dtype."""
        indices = self.encode_batch(torch.from_numpy(pixels).permute(0, 3, 1, 2))
        return indices.numpy().astype(token_dtype(self.codebook_size))

    def decode_grids(
        self, grids: np.ndarray, width: int, height: int, realism: float | None = None
    ) -> np.ndarray:
        """(N, h, w) tokens that are known to be valid -> (N, height, width, 3) uint8."""
        indices = torch.from_numpy(grids.astype(np.int64))
        return self._decode(indices, (width, height), realism).numpy()

    def round_trip(
        self, pixels: np.ndarray, realism: float | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """(N, H, W, 3) uint8 -> the grids, and the pixels that `decode` would write."""
        grids = self.encode_pixels(pixels)
        return grids, self.decode_grids(grids, pixels.shape[2], pixels.shape[1], realism)

    def describer(self, options: ReadOptions) -> Callable[..., TokenInfo]:
        """Gives the metadata of this model's tokens for a picture, its name and its digest."""
        shared: dict[str, Any] = {
            "stride": self.stride,
            "codebook_size": self.codebook_size,
            "model": self._token_model(),
            "preprocessing": Preprocessing.of(options, self.precision),
        }

        def describe(picture: Picture, name: str | None, digest: str, **fields: Any) -> TokenInfo:
            (width, height), (_, rows, columns, _) = picture.source_size, picture.views.shape
            source = SourceImage(
                name=name, width=width, height=height, frames=picture.frames, sha256=digest
            )
            return TokenInfo(width=columns, height=rows, source=source, **shared, **fields)

        return describe

    def check_origin(self, place: object, origin: TokenInfo, model: ModelName) -> None:
        """Refuse tokens that are not those of `model`, which is this one's name."""
        if origin.model.fingerprint != model.fingerprint:
            raise wrong_model(place, origin.model, model)
        if (origin.stride, origin.codebook_size) != (self.stride, self.codebook_size):
            raise damaged(place, "its stride or codebook size is not its model's")

    def check_size(self, place: object, width: int, height: int) -> None:
        if self.backend.halo is None:
            check_whole(place, width, height)

    def native_network(self, purpose: str) -> Autoencoder:
        """For work that only vqtok's own architecture allows."""
        if not isinstance(self.network, Autoencoder):
            raise UsageError(
                f"{self.name}: {purpose} works only with vqtok's own architecture. Use a bundled "
                "model, or one that vqtok has trained."
            )
        return self.network

    def decoding_precision(self, realism: float | None = None) -> str:
        return self.backend.decoding_precision(self.realism_for(realism), self.precision)

    def realism_for(self, asked: float | None) -> float:
        return self._info.realism_for(asked)

    def limits(self) -> BatchLimits:
        limits = self.backend.limits(BatchLimits.on(self.device, self.tile_size))
        return limits._replace(pixels=self.batch_pixels or limits.pixels)

    # A parent module passes these on to its children.

    def train(self, mode: bool = True) -> Self:
        self.training = False
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """A parent's weight initialisation must not reach the trained network."""
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(torch.empty(0, dtype=torch.float32, device=self.device)).device
        self.network.to(device)
        return self

    def _decode(self, grids: Tensor, size: tuple[int, int], realism: float | None) -> Tensor:
        self.check_size("the grid", *size)
        realism = self.realism_for(realism)
        return self.backend.decode(grids, size, realism, self.limits(), self.precision)

    def _token_model(self) -> ModelName:
        return name_of(self._true_info(with_decoder=False))

    def _true_info(self, *, with_decoder: bool) -> ModelInfo:
        if not self._known.fits(self.backend.tensors(), () if with_decoder else "decoder."):
            self._remember(self.backend.describe(self._info))
            self.path = None
        return self._info

    def _remember(self, info: ModelInfo) -> None:
        self._info = info
        self._known = WeightChecksums(self.backend.tensors())


def _round_to_levels(pixels: Tensor, value_range: tuple[float, float] | None) -> Tensor:
    if value_range is None:
        raise UsageError(
            f"{pixels.dtype} pixels have no agreed range. Pass uint8, or say which with "
            "value_range=(0, 1) or (-1, 1)."
        )
    low, high = value_range
    levels = ((pixels.detach().float() - low) * (255 / (high - low))).round()
    if not ((levels >= 0) & (levels <= 255)).all():
        raise VqtokError(f"Some pixels lie outside value_range={value_range}. Clamp or rescale.")
    return levels.to(torch.uint8)
