"""Running a network over pictures of any size and number, in bounded memory."""

import math
from contextlib import nullcontext
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vqtok.models.autoencoder import Autoencoder, to_levels, to_unit_range
from vqtok.nn.lanes import lanes_on, open_lanes
from vqtok.nn.networks import Decoder, Encoder
from vqtok.nn.padding import pad_pixels
from vqtok.nn.pieces import decode_tile, encode_tile
from vqtok.nn.precision import full_precision
from vqtok.nn.tiling import Span, tiles

TILE_SIZE = 1024
# A CPU is fastest while features stay in cache, a GPU when it is kept full.
_CPU_PASS_PIXELS, _GPU_PASS_PIXELS = 1 << 19, 1 << 22


class Pass(NamedTuple):
    """How much goes through the network at once, and in how many lanes side by side."""

    device: torch.device
    tile_size: int
    pixels: int
    lanes: int

    @classmethod
    def on(cls, device: torch.device, tile_size: int = TILE_SIZE) -> "Pass":
        pixels = _CPU_PASS_PIXELS if device.type == "cpu" else _GPU_PASS_PIXELS
        return cls(device, tile_size, pixels, lanes_on(device))

    @staticmethod
    def least(several: list["Pass"]) -> "Pass":
        """What suits all of several models."""
        pixels, lanes = min(one.pixels for one in several), min(one.lanes for one in several)
        return several[0]._replace(pixels=pixels, lanes=lanes)

    def batches(self, count: int, height: int, width: int) -> list[slice]:
        tile = (min(max(side, 1), self.tile_size) for side in (height, width))
        size = max(1, self.pixels // math.prod(tile))
        return [slice(start, start + size) for start in range(0, count, size)]


@torch.no_grad()
def encode(network: Autoencoder, encoder: Encoder, pixels: Tensor, limits: Pass) -> Tensor:
    """(N, H, W, 3) uint8 -> (N, h, w) int64, on the device of `pixels`."""
    stride = network.config.stride
    count, height, width, _ = pixels.shape
    rows, columns = -(-height // stride), -(-width // stride)
    grids = torch.empty(count, rows, columns, dtype=torch.int64, device=pixels.device)
    side = max(1, limits.tile_size // stride)
    batches = limits.batches(count, rows * stride, columns * stride)
    parts = list(product(batches, tiles(rows, columns, side, network.encoder.halo)))

    @torch.no_grad()  # for a lane's thread
    def indices_of(part: tuple[slice, tuple[Span, Span]]) -> Tensor:
        batch, (down, across) = part
        area = down.scaled(stride).read, across.scaled(stride).read
        with full_precision(limits.device):
            tile = _padded(pixels[batch, *area].to(limits.device), network)
            latents = encode_tile(encoder, tile, (down.keep, across.keep))
            return network.quantizer.indices_of(latents)

    # With fewer than two parts each, some lanes would stand idle for much of the time.
    lanes = min(limits.lanes, len(parts) // 2)
    with open_lanes(lanes) if lanes > 1 else nullcontext() as pool:
        found = (pool.map if pool else map)(indices_of, parts)
        for (batch, (down, across)), indices in zip(parts, found, strict=True):
            grids[batch, down.write, across.write] = indices
    return grids


@torch.no_grad()
def decode(
    network: Autoencoder, decoder: Decoder, grids: Tensor, size: tuple[int, int], limits: Pass
) -> Tensor:
    """(N, h, w) int64 -> (N, height, width, 3) uint8, on the device of `grids`."""
    stride, (width, height) = network.config.stride, size
    count, rows, columns = grids.shape
    pixels = torch.empty(count, height, width, 3, dtype=torch.uint8, device=grids.device)
    side = max(1, limits.tile_size // stride)
    with full_precision(limits.device):
        for batch in limits.batches(count, rows * stride, columns * stride):
            for down, across in tiles(rows, columns, side, decoder.halo):
                indices = grids[batch, down.read, across.read].to(limits.device)
                codes = network.quantizer.codes_of(indices)
                tile = decode_tile(decoder, codes, (down.keep, across.keep))
                target = pixels[batch, down.scaled(stride).write, across.scaled(stride).write]
                target.copy_(to_levels(tile)[:, : target.shape[1], : target.shape[2]])
    return pixels


def _padded(pixels: Tensor, network: Autoencoder) -> Tensor:
    """The encoder's input: whole tokens and a margin, added while the pixels are still bytes."""
    stride, margin = network.config.stride, network.encoder.first.margin
    bottom, right = (margin + -side % stride for side in pixels.shape[1:3])
    padded = pad_pixels(pixels.permute(0, 3, 1, 2), (margin, right, margin, bottom))
    levels = padded.permute(0, 2, 3, 1)
    if levels.is_cpu:  # glibc is poor at reusing torch's aligned blocks, so those fault in anew
        levels = torch.from_numpy(np.empty(levels.shape, np.float32)).copy_(levels)
    return to_unit_range(levels)
