"""The public Tokenizer: padding, tiling and device around a trained network."""

import hashlib
import math
import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from vqtok.devices import resolve_device
from vqtok.errors import UsageError, VqtokError
from vqtok.files.records import damaged
from vqtok.images.read import ImageLike, Picture, ReadOptions, read_picture
from vqtok.limits import MAX_PIXELS, check_pixels
from vqtok.models.autoencoder import Autoencoder, to_levels, to_unit_range
from vqtok.models.catalog import DEFAULT_MODEL, ModelSpec, find_model, name_of, wrong_model
from vqtok.models.file import StoredModel, read_model
from vqtok.nn.precision import full_precision
from vqtok.nn.tiling import tiles
from vqtok.sources.sample import FileSource
from vqtok.tokens.file import (
    Preprocessing,
    Source,
    TokenInfo,
    Tokens,
    check_values,
    load_tokens,
    token_dtype,
)

_TILE_PIXELS = 1024
# Pixels in one pass: a CPU is fastest while features stay in cache, a GPU when it is kept full.
_CPU_PASS_PIXELS = 1 << 19
_ACCELERATOR_PASS_PIXELS = 1 << 23


def load(model: ModelSpec = DEFAULT_MODEL, device: str | torch.device = "auto") -> "Tokenizer":
    """Load a bundled model by name, a model file, or a run folder."""
    path = find_model(model)
    stored = read_model(path)
    try:
        return Tokenizer(stored, device, path)
    except ValueError as error:
        raise damaged(path, str(error)) from error


class Tokenizer:
    """Turns pictures into token grids and back. Make one with `vqtok.load`."""

    def __init__(
        self, model: StoredModel, device: str | torch.device = "auto", path: Path | None = None
    ) -> None:
        self.info = model.info
        self.path = path
        self.name = model.info.name
        self.fingerprint = model.info.fingerprint
        self.stride = model.info.config.stride
        self.codebook_size = model.info.config.codebook_size
        self.device = resolve_device(device)
        self.tile_size = _TILE_PIXELS
        self.pass_pixels = (
            _CPU_PASS_PIXELS if self.device.type == "cpu" else _ACCELERATOR_PASS_PIXELS
        )
        # The config is not trusted with an allocation until the weights bear it out.
        if model.info.config.least_parameters() > sum(w.size for w in model.weights.values()):
            raise ValueError("its weights do not fit its config")
        # Building a network draws random weights, which must not disturb the caller's seed.
        with torch.random.fork_rng(devices=[]):
            self.network = Autoencoder(model.info.config)
        self.network.load_weights(model.weights)
        self.network.to(self.device).eval().requires_grad_(False)

    def __repr__(self) -> str:
        return f"<Tokenizer {self.name}: stride {self.stride}, {self.codebook_size} codes>"

    def encode(
        self,
        image: ImageLike,
        *,
        size: int | None = None,
        background: str = "white",
        frame: int = 1,
        max_pixels: int = MAX_PIXELS,
    ) -> Tokens:
        """A path, PIL image or uint8 array -> a (ceil(H / stride), ceil(W / stride)) grid."""
        options = ReadOptions(size, background, frame, max_pixels)
        picture = read_picture(image, options)
        if isinstance(image, str | os.PathLike):
            name = Path(image).name
            digest = FileSource(name, os.fspath(image)).digest()
        else:
            name, digest = None, hashlib.sha256(picture.pixels.data).hexdigest()
        grid = self.encode_pixels(picture.pixels[None])[0]
        return Tokens(grid, self.describe(picture, options, name, digest, {}))

    def decode(
        self,
        tokens: Tokens | np.ndarray | Tensor | str | os.PathLike[str],
        *,
        max_pixels: int = MAX_PIXELS,
    ) -> Image.Image:
        """Tokens or their file -> a picture of the original size; a bare grid -> grid × stride."""
        name: object = "the grid"
        if isinstance(tokens, str | os.PathLike):
            name, tokens = tokens, load_tokens(tokens, max_pixels=max_pixels)
        elif not isinstance(tokens, Tokens):
            tokens = Tokens(np.asarray(tokens.cpu() if isinstance(tokens, Tensor) else tokens))
        width, height = self.decoded_size(tokens, name, max_pixels)
        return Image.fromarray(self.decode_grids(tokens.grid[None], width, height)[0])

    def encode_batch(
        self, pixels: Tensor, *, value_range: tuple[float, float] | None = None
    ) -> Tensor:
        """(N, 3, H, W) uint8 -> (N, h, w) int64, on the device that `pixels` is on.

        Floats need their `value_range`, such as (0, 1) or (-1, 1), and are rounded to 8 bits.
        """
        if not isinstance(pixels, Tensor) or pixels.ndim != 4 or pixels.shape[1] != 3:
            raise UsageError(
                f"encode_batch takes an (N, 3, H, W) tensor, not a {type(pixels).__name__} of "
                f"shape {tuple(np.shape(pixels))}. For NHWC, pass pixels.permute(0, 3, 1, 2)."
            )
        if pixels.dtype != torch.uint8:
            pixels = _round_to_levels(pixels, value_range)
        return self._encode(pixels.permute(0, 2, 3, 1))

    def decode_batch(self, grids: Tensor) -> Tensor:
        """(N, h, w) integers -> (N, 3, h × stride, w × stride) uint8, on the same device."""
        grids = torch.as_tensor(grids)
        if grids.ndim != 3 or grids.is_floating_point():
            raise UsageError(
                f"decode_batch takes (N, h, w) integers, not {grids.dtype} of shape "
                f"{tuple(grids.shape)}."
            )
        check_values("the batch", grids.cpu().numpy(), self.codebook_size)
        height, width = (side * self.stride for side in grids.shape[1:])
        return self._decode(grids.long(), width, height).permute(0, 3, 1, 2)

    def encode_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """(N, H, W, 3) uint8 -> (N, h, w) in the stored dtype."""
        indices = self._encode(torch.from_numpy(pixels))
        return indices.numpy().astype(token_dtype(self.codebook_size))

    def decode_grids(self, grids: np.ndarray, width: int, height: int) -> np.ndarray:
        """(N, h, w) tokens that are known to be valid -> (N, height, width, 3) uint8."""
        return self._decode(torch.from_numpy(grids.astype(np.int64)), width, height).numpy()

    def round_trip(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(H, W, 3) uint8 -> its grid, and the pixels that `decode` would write."""
        grids = self.encode_pixels(pixels[None])
        return grids[0], self.decode_grids(grids, pixels.shape[1], pixels.shape[0])[0]

    def describe(
        self,
        picture: Picture,
        options: ReadOptions,
        name: str | None,
        digest: str,
        texts: dict[str, str],
    ) -> TokenInfo:
        """The metadata of this model's tokens for `picture`."""
        width, height = picture.source_size
        return TokenInfo(
            width=picture.pixels.shape[1],
            height=picture.pixels.shape[0],
            stride=self.stride,
            codebook_size=self.codebook_size,
            model=name_of(self.info),
            source=Source(
                name=name, width=width, height=height, frames=picture.frames, sha256=digest
            ),
            preprocessing=Preprocessing.of(options),
            texts=texts,
        )

    def decoded_size(self, tokens: Tokens, name: object, max_pixels: int) -> tuple[int, int]:
        """(width, height), after checking that this model can decode `tokens`."""
        if tokens.grid.ndim != 2:
            raise VqtokError(
                f"{name}: has shape {tokens.grid.shape}, not (h, w). Reshape it, or use "
                "decode_batch."
            )
        if info := tokens.info:
            if info.model.fingerprint != self.fingerprint:
                raise wrong_model(name, info.model, name_of(self.info))
            if (info.stride, info.codebook_size) != (self.stride, self.codebook_size):
                raise damaged(name, "its stride or codebook size is not its model's")
            tokens.check(name, max_pixels)
            return info.width, info.height
        height, width = (side * self.stride for side in tokens.grid.shape)
        check_pixels(name, width, height, max_pixels)
        check_values(name, tokens.grid, self.codebook_size)
        return width, height

    @torch.no_grad()
    def _encode(self, pixels: Tensor) -> Tensor:
        """(N, H, W, 3) uint8 -> (N, h, w) int64. Only one tile at a time is on the device."""
        count, height, width, _ = pixels.shape
        rows, columns = -(-height // self.stride), -(-width // self.stride)
        grids = torch.empty(count, rows, columns, dtype=torch.int64, device=pixels.device)
        with full_precision(self.device):
            for batch in self._batches(count, height, width):
                for down, across in tiles(rows, columns, self._side, self.network.encoder.halo):
                    area = down.scaled(self.stride).read, across.scaled(self.stride).read
                    tile = to_unit_range(pixels[batch, *area].to(self.device))
                    padding = (0, -tile.shape[3] % self.stride, 0, -tile.shape[2] % self.stride)
                    if any(padding):
                        tile = functional.pad(tile, padding, mode="replicate")
                    latents = self.network.encoder(tile)[:, down.keep, across.keep]
                    indices = self.network.quantizer.indices_of(latents)
                    grids[batch, down.write, across.write] = indices
        return grids

    @torch.no_grad()
    def _decode(self, grids: Tensor, width: int, height: int) -> Tensor:
        """(N, h, w) int64 -> (N, height, width, 3) uint8."""
        count, rows, columns = grids.shape
        pixels = torch.empty(count, height, width, 3, dtype=torch.uint8, device=grids.device)
        with full_precision(self.device):
            for batch in self._batches(count, height, width):
                for down, across in tiles(rows, columns, self._side, self.network.decoder.halo):
                    indices = grids[batch, down.read, across.read].to(self.device)
                    tile = to_levels(self.network.decoder(self.network.quantizer.codes_of(indices)))
                    down, across = down.scaled(self.stride), across.scaled(self.stride)
                    target = pixels[batch, down.write, across.write]
                    kept = tile[:, down.keep, across.keep]
                    target.copy_(kept[:, : target.shape[1], : target.shape[2]])
        return pixels

    @property
    def _side(self) -> int:
        return max(1, self.tile_size // self.stride)

    def _batches(self, count: int, height: int, width: int) -> list[slice]:
        tile = (min(max(side, self.stride), self.tile_size) for side in (height, width))
        size = max(1, self.pass_pixels // math.prod(tile))
        return [slice(start, start + size) for start in range(0, count, size)]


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
