"""The network's part in an `encode` job: batches to tokens, and the PSNR of a sample of them."""

from collections.abc import Callable, Sequence
from itertools import cycle

import numpy as np
import torch

from vqtok.jobs.batching import concatenated
from vqtok.jobs.pipeline import Read
from vqtok.stats.quality import mse, psnr
from vqtok.tokenizer import Tokenizer
from vqtok.tokens.file import token_dtype

_MOST_MEASURED = 256
# So that even a small job has a figure, its first pictures are measured if they are this small.
_FIRST_PICTURES, _FIRST_PIXELS = 8, 400_000
_LONE_PIXELS = 1 << 22
# A picture is measured for every so many that would cost as much to encode as it does to decode.
_THRIFT = 20


class BatchEncoder:
    """Starts a batch and returns at once. On CUDA, one batch's copies overlap another's work."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        device = tokenizer.device
        streams = [torch.cuda.Stream(device) for _ in range(2 * (device.type == "cuda"))]
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream(device))
        self._streams = cycle(streams) if streams else None

    def __call__(self, reads: list[Read]) -> Callable[[], Sequence[np.ndarray]]:
        views = [reading.picture.views for _, reading in reads if reading.picture]
        tokenizer = self._tokenizer
        if not self._streams or views[0].size > 3 * tokenizer.limits().pixels:
            grids = tokenizer.encode_pixels(concatenated(views))
            return lambda: list(grids.reshape(len(views), -1, *grids.shape[1:]))
        shape = (len(views) * len(views[0]), *views[0].shape[1:])
        staged = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=True)
        np.concatenate(views, out=staged.numpy())
        with torch.cuda.stream(stream := next(self._streams)):
            pixels = staged.to(tokenizer.device, non_blocking=True).permute(0, 3, 1, 2)
            indices = tokenizer.encode_batch(pixels).to("cpu", non_blocking=True)
            done = stream.record_event()

        def wait() -> Sequence[np.ndarray]:
            done.synchronize()
            grids = indices.numpy().astype(token_dtype(tokenizer.codebook_size))
            return list(grids.reshape(len(reads), -1, *grids.shape[1:]))

        return wait


class QualitySample:
    """With `metrics` None, it measures as many pictures as cost under a tenth of the job."""

    def __init__(self, tokenizer: Tokenizer, metrics: bool | None, *, is_lone: bool) -> None:
        self._tokenizer, self._metrics = tokenizer, metrics
        self.count, self.total = 0, 0.0
        encoder, decoder = (
            sum(parameter.numel() for parameter in part.parameters())
            for part in (tokenizer.network.encoder, tokenizer.network.decoder)
        )
        self._price = _THRIFT * max(1.0, decoder / encoder)
        self._free = _LONE_PIXELS if is_lone else _FIRST_PIXELS
        self._credit = 0.0

    def offer(self, pixels: np.ndarray, grid: np.ndarray) -> None:
        if self._metrics or (self._metrics is None and self._affords(pixels.size // 3)):
            decoded = self._tokenizer.decode_grids(grid[None], pixels.shape[1], len(pixels))
            self.count += 1
            self.total += psnr(mse(pixels, decoded[0]))

    def _affords(self, pixels: int) -> bool:
        self._credit += pixels
        # The gaps grow, so that the sample reaches far into a large set. A small picture is
        # dear for its size, since it is decoded alone.
        price = self._price * max(pixels, 1 << 14) * 2 ** (self.count // 32)
        is_free = self.count < _FIRST_PICTURES and pixels <= self._free
        if self.count == _MOST_MEASURED or not (is_free or price <= self._credit):
            return False
        self._free -= pixels
        self._credit -= price
        return True
