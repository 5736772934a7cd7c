"""Running a network over pictures of any size and number, in bounded memory."""

from contextlib import nullcontext
from itertools import product

import numpy as np
import torch
from torch import Tensor

from vqtok.models.autoencoder import Autoencoder, to_levels, to_unit_range
from vqtok.nn.networks import Decoder, Encoder
from vqtok.nn.padding import pad_pixels
from vqtok.nn.pieces import decode_tile, encode_tile
from vqtok.runtime.batching import BatchLimits
from vqtok.runtime.precision import full_precision
from vqtok.runtime.threads import inference_pool
from vqtok.runtime.tiling import TileAxis, tiles


@torch.no_grad()
def encode(network: Autoencoder, encoder: Encoder, pixels: Tensor, limits: BatchLimits) -> Tensor:
    """(N, H, W, 3) uint8 -> (N, h, w) int64, on the device of `pixels`."""
    stride = network.config.stride
    count, height, width, _ = pixels.shape
    rows, columns = -(-height // stride), -(-width // stride)
    grids = torch.empty(count, rows, columns, dtype=torch.int64, device=pixels.device)
    side = max(1, limits.tile_size // stride)
    batches = limits.batches(count, limits.tile_pixels(rows * stride, columns * stride))
    parts = list(product(batches, tiles(rows, columns, side, network.encoder.halo)))

    @torch.no_grad()  # for an inference thread
    def indices_of(part: tuple[slice, tuple[TileAxis, TileAxis]]) -> Tensor:
        batch, (down, across) = part
        area = down.scaled(stride).read, across.scaled(stride).read
        with full_precision(limits.device):
            tile = _padded(pixels[batch, *area].to(limits.device), network)
            latents = encode_tile(encoder, tile, (down.keep, across.keep))
            return network.quantizer.indices_of(latents)

    # With fewer than two parts each, some threads would stand idle for much of the time.
    threads = min(limits.threads, len(parts) // 2)
    with inference_pool(threads) if threads > 1 else nullcontext() as pool:
        found = (pool.map if pool else map)(indices_of, parts)
        for (batch, (down, across)), indices in zip(parts, found, strict=True):
            grids[batch, down.write, across.write] = indices
    return grids


@torch.no_grad()
def decode(
    network: Autoencoder,
    decoder: Decoder,
    grids: Tensor,
    size: tuple[int, int],
    limits: BatchLimits,
) -> Tensor:
    """(N, h, w) int64 -> (N, height, width, 3) uint8, on the device of `grids`."""
    stride, (width, height) = network.config.stride, size
    count, rows, columns = grids.shape
    pixels = torch.empty(count, height, width, 3, dtype=torch.uint8, device=grids.device)
    side = max(1, limits.tile_size // stride)
    with full_precision(limits.device):
        for batch in limits.batches(count, limits.tile_pixels(rows * stride, columns * stride)):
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
