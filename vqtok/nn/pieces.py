"""Running a network's layers without gradients, in the way that suits a large tile.

On a CPU each block works on a band of rows at a time, so its hidden units never leave the cache.
On any device a decoder drops its halo as soon as no later layer can reach it.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from vqtok.nn.blocks import Block, Conv, DepthToSpace, Upsample
from vqtok.nn.networks import Decoder, Encoder
from vqtok.nn.padding import pad

_BAND_BYTES = 8 << 20

Area = tuple[slice, slice]


def encode_tile(encoder: Encoder, padded: Tensor, keep: Area) -> Tensor:
    """The latents of the tokens in `keep`, from pixels that have the first layer's margin."""
    features = Conv.forward(encoder.first, padded.to(encoder.first.weight.dtype))
    for layer in list(encoder.layers)[1:]:
        features = _run(layer, features)
    # On MPS a convolution misreads a sliced view (pytorch issue 180984).
    return encoder.latents_of(features[:, :, *keep].contiguous(memory_format=torch.channels_last))


def decode_tile(decoder: Decoder, codes: Tensor, keep: Area) -> Tensor:
    """The pixels of the tokens in `keep`, from a frozen decoder."""
    features = codes.permute(0, 3, 1, 2).to(next(decoder.parameters()).dtype)
    spans = [(span.start, span.stop) for span in keep]
    for layer, reach in zip(decoder.layers, _reaches_after(decoder), strict=True):
        features = _run(layer, features)
        factor = _growth(layer)
        spans = [(start * factor, stop * factor) for start, stop in spans]
        needed = [slice(max(0, start - reach), stop + reach) for start, stop in spans]
        features = features[:, :, *needed]
        spans = [(a - cut.start, b - cut.start) for (a, b), cut in zip(spans, needed, strict=True)]
    return features


def _growth(layer: nn.Module) -> int:
    if isinstance(layer, DepthToSpace):
        return layer.factor
    return 2 if isinstance(layer, Upsample) else 1


def _reaches_after(decoder: Decoder) -> list[int]:
    """For each layer's output: how many positions around the kept ones are still needed."""
    reaches = [0]
    for layer in list(decoder.layers)[:0:-1]:
        reaches.append(-(-reaches[-1] // _growth(layer)) + (not isinstance(layer, DepthToSpace)))
    return reaches[::-1]


def _run(layer: nn.Module, features: Tensor) -> Tensor:
    if not isinstance(layer, Block):
        return layer(features)
    count, _, rows, columns = features.shape
    positions = _BAND_BYTES // (layer.hidden_units * features.element_size())
    if not features.is_cpu or count * rows * columns <= positions:
        return layer(features)
    folded = layer.folded(0)
    # In place, since fresh memory is slow. A band is written once the next has read its last row.
    waiting: list[tuple[Tensor, Tensor]] = []
    for images, top, bottom in _bands(count, rows, columns, positions):
        margins = (1, 1, int(top == 0), int(bottom == rows))
        padded = pad(features[images, :, max(0, top - 1) : bottom + 1], margins)
        if waiting:
            Tensor.add_(*waiting.pop())
        waiting.append((features[images, :, top:bottom], layer.branch(padded, folded)))
    Tensor.add_(*waiting.pop())
    return features


def _bands(count: int, rows: int, columns: int, positions: int) -> Iterator[tuple[slice, int, int]]:
    """Several whole images, or equal bands of one, of about `positions` each."""
    together, parts = max(1, positions // (rows * columns)), -(-rows * columns // positions)
    parts = min(parts, rows)
    for image in range(0, count, together):
        for part in range(parts):
            yield slice(image, image + together), part * rows // parts, (part + 1) * rows // parts
