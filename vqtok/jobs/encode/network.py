"""The network's part in an `encode` job: batches to tokens, and the PSNR of a sample of them."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import NamedTuple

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


class Outcome(NamedTuple):
    grids: np.ndarray  # (views, h, w)
    psnr: float | None  # of the first view, if the picture is in the sample


class BatchEncoder:
    """Starts a batch and returns at once. On CUDA, one batch's copies overlap another's work."""

    def __init__(self, tokenizer: Tokenizer, sample: "QualitySample") -> None:
        self._tokenizer, self._sample = tokenizer, sample
        device = tokenizer.device
        streams = [torch.cuda.Stream(device) for _ in range(2 * (device.type == "cuda"))]
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream(device))
        self._streams = cycle(streams) if streams else None

    def __call__(self, reads: list[Read]) -> Callable[[], Sequence[Outcome]]:
        views = [reading.picture.views for _, reading in reads if reading.picture]
        _, height, width, _ = views[0].shape
        chosen = [n for n in range(len(views)) if self._sample.takes(height * width)]
        wait = self._start(views)

        def finish() -> Sequence[Outcome]:
            grids = wait()
            grids, figures = grids.reshape(len(views), -1, *grids.shape[1:]), {}
            if chosen:
                decoded = self._tokenizer.decode_grids(grids[chosen, 0], width, height)
                figures = {n: psnr(mse(views[n][0], decoded[k])) for k, n in enumerate(chosen)}
            return [Outcome(own, figures.get(n)) for n, own in enumerate(grids)]

        return finish

    def _start(self, views: list[np.ndarray]) -> Callable[[], np.ndarray]:
        tokenizer = self._tokenizer
        if not self._streams or views[0].size > 3 * tokenizer.limits().pixels:
            return lambda: tokenizer.encode_pixels(concatenated(views))
        shape = (len(views) * len(views[0]), *views[0].shape[1:])
        staged = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=True)
        np.concatenate(views, out=staged.numpy())
        with torch.cuda.stream(stream := next(self._streams)):
            pixels = staged.to(tokenizer.device, non_blocking=True).permute(0, 3, 1, 2)
            indices = tokenizer.encode_batch(pixels).to("cpu", non_blocking=True)
            done = stream.record_event()

        def wait() -> np.ndarray:
            done.synchronize()
            return indices.numpy().astype(token_dtype(tokenizer.codebook_size))

        return wait


class QualitySample:
    """With `metrics` None, it measures as many pictures as cost under a tenth of the job."""

    def __init__(self, tokenizer: Tokenizer, metrics: bool | None, *, is_lone: bool) -> None:
        self._metrics, self._count = metrics, 0
        self._price = _THRIFT * max(1.0, tokenizer.backend.decoding_cost)
        self._free = _LONE_PIXELS if is_lone else _FIRST_PIXELS
        if not (is_lone or tokenizer.info.is_native):  # whose decoders take seconds for these
            self._free = 0
        self._credit = 0.0

    def takes(self, pixels: int) -> bool:
        """Whether to measure the next picture, which has so many."""
        if self._metrics is not None:
            return self._metrics
        self._credit += pixels
        # The gaps grow, so that the sample reaches far into a large set. A small picture is
        # dear for its size, since it is decoded alone.
        price = self._price * max(pixels, 1 << 14) * 2 ** (self._count // 32)
        is_free = self._count < _FIRST_PICTURES and pixels <= self._free
        if self._count == _MOST_MEASURED or not (is_free or price <= self._credit):
            return False
        self._free -= pixels
        self._credit -= price
        self._count += 1
        return True
