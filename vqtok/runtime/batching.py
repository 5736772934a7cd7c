"""Gathering a stream's items into batches of one shape, and handing results on in order."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from vqtok.runtime.threads import inference_pool, inference_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

# It sends a batch to an accelerator, if there is one. The function that it gives does or waits for
# the rest, perhaps on another thread.
Start = Callable[[list[Item]], Callable[[], Sequence[Result]]]

TILE_SIZE = 1024
# A CPU is fastest while features stay in cache, a GPU when it is kept full.
_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 1 << 19, 1 << 22
_LARGEST_BATCH = 1024
# How much may wait for others of its shape.
_WAITING_ITEMS = 4096
_WAITING_BATCHES = 8
# A larger picture gets all the cores, so that one at a time is in memory.
_BATCHES_PER_THREAD = 2


class BatchLimits(NamedTuple):
    """How many pixels a batch holds, and how many inference threads run one each."""

    device: torch.device
    tile_size: int
    pixels: int
    threads: int

    @classmethod
    def on(cls, device: torch.device, tile_size: int = TILE_SIZE) -> "BatchLimits":
        pixels = _CPU_BATCH_PIXELS if device.type == "cpu" else _GPU_BATCH_PIXELS
        return cls(device, tile_size, pixels, inference_threads(device))

    @staticmethod
    def least(several: list["BatchLimits"]) -> "BatchLimits":
        """What suits all of several models."""
        pixels, threads = min(one.pixels for one in several), min(one.threads for one in several)
        return several[0]._replace(pixels=pixels, threads=threads)

    def tile_pixels(self, height: int, width: int) -> int:
        return math.prod(min(max(side, 1), self.tile_size) for side in (height, width))

    def batches(self, count: int, pixels_each: int) -> list[slice]:
        size = max(1, self.pixels // max(1, pixels_each))
        return [slice(start, start + size) for start in range(0, count, size)]


class _Batch(Generic[Item, Result]):
    def __init__(self, key: Hashable, pixels: int) -> None:
        self.key, self.pixels = key, pixels  # of each item
        self.items: list[Item] = []
        self.wait: Callable[[], Sequence[Result]] | None = None
        self.results: deque[Result] = deque()


def in_batches(
    items: Iterable[Item],
    shape_of: Callable[[Item], tuple[Hashable, int] | None],
    start: Start[Item, Result],
    limits: BatchLimits,
) -> Iterator[tuple[Item, Result | None]]:
    """`shape_of` gives an item's key and pixels, or None if it needs no work.

    A batch is waited for only once one more for each thread has started, to keep the device busy.
    """
    batch_pixels, threads = limits.pixels, limits.threads
    queue: deque[tuple[Item, _Batch[Item, Result] | None, int]] = deque()
    filling: dict[Hashable, _Batch[Item, Result]] = {}
    latest: deque[_Batch[Item, Result]] = deque(maxlen=threads)
    held, most_held = 0, (_WAITING_BATCHES + _BATCHES_PER_THREAD * (threads - 1)) * batch_pixels
    pool: Executor | None = None
    launched = 0

    def launch(batch: _Batch[Item, Result]) -> None:
        nonlocal pool, launched
        batch.wait, batch.items = start(batch.items), []
        launched += 1
        # The first batches get all the cores: a small job would leave some idle.
        if (
            threads > 1
            and launched > 2 * threads
            and batch.pixels <= _BATCHES_PER_THREAD * batch_pixels
        ):
            pool = pool or stack.enter_context(inference_pool(threads))
            batch.wait = pool.submit(batch.wait).result
        latest.append(filling.pop(batch.key))

    def release() -> tuple[Item, Result | None]:
        nonlocal held
        item, batch, pixels = queue.popleft()
        held -= pixels
        if batch is None:
            return item, None
        if batch.items:
            launch(batch)
        if batch.wait:
            batch.results, batch.wait = deque(batch.wait()), None
        return item, batch.results.popleft()

    def is_due() -> bool:
        batch = queue[0][1]
        is_done = batch is None or not (batch.items or (batch.wait and batch in latest))
        return is_done or held > most_held or len(queue) > _WAITING_ITEMS

    with ExitStack() as stack:
        for item in items:
            batch, pixels = None, 0
            if shape := shape_of(item):
                key, pixels = shape
                batch = filling.get(key) or filling.setdefault(key, _Batch(key, pixels))
                batch.items.append(item)
                if len(batch.items) >= min(_LARGEST_BATCH, batch_pixels // pixels):
                    launch(batch)
            queue.append((item, batch, pixels))
            held += pixels
            del item  # it may be huge, and the next is about to be read
            while queue and is_due():
                yield release()
        while queue:
            yield release()


def concatenated(arrays: list[np.ndarray]) -> np.ndarray:
    """Along their first axis. A lone array, which may be huge, is not copied."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
