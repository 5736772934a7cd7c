"""Gathering a stream's items into batches of one shape, and handing results on in order."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from typing import Generic, TypeVar

import numpy as np

from vqtok.models.tiled import Pass
from vqtok.nn.lanes import open_lanes

Item = TypeVar("Item")
Result = TypeVar("Result")

# It sends a batch to an accelerator, if there is one. The function that it gives does or waits for
# the rest, perhaps on another thread.
Start = Callable[[list[Item]], Callable[[], Sequence[Result]]]

_LARGEST_BATCH = 1024
# How much may wait for others of its shape.
_WAITING_ITEMS = 4096
_WAITING_PASSES = 8
# A larger picture gets all the threads, so that one at a time is in memory.
_LANE_PASSES = 2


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
    limits: Pass,
) -> Iterator[tuple[Item, Result | None]]:
    """`shape_of` gives an item's key and pixels, or None if it needs no work.

    A batch is waited for only once one more for each lane has started, so the device is kept busy.
    """
    pass_pixels, lanes = limits.pixels, limits.lanes
    queue: deque[tuple[Item, _Batch[Item, Result] | None, int]] = deque()
    filling: dict[Hashable, _Batch[Item, Result]] = {}
    latest: deque[_Batch[Item, Result]] = deque(maxlen=lanes)
    held, most_held = 0, (_WAITING_PASSES + _LANE_PASSES * (lanes - 1)) * pass_pixels
    pool: Executor | None = None
    launched = 0

    def launch(batch: _Batch[Item, Result]) -> None:
        nonlocal pool, launched
        batch.wait, batch.items = start(batch.items), []
        launched += 1
        # The first batches get all the threads: a small job would leave lanes idle.
        if lanes > 1 and launched > 2 * lanes and batch.pixels <= _LANE_PASSES * pass_pixels:
            pool = pool or stack.enter_context(open_lanes(lanes))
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
                if len(batch.items) >= min(_LARGEST_BATCH, pass_pixels // pixels):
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
