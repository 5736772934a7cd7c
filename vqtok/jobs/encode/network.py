"""The network's part in an `encode` job: batches to tokens, and the PSNR of a sample of them."""

from collections.abc import Callable, Sequence
from itertools import count, cycle
from typing import NamedTuple

import numpy as np
import torch

from vqtok.jobs.pipeline import ReadSample
from vqtok.runtime.batching import concatenated
from vqtok.stats.quality import mse, psnr
from vqtok.tokenizer import Tokenizer
from vqtok.tokens.file import token_dtype

# By default every so-many-th picture is measured, from the first on, unless it is larger than this.
_MEASURED_EVERY, _MOST_MEASURED_PIXELS = 100, 1 << 22


class Outcome(NamedTuple):
    grids: np.ndarray  # (views, h, w)
    psnr: float | None  # of the first view, if the picture is in the sample


class BatchEncoder:
    """Starts a batch and returns at once. On CUDA, one batch's copies overlap another's work."""

    def __init__(self, tokenizer: Tokenizer, metrics: bool | None) -> None:
        self._tokenizer, self._metrics, self._numbers = tokenizer, metrics, count()
        device = tokenizer.device
        streams = [torch.cuda.Stream(device) for _ in range(2 * (device.type == "cuda"))]
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream(device))
        self._streams = cycle(streams) if streams else None

    def __call__(self, reads: list[ReadSample]) -> Callable[[], Sequence[Outcome]]:
        views = [read.picture.views for _, read in reads if read.picture]
        _, height, width, _ = views[0].shape
        chosen = [n for n in range(len(views)) if self._measures_next(height * width)]
        wait = self._start(views)

        def finish() -> Sequence[Outcome]:
            grids = wait()
            grids, figures = grids.reshape(len(views), -1, *grids.shape[1:]), {}
            if chosen:
                decoded = self._tokenizer.decode_grids(grids[chosen, 0], width, height)
                figures = {n: psnr(mse(views[n][0], decoded[k])) for k, n in enumerate(chosen)}
            return [Outcome(own, figures.get(n)) for n, own in enumerate(grids)]

        return finish

    def _measures_next(self, pixels: int) -> bool:
        if self._metrics is not None:
            return self._metrics
        return next(self._numbers) % _MEASURED_EVERY == 0 and pixels <= _MOST_MEASURED_PIXELS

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
