"""Gathering a stream's items into batches of one shape, and handing results on in order."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

Item = TypeVar("Item")
Result = TypeVar("Result")

# It starts work on a batch, and gives a function that waits for the results.
Start = Callable[[list[Item]], Callable[[], Sequence[Result]]]

_LARGEST_BATCH = 1024
# How much may wait for others of its shape.
_WAITING_ITEMS = 4096
_WAITING_PASSES = 8


class _Batch(Generic[Item, Result]):
    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.items: list[Item] = []
        self.wait: Callable[[], Sequence[Result]] | None = None
        self.results: deque[Result] = deque()


def in_batches(
    items: Iterable[Item],
    shape_of: Callable[[Item], tuple[Hashable, int] | None],
    start: Start[Item, Result],
    pass_pixels: int,
) -> Iterator[tuple[Item, Result | None]]:
    """`shape_of` gives an item's key and pixels, or None if it needs no work.

    A batch is waited for only once the next has started, so an accelerator is kept busy.
    """
    queue: deque[tuple[Item, _Batch[Item, Result] | None, int]] = deque()
    filling: dict[Hashable, _Batch[Item, Result]] = {}
    latest, held = None, 0

    def launch(batch: _Batch[Item, Result]) -> None:
        nonlocal latest
        latest = filling.pop(batch.key)
        batch.wait, batch.items = start(batch.items), []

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
        is_done = batch is None or not (batch.items or (batch.wait and batch is latest))
        return is_done or held > _WAITING_PASSES * pass_pixels or len(queue) > _WAITING_ITEMS

    for item in items:
        batch, pixels = None, 0
        if shape := shape_of(item):
            key, pixels = shape
            batch = filling.get(key) or filling.setdefault(key, _Batch(key))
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
